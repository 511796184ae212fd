"""`om.XLAStrategy` and `om.xla.initialize_system`."""

from __future__ import annotations

import warnings

from opmesh._cluster.connection import list_devices
from opmesh._session.ambient import current_client
from opmesh._session.client import Client
from opmesh._session.settings import settings
from opmesh._tensor import scope
from opmesh._training.controller.device_selector import DeviceSelector, JobSelector
from opmesh._training.strategies.strategy import Strategy, options_for
from opmesh._training.strategies.topology import DeviceAssignment, Topology, positive
from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.base.errors import FailedPreconditionError
from opmesh_runtime.devices import xla_runtime

# How long a strategy that has no replica yet waits for a worker, in seconds.
_WAIT_SECONDS = 600.0


def initialize_system() -> Topology:
    """Returns the topology of all workers' XLA devices. This process needs no torch_xla.

    Raises:
        RuntimeError: No worker has one.
    """
    topology = _find_topology()
    if settings.xla_initialized:
        warnings.warn(
            "The XLA system has already been initialized. This call changes nothing, and returns "
            "the topology as it is now.",
            stacklevel=2,
        )
    settings.xla_initialized = True
    return topology


class XLAStrategy(Strategy):
    """Mirrored training on XLA devices, which compile each step. It goes on after a loss.

    Args:
        device_assignment: The devices of each replica. By default every worker's every XLA device
            is one replica, now and as workers come and go.
        steps_per_run: How many consecutive runs of one function go to a replica in one call. Runs
            are held until there are that many, or until anything waits for the strategy.
        exact: As for `MirroredStrategy`.
        timeout: As for `MirroredStrategy`.

    Example:
        >>> strategy = om.XLAStrategy(steps_per_run=8)
        >>> model, opt = strategy.replicate(model, torch.optim.AdamW(model.parameters()))
        >>> for batch in strategy.distribute(loader):
        ...     losses = strategy.run(step, model, opt, batch)
    """

    def __init__(
        self,
        device_assignment: DeviceAssignment | None = None,
        steps_per_run: int = 1,
        *,
        exact: bool = True,
        timeout: float | None = 1800,
    ) -> None:
        steps = positive("steps_per_run", steps_per_run)
        selector: DeviceSelector
        if device_assignment is None:
            _find_topology()
            selector = _EveryDevice(current_client())
        elif isinstance(device_assignment, DeviceAssignment):
            selector = _Assigned(device_assignment)
        else:
            raise ValueError(
                "device_assignment must be an om.xla.DeviceAssignment, not a "
                f"{type(device_assignment).__name__}. Make one with "
                "om.xla.DeviceAssignment(om.xla.initialize_system(), [[0, 1], [2, 3]])."
            )
        options = options_for(exact, timeout, elastic=True, steps_per_run=steps)
        options.wait_timeout = _WAIT_SECONDS if device_assignment is None else 0.0
        super().__init__(selector, options)

    @property
    def steps_per_run(self) -> int:
        """How many consecutive runs of one function go to the replicas in one call."""
        return self._controller.options.steps_per_run


class _EveryDevice(JobSelector):
    def __init__(self, client: Client) -> None:
        super().__init__(client, "")
        self._type = "XLA"

    def _wants(self, device: DeviceSpec) -> bool:
        return _trains(device)


class _Assigned(DeviceSelector):
    def __init__(self, assignment: DeviceAssignment) -> None:
        table = [[scope.resolve(name) for name in row] for row in assignment._table]
        super().__init__([row[0] for row in table])
        self._cores = {row[0].name: tuple(core.name for core in row) for row in table}

    def cores(self, device: str) -> tuple[str, ...]:
        return self._cores[device]


def _trains(device: DeviceSpec) -> bool:
    return device.device_type == "XLA" and device.job not in ("ps", "evaluator")


def _find_topology() -> Topology:
    names = [name for name in list_devices() if _trains(DeviceSpec.from_string(name))]
    if not names:
        connected = current_client().engine.directory is not None
        state = "No worker has any" if connected else "This process is connected to no cluster"
        raise FailedPreconditionError(
            f"There are no XLA devices. {state}. Start workers with `opmesh-worker --devices xla` "
            'and call om.connect(), or use om.local_cluster(devices="xla:4"), which needs no TPU. '
            f"The workers need torch_xla. {xla_runtime.INSTALL}"
        )
    return Topology(names)
