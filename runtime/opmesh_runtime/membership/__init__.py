"""The calling side of the coordinator's service."""
