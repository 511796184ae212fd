"""The handles of objects that live on parameter servers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self, TypeVar

from opmesh._checkpoint import participants, state_loader, state_tree
from opmesh._checkpoint.state_tree import Gradients, ObjectState
from opmesh._parameter_server import visit
from opmesh._parameter_server.bundle import Bundle
from opmesh._parameter_server.messages import Address
from opmesh._serialization.pickling import Packer
from opmesh._session.executor import Executor
from opmesh._session.executor_scope import executor_scope
from opmesh._state.variable import Variable, variable_of
from opmesh._tensor import moving, remote, scope
from opmesh._tensor.transfer import fetch
from opmesh._training.replica.replica import replica_of
from opmesh._training.replica.variable import ReplicaVariable, fitted
from opmesh._training.strategies.handles import Replicated
from opmesh._training.strategies.variable import MirroredVariable
from opmesh_runtime.base.ids import random_id

if TYPE_CHECKING:
    from opmesh._parameter_server.strategy import ParameterServerStrategy

T = TypeVar("T")


class Served(Replicated[T]):
    """An object whose state is on the parameter servers, from `strategy.replicate`.

    In a function that is run or scheduled, it is the worker's working copy. `om.fetch` gives a
    whole local one.
    """

    def __init__(
        self, strategy: ParameterServerStrategy, bundle: Bundle, index: int, kind: type
    ) -> None:
        super().__init__(strategy._controller, random_id(), kind)
        self._strategy, self._bundle, self._index = strategy, bundle, index

    def __repr__(self) -> str:
        return f"<Replicated {self._kind.__name__} of {self._strategy!r}>"

    def _opmesh_reduce(self, packer: Packer) -> Any:
        packer.varies = True
        return visit.look_up, (self._controller.id, self._bundle.blueprint.address, self._index)

    def _opmesh_fetch_with(self, others: list[Any]) -> dict[int, Any]:
        kin = [each for each in others if type(each) is Served and each._bundle is self._bundle]
        self._strategy._settle(scheduled_too=False)
        values = self._bundle.fetch([each._index for each in kin])
        return dict(zip(map(id, kin), values, strict=True))

    def _opmesh_snapshot(self, copy: bool) -> ObjectState:
        self._strategy._settle(scheduled_too=True)
        with executor_scope(Executor()) as executor:
            obj = self._bundle.view().objects[self._index]
            snapshot = state_tree.capture(obj, copy)
            if copy:
                snapshot = snapshot._replace(gradients=self._gradients(obj))
            executor.wait()
        return snapshot

    def _opmesh_load(self, saved: Any, gradients: Gradients) -> None:
        self._strategy._settle(scheduled_too=True)
        with executor_scope(Executor()) as executor:
            view = self._bundle.view()
            state_loader.load(view.objects[self._index], saved)
            executor.wait()
            self._bundle.store(view, self._index)
        if gradients:
            self._strategy.run(_use, self)._await()
        if self._conclude():
            self._controller.ask(_load_gradients, *self._address, gradients, everywhere=True)

    def _gradients(self, view: Any) -> Gradients:
        """The workers have them. They go to the servers, since workers need not see the folder."""
        homes = {key: moving.location(tensor) for key, tensor in state_tree.gradient_holders(view)}

        def to_servers(found: Gradients) -> Gradients:
            with executor_scope(Executor()) as executor:
                copies = {key: moving.copy_value(t, homes.get(key)) for key, t in found.items()}
                executor.wait()
            return copies

        if not (homes and self._conclude()):
            return {}
        return self._controller.ask(_take_gradients, *self._address, take=to_servers)[0]  # type: ignore[no-any-return]

    def _conclude(self) -> bool:
        """Ends an accumulation. False if there is no worker, and so no gradient."""
        if working := bool(self._controller.places().devices):
            participants.end_accumulation(self._controller)
        return working

    @property
    def _address(self) -> tuple[int, int, int]:
        return self._controller.id, self._bundle.id, self._index


class ServedVariable(Served[ReplicaVariable], MirroredVariable):
    """A variable on one parameter server.

    In a scheduled function, and in the client, each assignment is atomic. In `strategy.run` every
    replica must make it, and their aggregate is applied once.
    """

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        return f"<Variable{name} on {self._opmesh_device}: {self.dtype} {list(self.shape)}>"

    @property
    def components(self) -> list[Variable]:
        """Waits for the queued runs, and returns the one copy, on its server."""
        self._strategy._settle(scheduled_too=False)
        handle = remote.handle_of(self._bundle.view().tensors[0])
        return [variable_of(handle, self.name, self.trainable)]

    @property
    def _opmesh_device(self) -> str:  # type: ignore[override]
        return self._bundle.slots[0].server

    @property
    def _variable_address(self) -> Address:
        return self._bundle.blueprint.address

    def _update(self, value: Any, method: str) -> Self:
        with scope.entered(None):
            operand = fitted(self, fetch(value))
        self._controller.drain()
        self._bundle.assign(operand, method)
        return self

    def _opmesh_fetch_with(self, others: list[Any]) -> dict[int, Any]:
        self._strategy._settle(scheduled_too=False)
        return {id(self): self._bundle.read()}


def _use(obj: Any) -> None:
    """A run of this gives every worker a working copy."""


def _take_gradients(controller: int, bundle: int, index: int) -> Gradients:
    kept = replica_of(controller).objects.get(bundle)
    return {} if kept is None else state_tree.gradients_of(kept.objects[index])


def _load_gradients(controller: int, bundle: int, index: int, saved: Gradients) -> None:
    if (kept := replica_of(controller).objects.get(bundle)) is not None:
        state_loader.load_gradients(kept.objects[index], saved)
