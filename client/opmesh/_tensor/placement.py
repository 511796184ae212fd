"""Decides where an op runs, and brings its inputs there."""

from __future__ import annotations

from typing import Any

import torch

from opmesh._session.ambient import home_name
from opmesh._session.call_context import current_body
from opmesh._session.peer import PeerDevice
from opmesh._session.settings import log_placement, settings
from opmesh._tensor import dispatch, moves, plans, remote, scope
from opmesh._tensor.plans import Op
from opmesh_runtime.base.errors import InvalidArgumentError, UnimplementedError
from opmesh_runtime.tensors.schema import leaves


def stays_on(op: Op, device: PeerDevice) -> bool:
    """In a scope or a body: whether an op whose inputs are all on `device` runs there."""
    active = scope.current_scope()
    if active is None:
        return op.anchored or not _body_takes_it()
    return op.anchored or active.device() is device


def place(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    everything = list(leaves([args, list(kwargs.values())]))
    tensors = [leaf for leaf in everything if isinstance(leaf, torch.Tensor)]
    active = scope.current_scope()
    written = op.schema.written(args, kwargs)
    device = _choose(op, args, written, tensors, active)
    if any(_on_meta(leaf) for leaf in everything):
        return _run_without_data(op, args, kwargs)
    if device is None and not any(isinstance(t, remote.RemoteTensor) for t in tensors):
        return op.func(*args, **kwargs)
    if any(isinstance(leaf, torch.UntypedStorage | torch.TypedStorage) for leaf in everything):
        raise UnimplementedError(f"{op.schema.name} takes a storage, which cannot be remote.")
    # A generator's state is in this process, so its draws are made here and then sent.
    here = any(isinstance(leaf, torch.Generator) for leaf in everything)
    result = _run_with_copies(op, args, kwargs, written, None if here else device)
    if here and device is not None and not written:
        return _each(result, lambda tensor: moves.copy_value(tensor, device))
    return result


def _choose(
    op: Op, args: Any, written: list[Any], tensors: list[torch.Tensor], active: scope.Scope | None
) -> PeerDevice | None:
    """None means here, on plain tensors."""
    if written or op.schema.view:
        return moves.location(written[0] if written else args[0])
    saved = op.saved and op.schema.argument(op.saved, args, {})
    if isinstance(saved, remote.RemoteTensor):
        return moves.location(saved)
    if active is not None and not op.query:
        return active.device()
    if not op.query and _body_takes_it():
        return None
    return next(filter(None, map(moves.location, tensors)), None)


def _body_takes_it() -> bool:
    """An accelerator's body has already taken the ops that are its own, in its own mode."""
    body = current_body.get()
    return body is not None and body.device.plain and not scope.in_backward()


def _run_with_copies(
    op: Op, args: Any, kwargs: dict[str, Any], written: list[Any], device: PeerDevice | None
) -> Any:
    moved: dict[int, torch.Tensor] = {}

    def bring(tensor: torch.Tensor) -> torch.Tensor:
        if moves.location(tensor) is device:
            return tensor
        if id(tensor) not in moved:
            _check_policy(op, tensor, device)
            if tensor.requires_grad:
                moves.keep_gradient_placed(tensor)
            moved[id(tensor)] = moves.copy_value(tensor, device)
        return moved[id(tensor)]

    there = plans.substitute(op, args, kwargs, bring)
    if device is not None:
        result = dispatch.issue(op, *there, device)
    else:
        if settings.log_placement:
            log_placement(f"op {op.schema.name}", home_name())
        result = op.func(*there[0], **there[1])
    originals = {}
    for target in written:
        if (copy := moved.get(id(target))) is not None:
            originals[id(copy)] = target
            if target.shape != copy.shape:
                dispatch.dispatch(torch.ops.aten.resize_.default, (target, copy.shape), {})
            dispatch.dispatch(torch.ops.aten.copy_.default, (target, copy), {})
    return _each(result, lambda t: originals.get(id(t), t)) if originals else result


def _check_policy(op: Op, tensor: torch.Tensor, device: PeerDevice | None) -> None:
    if not settings.explicit_copies or op.func is torch.ops.aten.copy_.default:
        return
    source = moves.location(tensor)
    # As in PyTorch, a plain scalar goes anywhere. So do gradients, whose copies nobody can write.
    if (source is None and not tensor.dim()) or scope.in_backward():
        return
    have, want = (home_name() if d is None else d.name for d in (source, device))
    if have != want:
        raise InvalidArgumentError(
            f"{op.schema.name} runs on {want}, but one of its inputs is on {have}, and the device "
            "policy is 'explicit'. Copy it there with om.to."
        )


def _on_meta(value: Any) -> bool:
    if isinstance(value, torch.device):
        return value.type == "meta"
    return isinstance(value, torch.Tensor) and value.is_meta


def _run_without_data(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    def hollow(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, remote.RemoteTensor):
            return tensor
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    if any(isinstance(target, remote.RemoteTensor) for target in op.schema.written(args, kwargs)):
        raise InvalidArgumentError(f"{op.schema.name} cannot read a meta tensor: it has no data.")
    args, kwargs = plans.substitute(op, args, kwargs, hollow)
    return op.func(*args, **kwargs)


def _each(result: Any, change: Any) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(_each(part, change) for part in result)
    return change(result) if isinstance(result, torch.Tensor) else result
