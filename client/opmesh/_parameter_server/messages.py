"""What workers and the client tell parameter servers, and what the servers answer.

The objects of one `replicate` call are one *server state*. Each server has a *server shard* of it:
some of its tensors, by slot, and their optimizer state. The first server also has its Python state,
as *fields*.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from opmesh._parameter_server.exactly_once import AttemptToken

#: A holder's number, and a key in it. See `python_state.py`.
Field = tuple[int, str | bytes]
#: A tensor's slot, or a field.
Key = int | Field
#: The versions and values that a reader lacks. Each write gives its key a new version.
Delta = dict[Key, tuple[int, Any]]


class StateAddress(NamedTuple):
    """Where a server state lives."""

    id: int
    #: The devices that have a shard of it.
    servers: tuple[str, ...]


class WriteId(NamedTuple):
    """The place of a write in a strategy's runs. It is alike on each replica and in a replay."""

    run: int
    write: int
    #: If set, `run` is the id of a scheduled call, and `write` counts its writes to one state.
    scheduled: bool = False


class OptimizerStep(NamedTuple):
    """One `optimizer.step()`, for the parameters of one server."""

    optimizer: int
    #: The caller's `param_groups`, with slots in place of parameters.
    groups: list[dict[str, Any]]
    attributes: dict[str, Any]
    gradients: dict[int, torch.Tensor]


class TensorWrite(NamedTuple):
    """A tensor that a function has changed."""

    value: torch.Tensor
    #: If the tensor no longer has this version, any `difference` is added to it instead.
    version: int
    difference: torch.Tensor | None


class ShardUpdate(NamedTuple):
    """One change to a shard, which applies it all at once, in the order of these attributes."""

    #: None for the client's own writes.
    write_id: WriteId | None = None
    #: No replica will go back to a run before this one.
    oldest: int = 0
    writes: dict[int, TensorWrite] | None = None
    #: Outside a run, the update is refused if any has been written since the caller read it.
    fields: dict[Field, bytes] | None = None
    #: A slot, an in-place method, and its operand.
    assignment: tuple[int, str, torch.Tensor] | None = None
    #: For some optimizers, a new state of their parameters, by slot.
    states: dict[int, dict[int, Any]] | None = None
    step: OptimizerStep | None = None
    #: Only a scheduled function sets this.
    attempt: AttemptToken | None = None


class UpdateResult(NamedTuple):
    """A shard's answer to an update."""

    delta: Delta
    #: Whether the update was refused. The delta then has the fields that the caller lacks.
    conflict: bool = False
    #: What the step has set in each of the optimizer's groups, and lastly among its attributes.
    settings: list[dict[str, Any]] | None = None
