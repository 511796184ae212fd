"""The work between a client and one worker, which is the same for every contestant."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from benchmarks.measuring import check, publish, repeated, sample, sized, wanted

CHAIN, IN_FLIGHT, BULK_BYTES = 2000, 1000, 64 << 20


class Adder(Protocol):
    """Holds 4 floats on a worker, which start at zero."""

    def add_and_fetch(self, count: int) -> list[float]:
        """Adds one to them `count` times, each addition after the last, and fetches them."""


class Store(Protocol):
    """Holds one large array on a worker."""

    def native(self, array: np.ndarray) -> Any:
        """The array as the system's local tensor. This is not timed."""

    def put(self, tensor: Any) -> float:
        """Sends it, and returns its last element as the worker reads it."""

    def get(self) -> Any:
        """Fetches it."""


def measure_adding(adder: Adder) -> None:
    total = 0

    def add(count: int) -> None:
        nonlocal total
        total += count
        check(adder.add_and_fetch(count), [total] * 4)

    if wanted("ops"):
        chain = sized(CHAIN, 20)
        publish("ops", [chain / each for each in sample(repeated(lambda: add(chain)))])
    if wanted("round trip"):
        publish("round trip", [each * 1e6 for each in sample(repeated(lambda: add(1)))])


def measure_call(call: Callable[[int], int], system: str | None = None) -> None:
    """`call` adds one to a number on a worker."""
    numbers = itertools.count()

    def work() -> None:
        number = next(numbers)
        check(call(number), number + 1)

    if wanted("call"):
        publish("call", [each * 1e6 for each in sample(repeated(work))], system)


def measure_calls(call_all: Callable[[range], list[int]]) -> None:
    """`call_all` starts a call for each number before it waits for any."""
    count = sized(IN_FLIGHT, 10)
    if wanted("calls"):
        work = repeated(lambda: check(call_all(range(count)), list(range(1, count + 1))))
        publish("calls", [count / each for each in sample(work)])


def bulk_array() -> np.ndarray:
    return np.arange(sized(BULK_BYTES, 1 << 20) // 4, dtype=np.float32)


def measure_copy(source: np.ndarray, copy_to: Callable[[np.ndarray], None]) -> None:
    """A floor for put and for get: `copy_to` fills an array that exists already."""
    target = np.zeros_like(source)
    rates = [source.nbytes / each / 1e9 for each in sample(repeated(lambda: copy_to(target)))]
    np.testing.assert_array_equal(target, source)
    for work in ("put", "get"):
        publish(work, rates)


def measure_bulk(store: Store, system: str | None = None) -> None:
    """Every get follows a put of new values, so that no system can answer from a cache."""
    if not wanted("put", "get"):
        return
    array = bulk_array()
    puts, gets = [], []

    def there_and_back(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            array[0] = array[-1] = array[0] + 1
            tensor = store.native(array)
            start = time.perf_counter()
            last = store.put(tensor)
            middle = time.perf_counter()
            back = store.get()
            gets.append(time.perf_counter() - middle)
            puts.append(middle - start)
            check(last, float(array[-1]))
            check(np.array_equal(np.asarray(back), array), True)
            del back
        return time.perf_counter() - began

    sample(there_and_back)
    for work, times in (("put", puts), ("get", gets)):
        publish(work, [array.nbytes / each / 1e9 for each in times[2:]], system)
