"""Keeps the client's own model and optimizer in step with the replicas' copies, when that matters.

The replicas train. The client's objects are out of date meanwhile, until something uses one of
their tensors: a callback, or the code that saves a checkpoint. They are brought up to date just
then. What the client has changed goes to the replicas before their next run.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from opmesh._tensor import scope
from opmesh._tensor.transfer import fetch
from opmesh._training.controller.per_replica import PerReplica
from opmesh._training.replica.tensor_bytes import checksum
from opmesh._training.strategies.handles import Replicated
from opmesh._training.strategies.strategy import Strategy
from opmesh._transformers import activations, transfers
from opmesh._transformers.changes import Change, assign
from opmesh._transformers.inventory import Edit, Inventory, attributes, code_of
from opmesh._transformers.transfers import Objects, Place
from opmesh._transformers.users_code import is_users
from opmesh._transformers.watching import AbsentState, TensorWatch
from opmesh_runtime.base.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)
from opmesh_runtime.compat.dispatch import no_subclass_torch_function
from opmesh_runtime.compat.modules import non_persistent_buffers, own_buffers
from opmesh_runtime.compat.tensor import storage_id
from opmesh_runtime.compat.transformers import storage_users, view_base
from opmesh_runtime.tensors.raw import fingerprint
from opmesh_runtime.tensors.trees import tree_leaves, tree_map

_log = logging.getLogger("opmesh")
# Parameters move in parts of this size, so that no process holds them twice.
_PART_BYTES = 128 << 20
# A run that changes nothing is made again if a worker is lost with its result.
_TRIES = 4
_MANY_COPIES = 10

#: Gives the object to replicate, in a scope in which it can be pickled.
Packer = Callable[[Inventory], contextlib.AbstractContextManager[Any]]


class Mirror:
    """The client's objects and their copies. Its lock guards all, since any thread may use one."""

    def __init__(self, strategy: Strategy, roots: Callable[[], Any], packed: Packer) -> None:
        """`roots` gives all that the replicas are to have."""
        self._strategy, self._roots, self._packed = strategy, roots, packed
        self._lock, self._process = threading.RLock(), os.getpid()
        self._watch = TensorWatch(self._on_use, lambda: self.has_gradients)
        #: What the replicas have, but for the `_edits`.
        self.known = Inventory(())
        #: Whether the replicas have the gradients of a step.
        self.has_gradients = False
        #: It grows whenever the client has changed something.
        self.revision = 0
        #: How often it has sent everything.
        self.copies = 0
        #: The attributes in which a step has left each replica tensors from its own rows.
        self.partial: set[tuple[int, str]] = set()
        self._edits: list[Edit] = []
        self._unsettled: set[tuple[int, str]] = set()  # Attributes that differ among replicas.
        self._handles: list[Any] | None = None
        self._stale = False
        self._moving: set[int] = set()  # The parameters that the replicas change.
        self._checksums: dict[int, int] = {}  # Of the other parameters, as they are here.
        self._before_evaluation: dict[Place, int] | None = None
        # By id, each tensor that has been used, with what it then was.
        self._used: dict[int, tuple[Any, Any]] = {}
        self._aliased: list[Tensor] = []
        self._has_warned = False
        # For each optimizer, what stands for its state, or else what that state was.
        self._absent: dict[int, AbsentState] = {}
        self._states: dict[int, Any] = {}

    # What the Trainer asks for.

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        """A scope for the thread that runs the callbacks."""
        return self._watch.constructors()

    def push(self) -> None:
        """Gives the replicas what the client has changed. Call it before `run`."""
        with self._lock, _plainly():
            now, roots = self.known, self._roots()
            edits = now.quick_edits(roots) if self._handles else None
            if edits is None and self._handles:
                now = Inventory(roots)
                edits = now.edits_since(self.known)
            if edits is None or self._optimizers_have_changed():
                self._replicate()
                return
            self.known = now
            self._edits += edits
            self.revision += bool(edits)
            for index, name in sorted(self._unsettled):
                self._edits.append((index, name, attributes(now.holders[index]).get(name, ...)))
            self._unsettled.clear()
            self.partial -= {(index, name) for index, name, _ in self._edits}
            if self._used:
                self._push_tensors()

    def run(self, function: Callable[..., Any], *args: Any) -> PerReplica:
        """Calls `function(objects, *args)` on each replica, and waits. It `takes_edits`."""
        with self._lock:
            assert self._handles is not None
            result = self._strategy.run(function, self._handles[0], self._edits, *args)
            result._await()
            self._edits = []
            return result

    def read(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Each replica's result, for a function that changes nothing."""
        for _ in range(_TRIES - 1):
            result = self.run(function, *args)
            with contextlib.suppress(UnavailableError):
                return fetch(result.values)  # type: ignore[no-any-return]
        return fetch(self.run(function, *args).values)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def changing(self, optimizers: bool = False) -> Iterator[None]:
        """The scope of a run that changes the replicas' tensors."""
        with self._lock:
            self._stale = True
            for index, optimizer in self.known.optimizers.items() if optimizers else ():
                if index not in self._absent:
                    optimizer.state.clear()
                    self._absent[index] = AbsentState(optimizer.state, self._pull_optimizers)
                    vars(optimizer)["state"] = self._absent[index]
                    self._states.pop(index, None)
            yield
            self._follow_views()

    def adopt(self, changes: dict[tuple[int, str], Change], everywhere: bool) -> None:
        """Repeats what a step has done to attributes, on all the replicas or only on one."""
        with self._lock, _plainly():
            for (index, name), change in changes.items():
                assign(attributes(self.known.holders[index]), name, fetch(change))
                self.known.accept(index, name)
                if everywhere and (index, name) in self.partial:
                    activations.note_adopted(self.known.holders[index], name)
            if changes and not everywhere:
                self.unsettle(changes)
                self.revision += 1

    def unsettle(self, changed: Iterable[tuple[int, str]]) -> None:
        """Some replicas have changed those attributes. All get the client's with the next push."""
        with self._lock:
            self._unsettled.update(changed)

    def begin_evaluation(self) -> None:
        """Each replica has batches of its own, so none may write a frozen parameter or a buffer."""
        with self._lock:
            if self._before_evaluation is None:
                known = self.known
                places: list[Place] = [
                    i for i, each in enumerate(known.parameters) if not each.requires_grad
                ]
                places += (at for at in known.buffers if not _is_cache(known.holders[at[0]], at[1]))
                sums = self.read(transfers.read_checksums, places)[0] if places else []
                self._before_evaluation = dict(zip(places, sums, strict=True))

    def end_evaluation(self) -> None:
        with self._lock:
            before, self._before_evaluation = self._before_evaluation, None
            if before and any(
                sums != list(before.values())
                for sums in self.read(transfers.read_checksums, list(before))
            ):
                raise InvalidArgumentError(
                    "The model has written a buffer or a frozen parameter in an evaluation, where "
                    "each worker has batches of its own and would end with other values. Write it "
                    "only `if self.training`, or in a callback."
                )

    def pull(self) -> None:
        """Brings all of the client's objects up to date."""
        with self._lock:
            self._pull_model()
            self._pull_optimizers()

    def close(self) -> None:
        """Leaves the client's objects plain, with the values that they have."""
        with self._lock:
            had_copies = self._handles is not None
            self._let_go()
            if had_copies:
                with contextlib.suppress(UnavailableError):
                    self._strategy.run(transfers.nothing)._await()

    # To the replicas.

    def _replicate(self) -> None:
        self.end_evaluation()
        self.pull()
        self._let_go()
        self.copies, self.revision = self.copies + 1, self.revision + 1
        if self.copies == _MANY_COPIES:
            _log.warning(
                "The Trainer has copied the whole model to the workers %d times, which is slow. "
                "Something keeps changing its modules, hooks or frozen parameters, the optimizer's "
                "state, or a variable that the loss has captured. Keep a value that changes often "
                "in an attribute of the model or of the Trainer.",
                self.copies,
            )
        known = self.known = Inventory(self._roots())
        with self._packed(known) as root:
            objects = Objects(
                root=root, holders=known.holders, parameters=known.parameters, code=code_of(root)
            )
            # `replicate` would also watch the user's classes, and send one that has changed with
            # each run. If its methods name the model, they would then use a copy of that.
            self._handles = self._strategy._install((objects, {}), Replicated)
        self.partial = activations.adopted_in(known.holders)
        self._moving = {i for i, each in enumerate(known.parameters) if each.requires_grad}
        self._states = {i: _state_mark(each) for i, each in known.optimizers.items()}
        self._watch_again([tensor for _, tensor in self._tensors()])

    def _let_go(self) -> None:
        for _, tensor in self._tensors():
            self._watch.release(tensor)
        for index, absent in self._absent.items():
            if (optimizer := self.known.holders[index]).state is absent:
                optimizer.state = absent.real
        self._handles, self._edits, self._stale = None, [], False
        self._absent, self._states, self._used, self._aliased = {}, {}, {}, []
        self.partial = set()
        self._unsettled, self._checksums, self._before_evaluation = set(), {}, None

    def _tensors(self) -> list[tuple[Place, Tensor]]:
        return [*enumerate(self.known.parameters), *self.known.buffers.items()]

    def _optimizers_have_changed(self) -> bool:
        holders = self.known.holders
        replaced = any(holders[i].state is not absent for i, absent in self._absent.items())
        return replaced or any(_state_mark(holders[i]) != old for i, old in self._states.items())

    def _push_tensors(self) -> None:
        used = [(place, each) for place, each in self._tensors() if id(each) in self._used]
        values: dict[Place, Tensor] = {}
        gradients: dict[Any, Tensor | None] = {}
        for place, tensor in used:
            self._watch.release(tensor)
            now, before = _tensor_mark(tensor), self._used[id(tensor)]
            if now[0] != before[0]:
                values[place] = tensor
                if isinstance(place, int):
                    self._checksums.pop(place, None)
            if now[1] != before[1] and isinstance(place, int):
                gradients[place] = tensor.grad
        if values:
            self.end_evaluation()
        for part in _in_parts(values.items()):
            self.run(transfers.write, {place: values[place].detach() for place in part}, {})
        for part in _in_parts(gradients.items()):
            self.run(transfers.write, {}, {place: gradients[place] for place in part})
        self.revision += bool(values or gradients)
        self._watch_again([tensor for _, tensor in used])

    def _watch_again(self, tensors: list[Tensor]) -> None:
        """A view of a tensor cannot be watched. While one exists, each change is copied at once."""
        with no_subclass_torch_function():
            dense = {id(each): each for _, each in self._tensors() if not each.is_sparse}
            # A buffer is often a view itself, of a tensor that nothing else holds.
            bases = {id(base): base for base in map(view_base, dense.values()) if base is not None}
            own = Counter(map(storage_id, (dense | bases).values()))
            self._aliased = [
                each
                for each in tensors
                if id(each) in dense and storage_users(each) > own[storage_id(each)] > 0
            ]
            self._used = {id(each): _tensor_mark(each) for each in self._aliased}
        for tensor in tensors:
            self._watch.watch(tensor)

    # From the replicas.

    def _on_use(self, tensor: Tensor) -> None:
        if os.getpid() != self._process:
            raise FailedPreconditionError(
                "A DataLoader's worker has used the weights of the model that is being trained, "
                "which it cannot get from the cluster. Use dataloader_num_workers=0."
            )
        with self._lock:
            self._pull_model()
            if id(tensor) not in self._used:
                with no_subclass_torch_function():
                    self._used[id(tensor)] = _tensor_mark(tensor)

    def _follow_views(self) -> None:
        if self._aliased and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "The script holds a view of the model's weights, such as what state_dict() or "
                ".data returns. To keep it current, the Trainer copies them from the workers at "
                "every step, which is slow. Keep a clone or the parameters themselves instead."
            )
        for tensor in self._aliased:
            self._on_use(tensor)

    def _pull_model(self) -> None:
        if not self._stale:
            return
        self._stale, known = False, self.known
        try:
            with _plainly():
                buffers, edits = self.read(transfers.read_modules)[0]
                self._find_written()
                moving = ((index, known.parameters[index]) for index in sorted(self._moving))
                for part in _in_parts(moving):
                    for index, pair in self._fetch(transfers.offer_parameters, part).items():
                        _set_parameter(known.parameters[index], *pair)
                for place, value in buffers.items():
                    self._set_buffer(place, value)
                for index, name, value in edits:
                    known.adopt(index, name, value)
                    holder = known.holders[index]
                    if (index, name) in self.partial and attributes(holder).get(name) is value:
                        activations.note_adopted(holder, name)
                with no_subclass_torch_function():
                    self._used = {id(each): _tensor_mark(each) for each in self._aliased}
        except BaseException:
            self._stale = True
            raise

    def _find_written(self) -> None:
        """Adds to those that move the frozen parameters that the model has written."""
        parameters = self.known.parameters
        if still := [index for index in range(len(parameters)) if index not in self._moving]:
            theirs = self.read(transfers.read_checksums, still)[0]
            for index, value in zip(still, theirs, strict=True):
                if index not in self._checksums:
                    self._checksums[index] = checksum(parameters[index])
                if value != self._checksums[index]:
                    self._moving.add(index)

    def _set_buffer(self, place: tuple[int, str], value: Tensor) -> None:
        old = self.known.buffers.get(place)
        if own_buffers(self.known.holders[place[0]]).get(place[1]) is not old:
            return  # The client has replaced it.
        with no_subclass_torch_function():
            if old is not None and (old.shape, old.dtype) == (value.shape, value.dtype):
                if old.is_sparse or not torch.equal(old, value.to(old.device)):
                    old.data.copy_(value)  # One that never changes may be an expanded view.
                return
            value = value if old is None else value.to(old.device)
        if old is not None:
            self._watch.release(old)
        self.known.adopt_buffer(*place, value)
        self._watch.watch(value)

    def _pull_optimizers(self) -> None:
        with self._lock, _plainly():
            for index, absent in list(self._absent.items()):
                optimizer = self.known.holders[index]
                if optimizer.state is absent:
                    fetched = self._fetch(transfers.offer_optimizer, index)
                    for at, key, state in fetched["state"]:
                        key = key if at is None else self.known.parameters[at]
                        absent.real[key] = state if at is None else _beside(key, state)
                    for name, value in fetched["others"].items():
                        self.known.adopt(index, name, value)
                    optimizer.state = absent.real
                    self._states[index] = _state_mark(optimizer)
                    del self._absent[index]

    def _fetch(self, offer: Callable[..., None], what: Any) -> dict[Any, Any]:
        assert self._handles is not None
        outbox = self._handles[1]
        self.run(offer, outbox, what)
        try:
            return fetch(outbox)  # type: ignore[no-any-return]
        finally:
            self.run(transfers.withdraw, outbox)


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """The user's code may have been in any mode when it used a tensor."""
    with scope.entered(None), torch.inference_mode(False), torch.enable_grad():
        yield


def _is_cache(module: torch.nn.Module, buffer: str) -> bool:
    """Installed modules keep some in buffers that are not saved, as for rotary embeddings."""
    return not is_users(type(module)) and buffer in non_persistent_buffers(module)


def _set_parameter(parameter: Tensor, value: Tensor, gradient: Tensor | None) -> None:
    with no_subclass_torch_function():
        parameter.data.copy_(value)
        parameter.grad = None if gradient is None else gradient.to(parameter.device)


def _beside(parameter: Tensor, state: Any) -> Any:
    def move(leaf: Any) -> Any:
        return leaf.to(parameter.device) if torch.is_tensor(leaf) and leaf.ndim else leaf

    return tree_map(move, state)


def _tensor_mark(tensor: Tensor) -> tuple[Any, Any]:
    gradient = tensor.grad if tensor.is_leaf else None
    return _bytes_mark(tensor), None if gradient is None else _bytes_mark(gradient)


def _bytes_mark(tensor: Tensor) -> Any:
    return fingerprint(tensor, in_a_body=False)[1:]


def _state_mark(optimizer: torch.optim.Optimizer) -> Any:
    return [
        (id(key), [_bytes_mark(v) if torch.is_tensor(v) else repr(v) for v in tree_leaves(state)])
        for key, state in optimizer.state.items()
        if not isinstance(state, dict) or state  # Looking at a missing entry makes an empty one.
    ]


def _in_parts(tensors: Iterable[tuple[Any, Tensor | None]]) -> Iterator[list[Any]]:
    part: list[Any] = []
    size = 0
    for place, tensor in tensors:
        part.append(place)
        size += 0 if tensor is None else tensor.numel() * tensor.element_size()
        if size >= _PART_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part
