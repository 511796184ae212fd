"""GPUs and `ProcessGroupNCCL` for machines without them. Data is on the CPU, and Gloo moves it."""

import os
import threading
import types

import torch
import torch.distributed as dist

from opmesh_runtime.collectives.control import backend
from opmesh_runtime.devices.configuration import DevicePart
from opmesh_runtime.devices.device import Device

NCCL_DTYPES = {torch.uint8, torch.int8, torch.int32, torch.int64, torch.float, torch.double}


class StandInGpu(Device):
    plain = False

    def __init__(self, name, uuid):
        super().__init__(name, DevicePart("GPU"), whole=False)
        self.uuid = uuid


class Nccl:
    """The library, which keeps what it has been asked. Clear `flowing` to stall its operations."""

    def __init__(self, monkeypatch):
        self.groups, self.flowing, self.connecting = [], threading.Event(), threading.Event()
        self.flowing.set()
        self.connecting.set()
        monkeypatch.setattr(dist, "ProcessGroupNCCL", self, raising=False)
        monkeypatch.setenv("TORCH_NCCL_NONBLOCKING_TIMEOUT", "60")
        monkeypatch.setattr(
            backend,
            "identify_gpu",
            lambda device: None if device.plain else backend.Gpu(device, device.uuid),
        )

    def Options(self):
        return types.SimpleNamespace(config=types.SimpleNamespace(blocking=1))

    def __call__(self, store, rank, size, options):
        self.groups.append(group := _Group(self, store, rank, size, options))
        return group

    @property
    def inputs(self):
        return [tensor for group in self.groups for tensor in group.inputs]


class _Group:
    """Like the real one, it connects in its first launch, and an abort ends work without error."""

    def __init__(self, library, store, rank, size, options):
        self.library, self.rank, self.options = library, rank, options
        self.environment = dict(os.environ)
        self.inputs, self.aborted, self.error = [], False, None
        self.polled_after_abort = False  # The real one would freeze the process.
        self._gloo, self._arguments = None, (store, rank, size)

    def abort(self):
        self.aborted, self._gloo = True, None

    def allreduce(self, tensors, options):
        return self._launch("allreduce", tensors[0], tensors, options)

    def broadcast(self, tensors, options):
        return self._launch("broadcast", tensors[0], tensors, options)

    def allgather(self, outputs, tensor, timeout):
        return self._launch("allgather", tensor, outputs, tensor, timeout)

    def alltoall_base(self, output, tensor, *more):
        return self._launch("alltoall_base", tensor, output, tensor, *more)

    def _launch(self, method, tensor, *arguments):
        assert tensor.dtype in NCCL_DTYPES
        assert tensor.is_contiguous()
        self.inputs.append(tensor.clone())
        self.library.connecting.wait()
        if self._gloo is None:
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device("127.0.0.1", lazy_init=False)]
            self._gloo = dist.ProcessGroupGloo(*self._arguments, options)
        return _Work(self, getattr(self._gloo, method)(*arguments))


class _Work:
    def __init__(self, group, work):
        self._group, self._work = group, work

    def is_completed(self):
        group = self._group
        group.polled_after_abort |= group.aborted
        if group.aborted or group.error:
            return True
        return group.library.flowing.is_set() and self._work.is_completed()

    def wait(self):
        assert self.is_completed()
        if self._group.error:
            raise self._group.error
        if not self._group.aborted:
            self._work.wait()
