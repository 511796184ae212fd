"""The client's half of training: it issues runs to the replicas, and recovers from faults."""
