"""Issues the ops that a cached plan is not enough for."""

from __future__ import annotations

from typing import Any

import torch

from opmesh._session.ambient import current_executor
from opmesh._session.handle import Handle, Use
from opmesh._session.peer import Device
from opmesh._tensor import dispatch, plans, remote, scope
from opmesh._tensor.ops import Op
from opmesh_protos.v1 import tensor_pb2, worker_pb2
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.tensors import values
from opmesh_runtime.tensors.meta import Meta
from opmesh_runtime.tensors.schema import leaves
from opmesh_runtime.transport.link import DecodedReply, PendingReply

aten = torch.ops.aten


def issue(op: Op, plan: plans.Plan, args: Any, kwargs: dict[str, Any], device: Device) -> Any:
    """Returns NotImplemented if the plan will do after all."""
    if plan.reshaped is not None:
        meta = plan.reshaped
        layout = (meta.shape, meta.strides, meta.offset)
        view = remote.run_where_it_lives(aten.as_strided.default, args[0], *layout)
        remote.adopt(args[0], view._handle)
        return args[0]
    if torch.get_default_dtype() is not torch.float32:
        explicit = _with_explicit_dtype(op, plan, args, kwargs)
        if explicit is not None:
            return dispatch.issue(op, *explicit, device)
    if op.draws and may_be_recomputed():
        _make_replayable(device)
    return _ask(op, args, kwargs, device) if plan.waits else NotImplemented


def may_be_recomputed() -> bool:
    """True in either kind of `torch.utils.checkpoint`, and in the backward pass that reruns it."""
    in_custom_function = (
        not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    )
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return in_custom_function or hooks is not None or scope.in_backward()


def draw_ticket() -> int:
    """A checkpoint rewinds only this process's generator, so a draw from it names a device's."""
    with torch._C._DisableTorchDispatch():
        return int(torch.randint(1, 1 << 62, (), device="cpu"))


def _make_replayable(device: Device) -> None:
    replay = worker_pb2.Replay(ticket=draw_ticket(), again=scope.in_backward())
    current_executor()._lane(device).add(worker_pb2.Item(replay=replay))


def _with_explicit_dtype(
    op: Op, plan: plans.Plan, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]] | None:
    """Rewrites a call whose result has this process's default dtype, which devices do not know."""
    result = plan.outputs[0] if plan.outputs else None
    if result is None or result.dtype.to_real() is not torch.get_default_dtype():
        return None
    if "dtype" in op.schema.argument_names[len(args) :]:
        return None if kwargs.get("dtype") else (args, {**kwargs, "dtype": result.dtype})
    tensors = [leaf for leaf in leaves(args) if isinstance(leaf, torch.Tensor)]
    if not tensors or any(t.is_floating_point() or t.is_complex() for t in tensors):
        return None

    def cast(tensor: remote.RemoteTensor) -> Any:
        return remote.run_where_it_lives(
            aten._to_copy.default, tensor, dtype=torch.get_default_dtype()
        )

    return plans.substitute(op, args, kwargs, cast)


def _ask(op: Op, args: Any, kwargs: dict[str, Any], device: Device) -> Any:
    """Runs the op and waits, to learn what it returned and how it changed what it wrote."""
    written = op.schema.written(args, kwargs)
    for tensor in written:
        if not tensor.is_sparse:
            # Its shape may change, and other wrappers may share its handle.
            tensor._handle = remote.run_where_it_lives(aten.alias.default, tensor)._handle
    uses: list[tuple[Handle, Use]] = []

    def name(tensor: Any) -> tensor_pb2.Value:
        uses.append((tensor._handle, Use.WRITE if any(tensor is w for w in written) else Use.READ))
        return tensor_pb2.Value(handle=tensor_pb2.Handle(id=tensor._handle.id))

    item = worker_pb2.Item(operation=plans.operation(op, *plans.substitute(op, args, kwargs, name)))
    lane = current_executor()._lane(device)
    lane.order(uses)
    request = PendingReply()
    position = lane.add(item, uses, request)
    try:
        reply = lane.answer(request, position).message
    except BaseException:
        request.on_done(lambda done: _discard(done, device))
        raise

    def output(kind: str, value: tensor_pb2.Value) -> torch.Tensor:
        meta = Meta.from_proto(value.handle.meta)
        return dispatch.output(op, args, device, value.handle.id, meta, (lane, position))

    layouts = {message.id: Meta.from_proto(message.meta) for message in reply.written}
    for tensor in written:
        remote.reshape(tensor, layouts[tensor._handle.id])
    result = values.decode(reply.value, output)
    parts = [
        op.schema.argument(alias, args, kwargs) if alias else part
        for alias, part in zip(op.schema.returns, op.schema.split(result), strict=True)
    ]
    return op.schema.join(parts)


def _discard(done: Promise[DecodedReply], device: Device) -> None:
    """Releases the results of an op whose caller stopped waiting."""
    if done.value is not None:
        ids = values.decode(done.value.message.value, lambda kind, value: [value.handle])
        handles = [leaf.id for leaf in leaves(ids) if isinstance(leaf, tensor_pb2.Handle)]
        device.peer.link.send(worker_pb2.Item(release=worker_pb2.Release(ids=handles)))
