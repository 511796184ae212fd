"""A scheduled function's assignments to `om.Variable`s, each of which is applied once."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator

import torch

from opmesh._functions.calls import Call
from opmesh._functions.serialized import SerializedFunction
from opmesh._parameter_server.receipts import Ticket, receipt_for
from opmesh._session.ambient import current_body, current_executor
from opmesh._state.variable import Variable, assigner


@contextlib.contextmanager
def applied_once(ticket: Ticket) -> Iterator[None]:
    """For the assignments that the calling function makes in the block."""
    counts: collections.Counter[tuple[str, int]] = collections.Counter()

    def assign(variable: Variable, value: torch.Tensor, how: str) -> None:
        device = variable._handle.device
        target = device.name, variable._handle.storage.id
        args = (variable, value.detach(), how, ticket, target, counts[target])
        counts[target] += 1
        Call(_shipment(), args, {}, device).run()

    outer = assigner.set(assign)
    try:
        yield
    finally:
        assigner.reset(outer)


@functools.cache
def _shipment() -> SerializedFunction:
    return SerializedFunction(_assign, "Variable.assign")


def _assign(
    variable: Variable,
    value: torch.Tensor,
    how: str,
    ticket: Ticket,
    target: tuple[str, int],
    number: int,
) -> None:
    """On the variable's device."""
    receipt, body = receipt_for(ticket, target), current_body.get()
    assert body is not None
    with receipt.lock:
        if number >= receipt.applied:
            body.commit()  # The caller's loss must not come between the write and its receipt.
            variable._update(value, how)
            current_executor().wait()
            receipt.applied = number + 1
