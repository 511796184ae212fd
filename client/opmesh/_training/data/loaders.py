"""What can be learned of a loader without reading it."""

from __future__ import annotations

import contextlib
import gc
import itertools
import math
from collections.abc import Iterator, Sized
from types import GeneratorType
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
    default_convert,
)

from opmesh._training.data.row_inference import LoaderHints
from opmesh_runtime.compat.dataloader import DataLoaderIterator, batching_of

_PARTS = ("loader", "dataloader", "iterable", "sampler", "batch_sampler", "dataset", "transform")
_DEPTH = 3
_SHUFFLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_ITERTOOLS = (itertools.islice, itertools.cycle, itertools.chain, itertools.takewhile)


def parts(part: Any, name: str = "loader", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The loader, and what it reads from, each with a name."""
    yield name, part
    for attribute in _PARTS if depth < _DEPTH else ():
        if (inner := getattr(part, attribute, None)) is not None:
            yield from parts(inner, f"{name}.{attribute}", depth + 1)


def is_stateful(part: Any) -> bool:
    return all(callable(getattr(part, name, None)) for name in ("state_dict", "load_state_dict"))


def is_torchdata(part: Any) -> bool:
    """Whether it is a `StatefulDataLoader`, whose state is that of its latest iterator."""
    return isinstance(part, DataLoader) and "next_iter_state" in vars(part)


def draws_order_late(loader: Any) -> bool:
    """Whether draws after its first batch may decide which examples come."""
    return type(_sampler_of(loader)) not in (*_SHUFFLERS, SequentialSampler, DistributedSampler)


def hints(loader: Any, roles: dict[str, str | int]) -> LoaderHints:
    """What the loader says of its batches. Behind a wrapper, which may change them, it is less."""
    if (inner := _data_loader_in(loader)) is None:
        return LoaderHints(roles=roles)
    collate, sampler = batching_of(inner)
    sizes: tuple[int, ...] = ()
    if isinstance(size := getattr(sampler, "batch_size", None), int):
        sizes = (size,)
        if isinstance(rows := getattr(sampler, "sampler", None), Sized):
            with contextlib.suppress(TypeError):
                sizes = (size, len(rows) % size)
    collated = inner is loader and collate is default_collate and sampler is not None
    return LoaderHints(sizes, collated, collate in (default_collate, default_convert), roles)


def shuffles_once(loader: Any) -> bool:
    """Whether its sampler makes its draws as the epoch begins, and not now and then."""
    return type(_sampler_of(loader)) in _SHUFFLERS


def safe_to_prefetch(loader: Any) -> float:
    """How many of an epoch's batches can be read early without a trace."""
    sized, found = hasattr(loader, "__len__"), [part for _, part in parts(loader)]
    if getattr(loader, "num_workers", 0) or (sized and isinstance(loader, Iterator)):
        return 0  # The next epoch may reset the very same iterator.
    if any(map(is_stateful, [*found, _data_loader_in(loader)])):
        return 0  # The program may save its state, which must not be ahead of the loop.
    samplers = [part for part in found if isinstance(part, RandomSampler)]
    if not any(sampler.generator is not None for sampler in samplers):
        return math.inf
    # Such a sampler draws again at its end, and with replacement all along.
    return len(loader) - 1 if sized and not any(s.replacement for s in samplers) else 0


def _sampler_of(loader: Any) -> Any:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    if (batches := loader.batch_sampler) is None:
        return loader.sampler
    return batches.sampler if type(batches) is BatchSampler else batches


def _data_loader_in(wrapper: Any, depth: int = 0) -> Any:
    """A `DataLoader` or its iterator, also behind `tqdm`, `itertools` or a generator."""
    if isinstance(wrapper, DataLoader | DataLoaderIterator):
        return wrapper
    if isinstance(wrapper, GeneratorType | map | filter) or type(wrapper) in _ITERTOOLS:
        held = gc.get_referents(wrapper)
    else:
        held = [getattr(wrapper, name, None) for name in _PARTS[:3]]
    found = (_data_loader_in(each, depth + 1) for each in held if each is not None)
    return next((each for each in found if each is not None), None) if depth < _DEPTH else None
