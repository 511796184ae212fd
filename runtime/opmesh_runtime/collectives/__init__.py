"""Collectives among the devices of a cluster."""
