"""What workers and the client tell parameter servers, and what those answer.

A *bundle* is the objects of one `replicate` call. Each server has a *shard* of it: some of its
tensors, by slot, and their optimizer state. The first also has its Python state, as *cells*.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from opmesh._parameter_server.receipts import Ticket

#: A holder's number, and a key in it. See `cells.py`.
Cell = tuple[int, str | bytes]
#: A tensor's slot, or a cell.
Key = int | Cell
#: Each write gives its key a new stamp. Here are the stamps and values that a reader lacks.
News = dict[Key, tuple[int, Any]]


class Address(NamedTuple):
    """Of a bundle."""

    id: int
    #: The devices that have a shard of it.
    servers: tuple[str, ...]


class Turn(NamedTuple):
    """The place of a write in a strategy's runs. It is alike on each replica, and in a replay."""

    run: int
    write: int
    #: Then `run` is the `job` of a ticket, and `write` counts that function's writes to one bundle.
    scheduled: bool = False


class Step(NamedTuple):
    """One `optimizer.step()`, for the parameters of one server."""

    optimizer: int
    #: The caller's, with slots for parameters.
    groups: list[dict[str, Any]]
    attributes: dict[str, Any]
    gradients: dict[int, torch.Tensor]


class Write(NamedTuple):
    """A tensor that a function has changed."""

    value: torch.Tensor
    #: If the tensor no longer has this stamp, any `difference` is added to it instead.
    stamp: int
    difference: torch.Tensor | None


class Update(NamedTuple):
    """A shard applies all of it at once, in the order of these fields."""

    #: None for the client's own writes.
    turn: Turn | None = None
    #: No replica will go back to a run before this one.
    oldest: int = 0
    writes: dict[int, Write] | None = None
    #: Outside a run, the update is refused if any has been written since the caller read it.
    cells: dict[Cell, bytes] | None = None
    #: A slot, an in-place method, and its operand.
    assignment: tuple[int, str, torch.Tensor] | None = None
    #: For some optimizers, a new state of their parameters, by slot.
    states: dict[int, dict[int, Any]] | None = None
    step: Step | None = None
    #: Set by a scheduled function.
    ticket: Ticket | None = None


class Outcome(NamedTuple):
    news: News
    #: The update was refused, and the news has the cells that the caller lacks.
    conflict: bool = False
    #: What the step has set in each of the optimizer's groups, and lastly among its attributes.
    settings: list[dict[str, Any]] | None = None
