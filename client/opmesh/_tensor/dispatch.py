"""The way of every op that meets a remote tensor or a scope.

`issue` is the hot path. It makes one pass over the arguments, looks up one cached plan, and appends
a few integers to the open batch. It is written flat because each Python call costs about 2% of an
op. Everything unusual leaves it for another module.
"""

from __future__ import annotations

from typing import Any

import torch

from opmesh._session.ambient import ambient, current_executor
from opmesh._session.call_context import current_body
from opmesh._session.lane import closed_error
from opmesh._session.peer import Handle, PeerDevice, Storage, Use
from opmesh._session.settings import log_placement, settings
from opmesh._tensor import moves, placement, plans, remote, special_ops
from opmesh._tensor.plans import INT64, Op
from opmesh_runtime.tensors.meta import Meta

# By id, because an overload's own hash is written in Python. The `Op` keeps it alive.
_ops: dict[int, tuple[Op, Any]] = {}
_inference = torch.is_inference_mode_enabled
_default_dtype = torch.get_default_dtype
_plans = plans.plans
_UNSENDABLE = (torch.Tensor, torch.Generator, torch.UntypedStorage, torch.TypedStorage)


def op_of(func: Any) -> tuple[Op, Any]:
    """The op, and its override if it has one."""
    if id(func) not in _ops:
        op = Op(func)
        _ops.setdefault(id(func), (op, special_ops.find_override(op)))
    return _ops[id(func)]


def dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    op, override = _ops.get(id(func)) or op_of(func)
    if override is not None:
        result = override(op, args, kwargs)
        if result is not NotImplemented:
            return result
    return issue(op, args, kwargs, None)


def issue(op: Op, args: Any, kwargs: dict[str, Any], device: PeerDevice | None) -> Any:
    """Queues an op and returns its results. With a `device`, all its tensors must be there."""
    key: list[Any] = [op, _default_dtype()]
    handles: list[Handle] = []
    integers: list[int] = []
    reals: list[float] = []
    sendable = _scan(args, op.varying, key, handles, integers, reals)
    if kwargs:
        key += kwargs
        varying = [op.varying_by_name[name] for name in kwargs]
        sendable &= _scan(kwargs.values(), varying, key, handles, integers, reals)

    if device is None:
        if not sendable or not handles:
            return placement.place(op, args, kwargs)
        device = handles[0].device
        for handle in handles:
            if handle.device is not device:
                return placement.place(op, args, kwargs)
        unscoped = ambient.scope is None and current_body.get() is None
        if not unscoped and not placement.stays_on(op, device):
            return placement.place(op, args, kwargs)

    plan = _plans.get(tuple(key)) or plans.make(tuple(key), op, args, kwargs, device.name)
    if settings.log_placement:
        log_placement(f"op {op.schema.name}", device.name)
    if plan.unusual:
        result = special_ops.issue_unplanned(op, plan, args, kwargs, device)
        if result is not NotImplemented:
            return result

    peer = device.peer
    executor = ambient.executor or current_executor()
    lane = executor._lanes.get(device)
    if lane is None or not executor._streaming or peer.link.error:
        lane = executor._lane(device)
    words = [0]
    alone = True
    for handle in handles:
        words.append(handle.id)
        if handle.storage.lane is not lane or handle.storage.others:
            alone = False
    if not alone:
        lane.order(_uses(handles, plan.written))

    outbox, dropped = peer.outbox, peer.dropped
    with peer.lock:
        if lane.closed:
            raise closed_error()
        words[0] = peer.signatures.get(plan) or peer.define(plan, plan.signature)
        if outbox.run_lane != lane.id:
            outbox.open_run(lane.id)
        while dropped:
            gone, storage = dropped[0]
            if storage.lane is not lane or storage.others:
                peer.release_dropped()
                outbox.open_run(lane.id)
                break
            del dropped[0]
            outbox.words += (0, gone)
        # No call stands between these, so Ctrl-C cannot part an op from its count.
        first = peer.next_id
        peer.next_id = first + plan.count
        outbox.words += (*words, *integers, first)
        outbox.reals += reals
        lane.position = position = lane.position + 1
        for handle in handles:
            storage = handle.storage
            # Asked again under the lock, because another thread may have used it meanwhile.
            if storage.lane is not lane or storage.others:
                for used, use in _uses(handles, plan.written):
                    used.storage.note(lane, position, use)
                break
            storage.used = position
        else:
            for index in plan.written:
                handles[index].storage.written = position

    if plan.single is not None:
        result = remote.wrap(Handle(device, first, plan.single, Storage(first, lane, position)))
    else:
        made = _outputs(op, plan, args, device, first, (lane, position))
        result = assemble(op, plan.shape, made, args, kwargs)
    if position >= lane.next_checkpoint or executor._blocking:
        executor._issued(lane)
    return result


def _scan(
    values: Any,
    varying: Any,
    key: list[Any],
    handles: list[Handle],
    integers: list[int],
    reals: list[float],
) -> bool:
    """Splits arguments into what identifies their plan and what each use supplies.

    False if one cannot go as it is, such as a plain tensor.
    """
    sendable = True
    index = -1
    for value in values:
        index += 1
        kind = type(value)
        if kind is remote.RemoteTensor or issubclass(kind, remote.RemoteTensor):
            handle = value._handle
            key.append(handle.meta)
            handles.append(handle)
            if value.requires_grad and not value._has_placement_hook and value.is_leaf:
                moves.keep_gradient_placed(value)
        elif kind is int:
            if varying[index] and value in INT64:
                key.append(int)
                integers.append(value)
            else:
                key.append(value)
        elif kind is float and varying[index]:
            key.append(float)
            reals.append(value)
        elif kind is list or issubclass(kind, tuple):
            key += (list, len(value))
            sendable &= _scan(value, [varying[index]] * len(value), key, handles, integers, reals)
        elif kind is float or kind is complex:
            key.append((kind, repr(value)))  # As text, so 0.0 is not -0.0 and NaN is NaN.
        elif issubclass(kind, _UNSENDABLE) or (kind is torch.device and value.type == "meta"):
            sendable = False
        else:
            key.append((kind, value))  # With its type, so True is not 1.
    return sendable


def _uses(handles: list[Handle], written: list[int]) -> list[tuple[Handle, Use]]:
    return [(h, Use.WRITE if i in written else Use.READ) for i, h in enumerate(handles)]


def _outputs(
    op: Op, plan: plans.OpPlan, args: Any, device: PeerDevice, first: int, mark: Any
) -> list[Any]:
    numbered = enumerate(plan.outputs, first)
    return [meta and output(op, args, device, id, meta, mark) for id, meta in numbered]


def output(op: Op, args: Any, device: PeerDevice, id: int, meta: Meta, mark: Any) -> torch.Tensor:
    """One new result of an op. `mark` is where it is made."""
    if not op.schema.view:
        return remote.wrap(Handle(device, id, meta, Storage(id, *mark)))
    handle = Handle(device, id, meta, args[0]._handle.storage)
    handle.born = mark
    return wrap_view(handle, args[0])


def wrap_view(handle: Handle, base: torch.Tensor) -> torch.Tensor:
    if _inference() and not base.is_inference():
        # It will share its base's version counter, which an inference tensor cannot.
        with torch.inference_mode(False):
            return remote.wrap(handle)
    return remote.wrap(handle)


def assemble(
    op: Op, shape: list[int | None], made: list[Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Puts flat results in the form that the op returns."""
    parts, at = [], 0
    for alias, length in zip(op.schema.returns, shape, strict=True):
        if alias is not None:
            parts.append(op.schema.argument(alias, args, kwargs))
        else:
            parts.append(made[at] if length is None else made[at : at + length])
            at += 1 if length is None else length
    return op.schema.join(parts)
