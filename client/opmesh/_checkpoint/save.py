"""`om.save`."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from opmesh._checkpoint import calls, index, participants, random_state, state_tree, storage
from opmesh._checkpoint.codec import POLICIES, StateEncoder
from opmesh._session.ambient import home_name
from opmesh._session.peer import Device
from opmesh._state.variable import Variable
from opmesh._tensor import moving, scope
from opmesh._tensor.transfer import fetch
from opmesh._training.controller.crew import Crew
from opmesh_runtime.base.device_spec import DeviceSpec, short_task
from opmesh_runtime.base.errors import FailedPreconditionError, OpmeshError, UnavailableError
from opmesh_runtime.base.promise import Promise

# How long after another task the client may hear that a replica is lost, in looks and seconds.
_LOOKS, _LOOK_SECONDS = 100, 0.05
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:/")


def save(
    path: str | os.PathLike[str],
    state: Mapping[Any, Any],
    *,
    io_device: str | DeviceSpec | None = None,
    variable_policy: str = "none",
) -> None:
    """Writes a checkpoint, after all queued work, and returns once it is durable.

    It includes gradients and random state. The checkpoint that was at `path` stays whole until the
    new one is. In a multi-worker script, every process makes the call.

    Args:
        path: A folder. Each task writes its own tensors, so all must see it.
        state: Variables, handles, tensors, plain values and anything with a `state_dict`.
        io_device: Its task writes everything instead, so no shared disk is needed.
        variable_policy: "save_variable_devices" records each variable's device in the index.
            "expand_distributed_variables" also saves each component of a distributed one.

    Example:
        >>> om.save("run/latest", {"model": model, "opt": opt, "epoch": 3})
    """
    if variable_policy not in POLICIES:
        choices = ", ".join(POLICIES)
        raise ValueError(f"variable_policy must be one of {choices}, not {variable_policy!r}.")
    place, entries = folder_of(path), entries_of(state)
    crews = participants.crews_in(entries)
    roster = participants.shared_roster(crews)
    work = _Save(place, io_device, variable_policy, crews)
    together = partial(calls.together, roster, "om.save")
    with calls.apart():
        together(lambda: participants.settle(crews))
        together(lambda: participants.conclude(crews))
        together(lambda: participants.check_alike(entries))
        processes = together(lambda: work.prepare(entries, roster is not None))
        chief = roster is None or roster.process == 0
        together(lambda: work.write(processes) if chief else None)


def folder_of(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            "The checkpoint's path comes first, as in om.save(path, state), not a "
            f"{type(path).__name__}."
        )
    name = os.fsdecode(path)
    # A `Path` has made one slash of the two in a URL.
    if not name or "://" in name or _SCHEME.match(name):
        raise ValueError(
            f"A checkpoint's path must name a folder on a disk, not {name!r}. Mount the storage, "
            "or save to a folder and upload that."
        )
    name = os.path.expanduser(name)
    name = name if os.path.isabs(name) else os.path.join(os.getcwd(), name)
    if any(0xD800 <= ord(character) < 0xE000 for character in name):
        raise ValueError(f"A checkpoint's path must be UTF-8, unlike {name!r}. Rename the folder.")
    return name


def entries_of(state: Mapping[Any, Any]) -> dict[Any, Any]:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be a dict, such as {{'model': model}}, not a {type(state).__name__}."
        )
    return state if state_tree.children(state) is not None else dict(state)  # type: ignore[return-value]


class _ChangedError(Exception):
    """Another thread's call has written a placed object while it was being saved."""


class _Save:
    """The calling thread owns it."""

    def __init__(
        self, place: str, io_device: str | DeviceSpec | None, policy: str, crews: list[Crew]
    ) -> None:
        self._folder, self._io_device, self._policy, self._crews = place, io_device, policy, crews
        #: The state, with a snapshot, a `Mirrored` or a `Placed` for each live thing.
        self._tree: Any = None

    def prepare(self, entries: dict[Any, Any], shared: bool) -> dict[str, Any]:
        """Returns what is this process's own: its random state, and its place in the input."""
        objects = {}

        def take(key: state_tree.Key, leaf: Any) -> Any:
            if not state_tree.is_live(leaf):
                return leaf
            party = participants.participant(key, leaf)
            if isinstance(party, participants.Mirrored | participants.Placed):
                return party
            local = isinstance(party, participants.Local)
            with _about(key):
                snapshot = party._opmesh_snapshot(copy=not local or isinstance(leaf, Variable))
            if shared and local and snapshot.kind == "object":
                objects[key] = fetch(snapshot.value)
            return snapshot

        self._tree = state_tree.walk(entries, take)
        return {"random": random_state.gather(), "objects": objects}

    def write(self, processes: list[dict[str, Any]]) -> None:
        processes[0]["objects"] = {}  # The chief's are those of the state itself.
        with contextlib.ExitStack() as held:
            for crew in self._crews:
                held.enter_context(crew.paused())
            copy = False
            while True:
                replicas = [device for crew in self._crews for device in crew.replicas()]
                try:
                    return self._attempt(processes, copy)
                except _ChangedError:
                    copy = True
                except UnavailableError as error:
                    if not _is_lost(replicas, error):
                        raise

    def _attempt(self, processes: list[dict[str, Any]], copy: bool) -> None:
        """Placed objects are written from their own memory, unless `copy` is set."""
        home = scope.resolve(home_name() if self._io_device is None else self._io_device)
        # A policy records the first replica's device, so then that one writes.
        loads: Counter[Any] | None = Counter() if self._policy == "none" else None
        uncopied: list[tuple[participants.Placed, list[int]]] = []

        def view(key: state_tree.Key, leaf: Any) -> Any:
            with _about(key):
                if isinstance(leaf, participants.Placed):
                    if not copy:
                        uncopied.append((leaf, leaf.versions()))
                    return leaf._opmesh_snapshot(copy)
                return leaf.views(loads) if isinstance(leaf, participants.Mirrored) else leaf

        def writer_for(tensor: torch.Tensor) -> Device:
            return (self._io_device is None and moving.location(tensor)) or home

        save = secrets.token_hex(8)
        encoder = StateEncoder(save, self._policy, writer_for)
        content = {
            "variable_policy": self._policy,
            "shards": {},
            "state": encoder.encode(state_tree.walk(self._tree, view)),
            "gradients": encoder.gradients(),
            "processes": encoder.encode(processes, ("processes",)),
        }
        shards = list(encoder.shards.values())
        try:
            calls.on(home, storage.begin, self._folder, save)
            results = calls.side_by_side(
                [
                    (s.writer, storage.add_shard, (self._folder, save, s.name, s.tensors))
                    for s in shards
                ]
            )
            for result in results:
                unseen = isinstance(result, FailedPreconditionError)
                if unseen and not calls.on(home, storage.abandon, self._folder, save):
                    raise storage.overtaken(self._folder)
                if isinstance(result, OpmeshError):
                    raise result
            if any(placed.versions() != before for placed, before in uncopied):
                raise _ChangedError
            content["shards"] = {s.name: result for s, result in zip(shards, results, strict=True)}
            calls.on(home, storage.commit, self._folder, save, index.render(content))
        except BaseException as error:
            # An interrupt must not wait for another task. The next save clears up after it.
            if isinstance(error, Exception) or calls.is_here(home):
                with contextlib.suppress(OpmeshError):
                    calls.on(home, storage.abandon, self._folder, save)
            raise


def _is_lost(replicas: list[Device], error: UnavailableError) -> bool:
    suspected = any(short_task(calls.task_of(device)) == error.task for device in replicas)
    for _ in range(_LOOKS if suspected else 1):
        if any(device.peer.link.error is not None for device in replicas):
            return True
        Promise().wait(_LOOK_SECONDS)
    return False


@contextlib.contextmanager
def _about(key: state_tree.Key) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This was while saving {state_tree.name_of(key)!r}.")
        raise
