"""`om.manual_seed` and `om.Generator`."""

from __future__ import annotations

import contextlib
import operator
import time
from collections.abc import Sequence
from typing import Any

import torch

from opmesh._execution.body import current_body
from opmesh._session.ambient import ambient, current_client, current_executor
from opmesh._state.variable import Variable
from opmesh._tensor import moves, remote, scope
from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.tensors import shared_state

Shape = int | Sequence[int]


def manual_seed(seed: int) -> None:
    """Gives every device a distinct stream of random numbers, the same on every run.

    It first waits for the current executor's work. It also calls `torch.manual_seed`, for plain
    tensors. Workers that join later get their streams from the same seed.
    """
    number = operator.index(seed) % (1 << 64)
    client = current_client()
    current_executor()._drain()
    torch.manual_seed(number)
    earlier = client.context.seed
    serial = max(time.time_ns(), earlier.serial + 1 if earlier else 0)
    message = worker_pb2.Seed(seed=number, serial=serial)
    client.context.apply_seed(message)
    # Every worker is told, because a function may use one that this process never has.
    peers = [client.peer(task.endpoint) for task in client.tasks().values() if task.alive]
    for request in [peer.link.request(worker_pb2.Item(seed=message)) for peer in peers]:
        request.wait()


class Generator:
    """A stream of random numbers whose state lives on the scope's device.

    One seed gives the same draws on every device, and inside functions, which share the state.
    """

    def __init__(self, seed: int) -> None:
        # One state serves all the components of a ParallelDevice, since they would draw alike.
        with scope.entered(None) if ambient.parallel else contextlib.nullcontext():
            self._state = Variable(_first_state(seed), trainable=False)

    def __repr__(self) -> str:
        device = self._state._handle.device
        return f"<Generator on {device.name}{device.peer.repr_suffix}>"

    @property
    def state(self) -> Variable:
        """The live state. Keep `om.fetch(generator.state)`, and assign that to go back."""
        return self._state

    @state.setter
    def state(self, value: torch.Tensor) -> None:
        if value is self._state:
            raise ValueError("That is the live state. To go back, keep om.fetch(generator.state).")
        self._state.assign(value)

    def reset(self, seed: int) -> None:
        """Starts again, as a new generator with that seed would."""
        self._state.assign(_first_state(seed))

    def normal(self, shape: Shape) -> torch.Tensor:
        """Draws from the standard normal distribution."""
        return self._placed(self._draw(shape, "normal", torch.get_default_dtype()))

    def uniform(self, shape: Shape) -> torch.Tensor:
        """Draws from [0, 1)."""
        return self._placed(self._draw(shape, "uniform", torch.get_default_dtype()))

    def split(self, n: int) -> list[Generator]:
        """Draws `n` new, independent generators, on the scope's device or else on this one's."""
        if operator.index(n) < 0:
            raise ValueError(f"A generator cannot be split into {n}.")
        states = self._draw((n, 3), "bits", torch.int64)
        states[:, 2].zero_()
        active = scope.current_scope()
        children = [Generator.__new__(Generator) for _ in range(n)]
        with scope.at(active.device() if active else self._state._handle.device):
            for index, child in enumerate(children):
                child._state = Variable(states[index], trainable=False)
        return children

    def state_dict(self) -> dict[str, Any]:
        """A local copy of its state, so that `om.save` takes it."""
        return {"state": self._state._opmesh_fetch()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes back to what `state_dict` returned."""
        self._state.assign(state["state"])

    @property
    def _opmesh_device(self) -> str:
        return self._state._handle.device.name

    def _draw(self, shape: Shape, kind: str, dtype: torch.dtype) -> torch.Tensor:
        sizes = [shape] if isinstance(shape, int) else [operator.index(size) for size in shape]
        return remote.run_where_it_lives(shared_state.draw, self._state, sizes, kind, dtype)  # type: ignore[no-any-return]

    def _placed(self, values: torch.Tensor) -> torch.Tensor:
        if (active := scope.current_scope()) is not None:
            return moves.bring(values, active.device())
        return values if current_body.get() is None else moves.bring(values, None)


def _first_state(seed: int) -> list[int]:
    """Its key is the low 128 bits of the seed, as two signed words."""
    key = (operator.index(seed) % (1 << 128)).to_bytes(16, "little")
    return [*(int.from_bytes(word, "little", signed=True) for word in (key[:8], key[8:])), 0]
