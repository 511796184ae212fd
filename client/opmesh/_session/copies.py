"""Copies a tensor's value to a device, from one, and between two. None of it is differentiable."""

from __future__ import annotations

import torch

from opmesh._session.ambient import current_executor
from opmesh._session.handle import Handle, Storage, Use
from opmesh._session.lane import Lane
from opmesh._session.peer import Device
from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.tensors import codec
from opmesh_runtime.tensors.meta import Meta
from opmesh_runtime.transport.link import PendingReply, TransferScope


def put(tensor: torch.Tensor, device: Device) -> Handle:
    """The value is taken now, so the caller may change the tensor at once."""
    meta = Meta.of(tensor).compact()
    executor = current_executor()
    lane = executor._lane(device)
    handle = new_handle(device, meta)
    with TransferScope(device.peer.link) as ship:
        message = worker_pb2.Put(id=handle.id, tensor=codec.Encoder(ship).tensor(tensor))
        lane.add(worker_pb2.Item(put=message), [(handle, Use.WRITE)], nbytes=meta.nbytes)
    executor._issued(lane)
    return handle


def fetch(handle: Handle) -> torch.Tensor:
    lane = current_executor()._lane(handle.device)
    item = worker_pb2.Item(fetch=worker_pb2.Fetch(id=handle.id))
    tensor = lane.ask(item, [(handle, Use.READ)]).tensor
    assert tensor is not None
    return tensor


def copy(handle: Handle, device: Device) -> Handle:
    """The bytes go straight from one engine to the other."""
    if handle.device.peer.client is not device.peer.client:
        return put(fetch(handle), device)
    executor = current_executor()
    source, target = executor._lanes_for([handle.device, device])
    result = new_handle(device, handle.meta.compact())
    _send(source, handle, target, result)
    executor._issued(source, target)
    return result


def new_handle(device: Device, meta: Meta) -> Handle:
    """For an item that is about to write it."""
    id = device.peer.new_id()
    return Handle(device, id, meta, Storage(id))


def _send(source: Lane, handle: Handle, target: Lane, result: Handle) -> None:
    uses = [(handle, Use.READ)]
    source.order(uses)
    send = worker_pb2.Send(id=handle.id, target=target.peer.link.peer, key=result.id)
    sent = PendingReply()
    source.add(worker_pb2.Item(send=send), uses, sent)
    try:
        receive = worker_pb2.Item(receive=worker_pb2.Receive(key=result.id, id=result.id))
        target.add(receive, [(result, Use.WRITE)], nbytes=result.meta.nbytes)
    finally:
        target.expect(result.id, sent)
