"""How a handle takes part in a save and a restore.

A handle stands for an object that is elsewhere, perhaps in pieces. It defines the two methods of
`Participant`, and presents the state as the plain local object would, so that a checkpoint knows
nothing of strategies. Files, checks and atomicity are not its concern. A `Replicated` or a `Ref`
that does not define them gets the defaults in `handles.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

#: The `.grad` of those of an object's tensors that have one, by the keys that lead to them.
Gradients = dict[tuple[Any, ...], Any]


class Snapshot(NamedTuple):
    """The state of one object. `snapshots.take(obj, copy)` makes it from a real one."""

    #: It decides how a checkpoint is checked against the object. A "tensor", a "module" and an
    #: "optimizer" must fit in keys, shapes and dtypes, and an "object" judges for itself. A "value"
    #: is a plain structure, which may hold further snapshots.
    kind: Literal["tensor", "module", "optimizer", "object", "value"]
    #: The tensor, the `state_dict()` or the structure. Leave tensors where they are, as remote
    #: tensors: each is written by the task that holds it.
    value: Any
    #: For an optimizer, the shapes of its parameters, in the order of its groups.
    shapes: Sequence[Sequence[int]] = ()
    #: For a distributed variable, the tensor on each of its devices.
    components: Sequence[Any] = ()
    #: Only an object that has a key of its own in the state has them.
    gradients: Gradients | None = None


class Participant(Protocol):
    """Both methods are called in the client, with no device scope and no grad."""

    def _opmesh_snapshot(self, copy: bool) -> Snapshot:
        """Waits for the work that is queued on the object, and returns its state.

        With `copy`, the tensors will be read later, so they must be copies if anything may write
        them meanwhile. Without it, only their shapes and dtypes are looked at.
        """

    def _opmesh_load(self, saved: Any, gradients: Gradients) -> None:
        """Takes a state that has been checked against its snapshot, and returns once it is loaded.

        `saved` is like `Snapshot.value`, with a small `stored.Stored` in place of each tensor,
        which has `.shape` and `.dtype`. Send any part of it to any task as a function's argument.
        There, `stored.read(part)` gives it with plain tensors, read by that task, and
        `loading.load(obj, part)` loads it into a real module, optimizer, tensor or other object.
        `gradients.load` does that for the gradients.
        """
