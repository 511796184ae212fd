"""One call's use of the working copies on its device."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from opmesh._execution.body import Body
from opmesh._parameter_server import serving
from opmesh._parameter_server.blueprint import Blueprint
from opmesh._parameter_server.messages import Address
from opmesh._parameter_server.turns import RunTurns, Turns
from opmesh._parameter_server.working_copy import WorkingCopy
from opmesh._session.ambient import current_body
from opmesh._session.inside import current_replica
from opmesh._training.replica.replica import Replica, replica_of
from opmesh._training.replica.run_context import RunContext
from opmesh._training.replica.state_index import StateIndex
from opmesh_runtime.base.errors import FailedPreconditionError

# Each call, and each replica's lane, touches only its own entry.
_visits: weakref.WeakKeyDictionary[Body, Visit] = weakref.WeakKeyDictionary()
#: The first run since each replica's gradients were last synchronized, where a replay would begin.
_oldest: weakref.WeakKeyDictionary[Replica, int] = weakref.WeakKeyDictionary()


class Kept(NamedTuple):
    """A working copy, in the form in which a replica finds its parameters and shares it."""

    objects: list[Any]
    copy: WorkingCopy
    #: The strategy's variables that the objects hold.
    variables: dict[Address, Any]

    def _opmesh_reduce(self, packer: Any) -> Any:
        """A new replica needs only the gradients. The servers have the rest."""
        tensors = self.copy.assembly.tensors
        gradients = {slot: t.grad for slot, t in tensors.items() if t.grad is not None}
        return _build, (self.copy.blueprint, self.variables, gradients)


class Visit:
    """The call's thread owns it. Handles join it as the function and its arguments are loaded."""

    def __init__(self, controller: int, kept: dict[int, Any]) -> None:
        self.controller, self.kept = controller, kept
        self.used: dict[int, Kept] = {}

    def use(self, address: Address) -> Kept:
        if address.id not in self.used:
            kept: Kept | None = self.kept.get(address.id)
            if kept is None or not self._is_usable(kept):
                request = serving.Request(address.servers[0], address.id, serving.blueprint_of)
                (blueprint,) = serving.ask([request])
                kept = _build(blueprint, {held: self.use(held) for held in blueprint.variables}, {})
            self.used[address.id] = kept
        return self.used[address.id]

    @contextlib.contextmanager
    def working(self, turns: Turns) -> Iterator[None]:
        """Pulls, and pushes what the block has changed unless it raises."""
        copies = [kept.copy for kept in self.used.values()]
        try:
            pulls = [(copy, request) for copy in copies for request in copy.begin(turns)]
            answers = serving.ask([request for _, request in pulls])
            for (copy, _), news in zip(pulls, answers, strict=True):
                copy.take(news)
            for copy in copies if turns.ticket else ():
                copy.watch()
            yield
            blank = turns.take()
            for copy in copies:
                copy.finish(blank)
        finally:
            for copy in copies:
                copy.turns = None

    def _is_usable(self, kept: Kept) -> bool:
        """A cancelled call that will not stop may still own it, or a variable that it holds."""
        _, copy, variables = kept
        return copy.turns is None and all(self.use(a) is held for a, held in variables.items())


def visit(controller: int, kept: dict[int, Any] | None = None) -> Visit:
    """That of the calling function, which begins with `kept`, or else with a replica's objects."""
    body = current_body.get()
    found = None if body is None else _visits.get(body)
    if found is None:
        found = Visit(controller, replica_of(controller).objects if kept is None else kept)
        assert body is not None
        _visits[body] = found
    if found.controller != controller:
        raise FailedPreconditionError(
            "A replicated object can be used only by the strategy that made it, or its scheduler."
        )
    return found


def kept_by_this_call() -> dict[int, Any] | None:
    body = current_body.get()
    found = None if body is None else _visits.get(body)
    return None if found is None else found.kept


def look_up(controller: int, address: Address, index: int) -> Any:
    """What a handle unpickles as."""
    return visit(controller).use(address).objects[index]


def run(
    controller: int, function: Callable[..., Any], number: int, /, *args: Any, **kwargs: Any
) -> Any:
    """The function of a `strategy.run`. Its `number` is never reused, unlike a failed run's own."""
    replica, context, current = replica_of(controller), current_replica.get(), visit(controller)
    assert isinstance(context, RunContext)
    step = context.step
    if context.trial is not None:
        return step.call(context, function, args, kwargs)
    replica.objects.update(current.used)
    step.given = step.objects = [each for kept in current.used.values() for each in kept.objects]
    # A server takes one replica's changes for those of all.
    context.compares = True
    if context.follows_a_synchronized_run:
        _oldest[replica] = number
    with current.working(RunTurns(context, number, _oldest[replica])):
        step.prepare(context, StateIndex(replica.objects), None)
        result = step.call(context, function, args, kwargs)
        context.finish()  # It brings the buffers into step, which must come before they are pushed.
    return result


vars(run)["_opmesh_served"] = True


def _build(
    blueprint: Blueprint, variables: dict[Address, Kept], gradients: dict[int, torch.Tensor]
) -> Kept:
    with torch.inference_mode(False):
        copy = WorkingCopy(blueprint, lambda address: variables[address].objects[0])
    for slot, gradient in gradients.items():
        copy.assembly.tensors[slot].grad = gradient
    return Kept(copy.assembly.objects, copy, variables)
