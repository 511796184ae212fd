"""The private parts of a `DataLoader` and of its iterator."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

#: The base of what `iter(loader)` returns.
DataLoaderIterator = _BaseDataLoaderIter


def batching_of(loader: DataLoader[Any] | DataLoaderIterator) -> tuple[Any, Any]:
    """The `collate_fn`, and the sampler of batches. An unbatched iterator gives that of rows."""
    if isinstance(loader, DataLoader):
        return loader.collate_fn, loader.batch_sampler
    return loader._collate_fn, loader._index_sampler


def has_iterator(loader: DataLoader[Any]) -> bool:
    """Whether the loader keeps an iterator, as one with persistent workers does once it has run."""
    return loader._iterator is not None


def drop_iterator(loader: DataLoader[Any]) -> None:
    """Has the next epoch start new workers."""
    loader._iterator = None
