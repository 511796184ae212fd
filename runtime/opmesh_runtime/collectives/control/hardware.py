"""Takes a member's part from where its tensor is: on the host, on its GPU, or through a copy."""

from __future__ import annotations

import torch

from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.collectives.control import member
from opmesh_runtime.collectives.control.attempt import MemberCall
from opmesh_runtime.collectives.control.gpus import Gpu, default_stream
from opmesh_runtime.collectives.control.ordering import OrderingSlot
from opmesh_runtime.devices.host import to_host
from opmesh_runtime.tensors.faults import classify


def run(call: MemberCall, slot: OrderingSlot | None, tensor: torch.Tensor) -> torch.Tensor:
    gpu = call.process.gpu(call.device)
    if gpu is None and tensor.is_cpu:
        return member._run_in_place(call, slot, tensor)
    if gpu is not None and tensor.device != gpu.device.torch_device:
        gpu = None
    try:
        # A body's modes would take these ops for the user's.
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            if gpu is None or call.spec.implementation == "ring":
                return _run_through_host(call, slot, tensor)
            return _run_on_gpu(call, slot, tensor, gpu)
    except RuntimeError as exception:  # Such as no memory for the result.
        if isinstance(exception, OpmeshError):
            raise
        raise classify(exception, f"{call.name} on {call.device}") from None


def _run_on_gpu(
    call: MemberCall, slot: OrderingSlot | None, tensor: torch.Tensor, gpu: Gpu
) -> torch.Tensor:
    """The leader may still send the data through the host, for another member's sake."""
    call.gpu = gpu
    with default_stream(tensor.device):
        result = member._run_in_place(call, slot, tensor)
    return gpu.device.adopt(result)


def _run_through_host(
    call: MemberCall, slot: OrderingSlot | None, tensor: torch.Tensor
) -> torch.Tensor:
    try:
        copy = to_host(tensor)
    except Exception as exception:
        member.fail(call, slot, classify(exception, f"{call.name} on {call.device}"))
    result = member._run_in_place(call, slot, copy)
    if tensor.is_cpu:
        return result
    # The member's own, unless a body has put the input on other hardware.
    devices = call.process.devices()
    for device in (devices.get(call.device), *devices.values()):
        if device is not None and device.torch_device == tensor.device:
            with device.tracing():
                return device.adopt(result)
    return result.to(tensor.device)
