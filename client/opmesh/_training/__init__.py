"""Synchronous training on replicas that may be lost or join."""
