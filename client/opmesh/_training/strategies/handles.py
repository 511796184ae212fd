"""The handles of replicated objects."""

from __future__ import annotations

from functools import partial
from operator import attrgetter
from typing import Any, Generic, NoReturn, TypeVar

from opmesh._serialization import pickling
from opmesh._serialization.pickling import PayloadPickler
from opmesh._state.packed import COMPOSITE
from opmesh._tensor import scope
from opmesh._training.controller.controller import TrainingController
from opmesh._training.replica import service

T = TypeVar("T")

# What a DDP script asks of its model, where a run is not the answer.
_INSTEAD = {
    "module": "om.fetch(handle) gives a local copy.",
    "parameters": "Make the optimizer from the local model, and replicate both in one call. To "
    "read the parameters, use om.fetch(handle).parameters().",
    "state_dict": "Use om.save(path, {name: handle}), or om.fetch(handle).state_dict().",
    "load_state_dict": "Use om.restore(path, {name: handle}), or load the local object before "
    "replicating it.",
}


class Replicated(Generic[T]):
    """An object that each replica has a copy of, from `strategy.replicate`.

    In `strategy.run`, as an argument or captured, it is the replica's own copy. `om.fetch` gives a
    local one. The copies are freed with this handle.
    """

    _opmesh_replicated = True
    _opmesh_device = COMPOSITE

    def __init__(self, controller: TrainingController, key: int, kind: type) -> None:
        self._controller, self._key, self._kind = controller, key, kind
        self._on_drop = partial(controller.dropped.append, key)

    __del__ = property(attrgetter("_on_drop"))  # It runs no Python code, as for a tensor's handle.

    def __repr__(self) -> str:
        return f"<Replicated {self._kind.__name__} {self._controller.describe()}>"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"This is the handle of a replicated {self._kind.__name__}, and cannot be called. Use "
            "strategy.run(lambda model, x: model(x), handle, batch), or om.fetch(handle) for a "
            "local copy."
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        use = f"x.{name}(...)" if callable(getattr(self._kind, name, None)) else f"x.{name}"
        usual = f"Use strategy.run(lambda x: {use}, handle), or om.fetch(handle) for a local copy."
        raise AttributeError(
            f"This is the handle of a replicated {self._kind.__name__}, and has no {name!r}. "
            + _INSTEAD.get(name, usual)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            self._refuse_change(f"setattr(x, {name!r}, value)")
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        self._refuse_change(f"delattr(x, {name!r})")

    def _refuse_change(self, change: str) -> NoReturn:
        raise AttributeError(
            f"This is the handle of a replicated {self._kind.__name__}, and no replica would see "
            f"a change to it. Use strategy.run(lambda x: {change}, handle)."
        )

    def __deepcopy__(self, memo: Any) -> Replicated[T]:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A replicated object's handle cannot be pickled. Use om.save, or om.fetch.")

    def _opmesh_reduce(self, pickler: PayloadPickler) -> Any:
        pickler.varies = True
        return service.look_up, (self._controller.id, self._key)

    def _opmesh_fetch(self) -> T:
        return self._opmesh_fetch_with([self])[id(self)]  # type: ignore[no-any-return]

    def _opmesh_fetch_with(self, others: list[Any]) -> dict[int, Any]:
        """Copies of it and of its kin among `others`, by id. They keep the links between them."""
        alike = (each for each in others if type(each) is type(self))
        kin = [each for each in alike if each._controller is self._controller]
        with self._controller.paused():
            self._controller.check_alike(kin)
            (values,) = self._controller.query(service.parts_of, kin, take=_local)
        return dict(zip(map(id, kin), values, strict=True))


def _local(parts: pickling.Parts) -> Any:
    with scope.entered(None):
        return pickling.put_together(pickling.freeze(parts), local=True)
