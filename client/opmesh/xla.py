"""The XLA devices of a cluster, and their assignment to the replicas of an `om.XLAStrategy`."""

from opmesh._training.strategies.topology import DeviceAssignment, Topology
from opmesh._training.strategies.xla import initialize_system

__all__ = ["DeviceAssignment", "Topology", "initialize_system"]
