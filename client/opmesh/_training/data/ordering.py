"""What decides a loader's batches: random generators, `set_epoch`, and its own state."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from opmesh._session import generators
from opmesh._training.data import carried, loaders, plain

#: By name, and all plain values. A tensor would stay on its host.
States = dict[str, Any]

_WORKERS_RUNNING = "persistent_workers"
_STATE = "loader.state_dict"


def global_marks() -> States:
    """They tell whether a global generator has been drawn from, and are quick to take."""
    return {name: generators.mark(each) for name, each in generators.GLOBAL.items()}


def drawn_since(marks: States) -> set[str]:
    return {name for name, mark in global_marks().items() if mark != marks[name]}


def global_states() -> States:
    return {name: generators.state_of(each) for name, each in generators.GLOBAL.items()}


def set_globals(states: Mapping[str, Any]) -> None:
    for name in generators.GLOBAL.keys() & states.keys():
        generators.set_state(generators.GLOBAL[name], states[name])


@contextlib.contextmanager
def globals_as(states: Mapping[str, Any]) -> Iterator[None]:
    """Afterwards the global generators are as they were before."""
    kept = global_states()
    try:
        set_globals(states)
        yield
    finally:
        set_globals(kept)


def own_generators(loader: Any) -> States:
    return {name: generators.state_of(each) for name, each in _generators(loader).items()}


def set_own_generators(loader: Any, states: Mapping[str, Any]) -> None:
    for name, generator in _generators(loader).items():
        if name in states:
            generators.set_state(generator, states[name])


def own_states(loader: Any) -> States:
    """Between epochs, all that the loader itself holds of what decides the next."""
    states = own_generators(loader) | carried.changes(loader)
    for name, part in loaders.parts(loader):
        if hasattr(part, "set_epoch") and isinstance(getattr(part, "epoch", None), int):
            states[f"{name}.epoch"] = part.epoch
    for name, part in _stateful(loader):
        if (state := state_of(part)) is not None:
            states[f"{name}.state_dict"] = state
    if isinstance(loader, DataLoader) and loader.persistent_workers:
        states[_WORKERS_RUNNING] = loader._iterator is not None
    return states


def set_own(loader: Any, states: Mapping[str, Any]) -> None:
    if isinstance(loader, DataLoader) and _WORKERS_RUNNING in states and _STATE not in states:
        # Only the epoch that starts the workers draws a seed for them.
        if not states[_WORKERS_RUNNING]:
            loader._iterator = None
        elif loader._iterator is None:
            with globals_as({}):
                iter(loader)
    for name, part in _stateful(loader):
        if (state := states.get(f"{name}.state_dict")) is not None:
            part.load_state_dict(plain.unpack(state))
            if loaders.is_torchdata(part):
                with globals_as({}):
                    part.state_dict()  # It takes the state up only now, and draws as it does.
    _set_attributes(loader, states)
    carried.apply(loader, states)


def state_of(part: Any) -> Any:
    """Its `state_dict()` as plain values. None if it has none, or one that holds objects."""
    # Asking a `StatefulDataLoader` that has not begun would begin its epoch.
    if not loaders.is_stateful(part) or (loaders.is_torchdata(part) and part._iterator is None):
        return None
    try:
        return plain.pack(part.state_dict())
    except (TypeError, NotImplementedError):
        return None


def resume(loader: Any, start: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Any]:
    """An iterator that goes on from a loader's own state in mid-epoch."""
    _set_attributes(loader, start)
    loader.load_state_dict(plain.unpack(now[_STATE]))
    iterator: Iterator[Any] = iter(loader)
    set_own_generators(loader, now)
    return iterator


def mid_epoch(loader: Any, first: Any) -> States:
    """What `resume` takes. Empty unless the loader's state has moved on since its `first` batch."""
    state = state_of(loader)
    if state is None or (state == first and not loaders.is_torchdata(loader)):
        return {}
    return {**own_generators(loader), _STATE: state}


def _set_attributes(loader: Any, states: Mapping[str, Any]) -> None:
    set_own_generators(loader, states)
    for name, part in loaders.parts(loader):
        if f"{name}.epoch" in states and hasattr(part, "set_epoch"):
            part.set_epoch(states[f"{name}.epoch"])


def _stateful(loader: Any) -> list[tuple[str, Any]]:
    """A loader that has a state speaks for its parts."""
    if loaders.is_stateful(loader):
        return [("loader", loader)]
    found = {id(part): (name, part) for name, part in loaders.parts(loader)}
    return [
        (name, part)
        for name, part in found.values()
        if loaders.is_stateful(part) and not isinstance(part, torch.nn.Module)
    ]


def _generators(loader: Any) -> dict[str, Any]:
    found: dict[int, tuple[str, Any]] = {}
    for name, part in loaders.parts(loader):
        for attribute, value in getattr(part, "__dict__", {}).items():
            own = value is not torch.default_generator and type(value) is not random.SystemRandom
            if own and isinstance(value, generators.KINDS):
                found.setdefault(id(value), (f"{name}.{attribute}", value))
    return dict(found.values())
