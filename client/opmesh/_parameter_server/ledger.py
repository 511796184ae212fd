"""Makes a shard's memory count in `opmesh status` and in the metrics, which see only handles."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch

from opmesh._session.ambient import current_client
from opmesh_runtime.engine.handles import HandleTable


class Ledger:
    """Ids in this context's table, which are released with it. Its shard's lock guards it."""

    def __init__(self) -> None:
        client = current_client()
        self._table, self._peer = client.context.table, client.peer(client.engine.endpoint)
        self._ids: list[int] = []
        weakref.finalize(self, _release, self._table, self._ids, 0).atexit = False

    def enter(self, values: Iterable[object]) -> None:
        """The tensors among them replace those that were entered before."""
        layouts = (torch.strided, torch.sparse_coo)
        tensors = [v for v in values if isinstance(v, torch.Tensor) and v.layout in layouts]
        _release(self._table, self._ids, len(tensors))
        self._ids += [self._peer.new_id() for _ in tensors[len(self._ids) :]]
        self._table.tensors.update(zip(self._ids, tensors, strict=True))


def _release(table: HandleTable, ids: list[int], keep: int) -> None:
    while len(ids) > keep:
        table.tensors.pop(ids.pop(), None)
