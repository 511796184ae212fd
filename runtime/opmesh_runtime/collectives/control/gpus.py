"""The GPUs of members, and how buffers get from one to another.

All of a collective's work on a GPU is on its default stream, whichever thread issues it. So the
staging, the launch and the finish, which may be three threads', need no other order.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from opmesh_runtime.devices.device import Device


class Gpu(NamedTuple):
    device: Device
    #: That of its hardware, which other logical devices and other processes may share.
    uuid: str

    def bring(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor if it is on this hardware, and else a copy."""
        here = self.device.torch_device
        if tensor.device == here:
            return tensor
        with default_stream(tensor.device), default_stream(here):
            return self.device.adopt(tensor) if tensor.is_cpu else tensor.to(here)


def identify_gpu(device: Device) -> Gpu | None:
    """None unless NCCL can use it."""
    if device.torch_device.type != "cuda" or not dist.is_nccl_available():
        return None
    return Gpu(device, str(torch.cuda.get_device_properties(device.torch_device).uuid))


@contextlib.contextmanager
def default_stream(device: torch.device) -> Iterator[None]:
    """Work in it comes after what this thread has issued, and before what it issues next."""
    if device.type != "cuda":
        yield
        return
    own, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    if own != default:
        default.wait_stream(own)
    try:
        with torch.cuda.device(device), torch.cuda.stream(default):
            yield
    finally:
        if own != default:
            own.wait_stream(default)
