"""What the controller and the replicas agree on. It has no I/O and no clock."""
