"""The XLA devices of a cluster, and their assignment to the replicas of an `om.XLAStrategy`."""

from opmesh._training.strategies.xla import DeviceAssignment, Topology, initialize_system

__all__ = ["DeviceAssignment", "Topology", "initialize_system"]
