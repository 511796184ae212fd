"""A reference to a Python object that lives on a device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from opmesh._functions.class_watcher import ClassWatcher
from opmesh._serialization.pickling import CurrentUnpickler, PayloadPickler, ask
from opmesh._session.handle import Handle

T = TypeVar("T")


class Ref(Generic[T]):
    """An object on a device, from `om.place` or `om.create`. It is freed with its last `Ref`.

    A function that is given a `Ref` as an argument runs on its device and receives the object.
    Calls on one object run one at a time. `om.fetch` gives a copy of it.
    """

    __slots__ = ("__weakref__", "_followed", "_handle")

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._followed: ClassWatcher | None = None

    def __repr__(self) -> str:
        device = self._handle.device
        return f"<Ref to an object on {device.name}{device.peer.fate}>"

    if not TYPE_CHECKING:  # A type checker is to go on refusing unknown attributes.

        def __getattr__(self, name: str) -> NoReturn:
            if name.startswith("_"):
                raise AttributeError(name)
            raise AttributeError(
                f"A Ref only refers to its object, and has no {name!r}. Pass it to an om.function, "
                "which receives the object, or use om.fetch(ref) for a local copy."
            )

    def _opmesh_reduce(self, pickler: PayloadPickler) -> Any:
        pickler.references.append(self._handle)
        classes = self._opmesh_state() if pickler.for_a_call else ()
        return ask, (CurrentUnpickler, "reference", pickler.slot(self._handle), Ref, *classes)

    def _opmesh_state(self) -> tuple[type, ...]:
        return () if self._followed is None else self._followed.changed()

    def _opmesh_fetch(self) -> Any:
        from opmesh._functions.objects import fetch_object  # It makes calls, which take references.

        return fetch_object(self)
