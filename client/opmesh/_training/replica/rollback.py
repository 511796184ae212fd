"""Takes a replica back to how it was before a run.

Its heavy tensors need no copy for that: a usual step changes them only after its last collective,
when no loss can stop it any more. A function that does otherwise has just those copied that it
changes early.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import deque
from collections.abc import Iterable

import torch
from torch.optim import Optimizer

from opmesh._training.replica.checksums import checksum
from opmesh._training.replica.snapshot import (
    LIGHT_BYTES,
    StateSnapshot,
    copy_of,
    is_lazy,
    version_of,
    write_back,
)
from opmesh._training.replica.spill import SpillFile
from opmesh._training.replica.state_index import StateIndex
from opmesh_runtime.engine.randomness import RandomStream
from opmesh_runtime.tensors.raw import value_bytes

# Nothing is known of a function in its first runs, so a state up to this size is copied whole.
_FIRST_RUNS, _FIRST_BYTES = 2, 16 << 20
# Before its first update, a larger one is written to a file.
_SPILL_BYTES = 1 << 30


@dataclasses.dataclass
class SnapshotPolicy:
    """What one function has been seen to do on this replica."""

    runs: int = 0
    #: The ids of the optimizers that it has stepped.
    optimizers: set[int] = dataclasses.field(default_factory=set)
    #: The keys of the heavy tensors that it changes before a collective, and the ids of the
    #: optimizers that it steps before one.
    early: set[int] = dataclasses.field(default_factory=set)


class RollbackPoint:
    """The thread of the present run owns it.

    A heavy tensor's key is its id, and that of a gradient is the negative of its parameter's.
    """

    def __init__(
        self,
        point: int,
        state_index: StateIndex,
        stream: RandomStream,
        policy: SnapshotPolicy | None,
        computed: bool = True,
    ) -> None:
        """With no `policy`, heavy tensors are copied only if that is cheap."""
        self.point = point
        self.snapshot = StateSnapshot(state_index, stream, computed)
        #: Whether the step has looked at gradients. If not, those that it drops are of no use.
        self.gradients_read = False
        #: False if running again would apply an update twice.
        self.repeatable = True
        #: Those of the finished runs before it, which hold on to the same gradients.
        self.earlier: deque[RollbackPoint] = deque()
        self._before_first_pass = True
        self._policy, self._computed = policy, computed
        self._gradients = {t: t.grad for t in state_index.tensors if t.is_leaf and _is_real(t)}
        self._heavy = {id(tensor): tensor for tensor in self.snapshot.heavy}
        self._heavy |= {-id(t): grad for t, grad in self._gradients.items() if grad is not None}
        self._copies: dict[int, torch.Tensor] = {}
        self._spills: list[tuple[list[int], SpillFile]] = []
        self._stepped: dict[int, list[int]] = {}  # The keys of what each optimizer has updated.
        self._checksums: dict[int, int | None] = {}
        #: That of the heavy tensors.
        self.nbytes = size = sum(map(value_bytes, self._heavy.values()))
        self._cheap = size <= LIGHT_BYTES
        self._versions = {} if self._cheap else {k: version_of(t) for k, t in self._heavy.items()}
        if self._cheap or (policy and policy.runs < _FIRST_RUNS and size <= _FIRST_BYTES):
            self._copy(self._heavy)
        elif policy:
            self._copy(policy.early & self._heavy.keys())
        if policy:
            policy.runs += 1

    @property
    def possible(self) -> bool:
        saved = self._copies.keys() | (key for keys, _ in self._spills for key in keys)
        return self._written() | self._updated() <= saved

    def expose(self, tensor: torch.Tensor) -> None:
        """Its `.data` has been taken, through which a write leaves no trace in its version."""
        if not self._cheap and id(tensor) not in self._checksums and id(tensor) in self._heavy:
            self._checksums[id(tensor)] = None if is_lazy(tensor) else checksum(tensor)

    def before_backward(self) -> None:
        """Lets go of the gradients that the step has begun by clearing, as it would again."""
        first, self._before_first_pass = self._before_first_pass, False
        if self._cheap or self.gradients_read or not first:
            return
        for tensor, old in self._gradients.items():
            key = -id(tensor)
            if old is not None and (tensor.grad is not old or old._version != self._versions[key]):
                self._gradients[tensor] = None
                del self._heavy[key], self._versions[key]
                self._copies.pop(key, None)
                self.earlier.clear()

    def holds(self, parameter: torch.Tensor) -> bool:
        """Whether it needs the parameter's present gradient to stay as it is."""
        needed = self._heavy.get(-id(parameter))
        return (
            needed is not None and needed is parameter.grad and -id(parameter) not in self._copies
        )

    def before_update(self, optimizer: Optimizer) -> None:
        """Fused optimizers, and those that go through `.data`, leave no trace either."""
        self.gradients_read = True
        if self._cheap or id(optimizer) in self._stepped:
            return
        moving = [p for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
        states = (optimizer.state.get(parameter) for parameter in moving)
        moving += [value for state in states if isinstance(state, dict) for value in state.values()]
        keys = self._stepped[id(optimizer)] = [id(t) for t in moving if id(t) in self._heavy]
        if (policy := self._policy) is None:
            return
        changed = self._written() | self._updated(but=id(optimizer))
        keys = [key for key in keys if key not in self._copies and key not in changed]
        if id(optimizer) in policy.early:
            self._copy(keys)
        elif id(optimizer) not in policy.optimizers:
            policy.optimizers.add(id(optimizer))
            tensors = [self._heavy[key] for key in keys]
            if 0 < sum(map(value_bytes, tensors)) <= _SPILL_BYTES and not is_lazy(tensors[0]):
                with contextlib.suppress(OSError):
                    self._spills.append((keys, SpillFile(tensors)))

    def before_collective(self) -> None:
        """A loss could stop the run here, so what it has changed by now needs a copy in future."""
        if self._policy is not None and not self._cheap:
            self._policy.early |= (self._written() - self._updated()) | self._stepped.keys()

    def outlasts_its_run(self) -> bool:
        """Whether to keep it for a run that has finished. If so, it holds nothing large."""
        self.earlier = deque()
        if not self._cheap:
            self._copies, self._spills = {}, []
            if any(old is not None and old is not t.grad for t, old in self._gradients.items()):
                return False
        return self.repeatable and self.possible

    def apply(self) -> None:
        self.snapshot.restore()
        for key, old in self._copies.items():
            write_back(self._heavy[key], old)
        for keys, spill in self._spills:
            spill.read_into([self._heavy[key] for key in keys])
        for tensor, gradient in self._gradients.items():
            tensor.grad = gradient

    def _copy(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._copies[key] = copy_of(self._heavy[key], self._computed and self._cheap)

    def _written(self) -> set[int]:
        heavy = self._heavy
        keys = {key for key, old in self._versions.items() if version_of(heavy[key]) != old}
        if not self.gradients_read:  # Then it can only have cleared them, as it would again.
            keys = {key for key in keys if key > 0}
        for key, old in self._checksums.items():
            if old is not None and checksum(heavy[key]) != old:
                self._checksums[key] = old = None
            if old is None:
                keys.add(key)
        return keys

    def _updated(self, but: int = 0) -> set[int]:
        return {key for owner, keys in self._stepped.items() if owner != but for key in keys}


def _is_real(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
