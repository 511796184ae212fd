"""`om.restore`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from opmesh._checkpoint import calls, fitting, handles, loading, randomness, stored, trees
from opmesh._checkpoint.opening import Process, open_checkpoint
from opmesh._checkpoint.protocol import Gradients, Participant
from opmesh._checkpoint.saving import entries_of, folder_of
from opmesh._session.ambient import current_executor
from opmesh._training.data.distributed import DistributedInput, InputIterator
from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.base.errors import InvalidArgumentError, OpmeshError


def restore(
    path: str | os.PathLike[str],
    state: Mapping[Any, Any] | None = None,
    *,
    io_device: str | DeviceSpec | None = None,
) -> dict[Any, Any]:
    """Loads a checkpoint in place, with its gradients and random state.

    Everything is checked before anything is changed. In a multi-worker script, every process makes
    the call.

    Args:
        path: The folder that was given to `om.save`.
        state: What to load into, under the keys that were saved. Others are left unread.
        io_device: Its task reads everything, so no shared disk is needed.

    Returns:
        `state`, with its plain values filled in. With no `state`, everything as local values.

    Raises:
        NotFoundError: There is no checkpoint at `path`.
        DataLossError: One of its files is damaged or missing.
        InvalidArgumentError: It lacks a key, or has another shape or dtype for it.

    Example:
        >>> epoch = om.restore("run/latest", {"model": model, "opt": opt, "epoch": 0})["epoch"]
    """
    place = folder_of(path)
    if state is None:
        with calls.apart():
            return stored.read(open_checkpoint(place, io_device).state)  # type: ignore[no-any-return]
    entries = entries_of(state)
    crews = handles.crews_in(entries)
    roster = handles.shared_roster(crews)
    work = _Restore(entries, 0 if roster is None else roster.process)
    together = partial(calls.together, roster, "om.restore")
    with calls.apart():
        together(lambda: handles.settle(crews))
        together(lambda: work.check(place, io_device))
        together(lambda: handles.conclude(crews))
        try:
            together(lambda: work.offer(work.objects))
            together(lambda: work.offer(work.mirrored))
            together(lambda: work.offer(work.inputs))
        except Exception:
            work.take_back()
            raise
        together(work.finish)
    return entries


class _Step(NamedTuple):
    key: trees.Key
    party: Participant
    saved: Any
    gradients: Gradients


class _Restore:
    """The calling thread owns it.

    Only an object's own `load_state_dict` knows which states it takes. So such objects go first,
    and get their earlier states back if one refuses. Inputs are the last of them, because loading
    any state, even their own, changes where their next iteration begins.
    """

    def __init__(self, entries: dict[Any, Any], process: int) -> None:
        self._entries, self._process = entries, process
        self._own = Process({}, {})
        self._plain: dict[Any, Any] = {}
        self._checked: list[_Step] = []
        self.objects: list[_Step] = []
        self.mirrored: list[_Step] = []
        self.inputs: list[_Step] = []
        self._earlier: list[_Step] = []

    def check(self, place: str, io_device: str | DeviceSpec | None) -> None:
        checkpoint = open_checkpoint(place, io_device)
        if self._process < len(checkpoint.processes):
            self._own = checkpoint.processes[self._process]
        for key, live, saved in fitting.pairs(self._entries, checkpoint.state):
            own, gradients = self._own.objects.get(key, saved), checkpoint.gradients.get(key, {})
            step = _Step(key, handles.participant(key, live), own, gradients)
            current = step.party._opmesh_snapshot(copy=False)
            fitting.check(key, current, step.saved, checkpoint.shapes)
            if current.kind != "object":
                self._checked.append(step)
            elif isinstance(live, DistributedInput | InputIterator):
                with _about(key):
                    live._check(stored.read(step.saved))
                self.inputs.append(step)
            elif isinstance(step.party, handles.Mirrored):
                self.mirrored.append(step)
            else:
                self.objects.append(step)
        for name, item in self._entries.items():
            self._plain[name] = loading.filled(item, checkpoint.state[name])

    def offer(self, steps: list[_Step]) -> None:
        for step in steps:
            now = step.party._opmesh_snapshot(copy=True)
            self._earlier.append(step._replace(saved=now.value, gradients=now.gradients or {}))
            _load(step)

    def take_back(self) -> None:
        for step in reversed(self._earlier):
            with contextlib.suppress(Exception):  # The refusal is what the user needs to hear of.
                _load(step)

    def finish(self) -> None:
        self._earlier = []
        for step in self._checked:
            _load(step)
        randomness.scatter(self._own.random)
        for name, value in self._plain.items():
            self._entries[name] = value


def _load(step: _Step) -> None:
    with _about(step.key):
        step.party._opmesh_load(step.saved, step.gradients)
        if isinstance(step.party, handles.Local):
            current_executor().wait()


@contextlib.contextmanager
def _about(key: trees.Key) -> Iterator[None]:
    try:
        yield
    except OpmeshError as error:
        error.add_note(f"This was while restoring {trees.name_of(key)!r}.")
        raise
    except Exception as error:
        raise InvalidArgumentError(
            f"{trees.name_of(key)!r} refused its saved state with {error!r}. Build it as it "
            "was when it was saved."
        ) from error
