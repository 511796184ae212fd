"""Where deliveries meet the items that wait for them, whichever comes first."""

from __future__ import annotations

import threading
from collections import deque

import torch

from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.tensors.parcel import Parcel

Content = torch.Tensor | Parcel | common_pb2.Error | None


class Inbox:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the fields below.
        self._early: dict[int, Content] = {}
        self._awaited: dict[int, Promise[Content]] = {}
        # Keys whose sender was given up on. Its delivery may still come, and must not be kept.
        self._given_up: deque[int] = deque(maxlen=1024)

    def expect(self, key: int) -> Promise[Content]:
        """Dropping the promise is enough to discard the delivery."""
        promise: Promise[Content] = Promise()
        with self._lock:
            if key not in self._early:
                return self._awaited.setdefault(key, promise)
            content = self._early.pop(key)
        promise.resolve(content)
        return promise

    def deliver(self, key: int, content: Content, only_if_awaited: bool) -> None:
        with self._lock:
            promise = self._awaited.pop(key, None)
            if promise is None:
                if not only_if_awaited and key not in self._given_up:
                    self._early.setdefault(key, content)
                return
            if only_if_awaited:
                self._given_up.append(key)
        promise.resolve(content)

    def clear(self) -> None:
        with self._lock:
            self._early.clear()
            self._awaited.clear()
