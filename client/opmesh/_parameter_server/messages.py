"""What workers and the client tell parameter servers, and what those answer.

A *bundle* is the objects of one `replicate` call. Each server has a *shard* of it: some of its
tensors, by slot, and their optimizer state. The first also has its Python state, as *cells*.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from opmesh._parameter_server.exactly_once import AttemptToken

#: A holder's number, and a key in it. See `fields.py`.
Field = tuple[int, str | bytes]
#: A tensor's slot, or a cell.
Key = int | Field
#: Each write gives its key a new stamp. Here are the stamps and values that a reader lacks.
Delta = dict[Key, tuple[int, Any]]


class StateAddress(NamedTuple):
    """Of a bundle."""

    id: int
    #: The devices that have a shard of it.
    servers: tuple[str, ...]


class WriteId(NamedTuple):
    """The place of a write in a strategy's runs. It is alike on each replica, and in a replay."""

    run: int
    write: int
    #: Then `run` is the `job` of a ticket, and `write` counts that function's writes to one bundle.
    scheduled: bool = False


class OptimizerStep(NamedTuple):
    """One `optimizer.step()`, for the parameters of one server."""

    optimizer: int
    #: The caller's, with slots for parameters.
    groups: list[dict[str, Any]]
    attributes: dict[str, Any]
    gradients: dict[int, torch.Tensor]


class TensorWrite(NamedTuple):
    """A tensor that a function has changed."""

    value: torch.Tensor
    #: If the tensor no longer has this stamp, any `difference` is added to it instead.
    version: int
    difference: torch.Tensor | None


class ShardUpdate(NamedTuple):
    """A shard applies all of it at once, in the order of these fields."""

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
    #: Set by a scheduled function.
    attempt: AttemptToken | None = None


class UpdateResult(NamedTuple):
    delta: Delta
    #: The update was refused, and the news has the cells that the caller lacks.
    conflict: bool = False
    #: What the step has set in each of the optimizer's groups, and lastly among its attributes.
    settings: list[dict[str, Any]] | None = None
