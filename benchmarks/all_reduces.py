"""The all-reduces between two workers, which are the same for every contestant."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.measuring import check, publish, sample, sized, wanted

SIZES = {"all-reduce 4 B": 4, "all-reduce 1 MiB": 1 << 20, "all-reduce 64 MiB": 64 << 20}
# Each sum doubles the values, and float32 has room for this many doublings.
_DOUBLINGS = 100


def time_all_reduces(
    reduce: Callable[[Tensor], Tensor], device: torch.device, rank: int, size: int, count: int
) -> float:
    """Runs in each of two workers. `reduce` may work in place."""
    seconds = 0.0
    for done in range(0, count, _DOUBLINGS):
        rounds = min(_DOUBLINGS, count - done)
        tensor = torch.full((size // 4,), rank + 1.0, device=device)
        reduce(torch.zeros(1, device=device)).item()  # So that both start together.
        start = time.perf_counter()
        for _ in range(rounds):
            tensor = reduce(tensor)
        if tensor.is_cuda:
            torch.cuda.synchronize(device)
        seconds += time.perf_counter() - start
        check([bound.item() for bound in tensor.aminmax()], [1.5 * 2**rounds] * 2)
    return seconds


def measure_all_reduces(seconds_for: Callable[[int, int], float]) -> None:
    """`seconds_for(size, count)` runs `time_all_reduces` in both workers."""
    for work, size in SIZES.items():
        if wanted(work):
            samples = sample(functools.partial(seconds_for, sized(size, min(size, 2 << 20))))
            publish(work, [each * 1e3 for each in samples])
