"""A stand-in for a GPU, on the CPU: its writes stay queued until somebody waits for them."""

import contextlib
import functools
import threading

from opmesh_runtime.devices import discovery
from opmesh_runtime.devices.device import Accelerator, Queue

_current = threading.local()


class LaggingQueue(Queue):
    def __init__(self):
        self.lock, self.pending = threading.Lock(), []

    @contextlib.contextmanager
    def bound(self):
        _current.queue = self
        yield

    def drain(self):
        with self.lock:
            while self.pending:
                self.pending.pop(0)()

    def when_drained(self, callback):
        self.drain()
        callback()


class LaggingDevice(Accelerator):
    def new_queue(self):
        return LaggingQueue()

    @contextlib.contextmanager
    def visit(self, queue):
        if queue is not None:
            queue.drain()
        yield

    def compute(self, schema, args, kwargs, kernel):
        work = functools.partial(super().compute, schema, args, kwargs, kernel)
        if schema.returns == ("self",):
            _current.queue.pending.append(work)
            return args[0]
        _current.queue.drain()
        return work()

    def adopt(self, tensor):
        self.hold(tensor)
        return tensor


def pretend_gpus(monkeypatch, count):
    monkeypatch.setattr("torch.cuda.device_count", lambda: count)
    monkeypatch.setitem(discovery._CLASSES, "GPU", LaggingDevice)
