"""Who is in the cluster: its definition, and each process's streams to the coordinator."""
