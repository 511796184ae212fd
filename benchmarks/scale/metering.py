"""Counts the messages, bytes and CPU time of simulated processes, which share one real one."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

PATIENCE = 300.0


@dataclasses.dataclass
class Cost:
    """Messages and bytes are those sent and received."""

    messages: float = 0
    bytes: float = 0
    seconds: float = 0

    def count(self, size: int) -> None:
        self.messages, self.bytes = self.messages + 1, self.bytes + size

    def since(self, earlier: Cost, repeats: int = 1) -> Cost:
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(earlier), strict=True)
        return Cost(*((now - then) / repeats for now, then in pairs))


def cpu_seconds(pid: int) -> float:
    """It reads the clock that `clock_getcpuclockid` would give."""
    return time.clock_gettime(~pid << 3 | 2)


class Loop:
    """Runs all simulated processes on one thread, and charges each for its own time."""

    def __init__(self) -> None:
        self.coordinator, self.current = Cost(), Cost()
        self._events = queue.PriorityQueue[tuple[bool, int, Cost, Callable[[], object]]]()
        self._order = itertools.count()

    def post(self, owner: Cost, event: Callable[[], object], first: bool = False) -> None:
        """From any thread. The coordinator's news comes `first`, since it has a real clock."""
        self._events.put((not first, next(self._order), owner, event))

    def run(self, owner: Cost, event: Callable[[], object]) -> None:
        self.current, start = owner, time.thread_time()
        event()
        owner.seconds += time.thread_time() - start

    def spawn(self, owner: Cost, work: Callable[[], T]) -> Future[T]:
        """For work that blocks, which only the client has."""
        done = Future[T]()

        def end(value: T, seconds: float) -> None:
            owner.seconds += seconds
            done.set_result(value)

        def run() -> None:
            try:
                self.post(Cost(), functools.partial(end, work(), time.thread_time()))
            except BaseException as error:
                done.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return done

    def await_thread(self, owner: Cost, work: Callable[[], T]) -> T:
        done = self.spawn(owner, work)
        self.run_until(done.done)
        return done.result()

    def run_until(self, condition: Callable[[], object]) -> None:
        """It looks only when nothing is left to do."""
        deadline = time.monotonic() + PATIENCE
        while not (self._events.empty() and condition()):
            if time.monotonic() > deadline:
                raise TimeoutError("The simulation is stuck.")
            try:
                self.run(*self._events.get(timeout=0.05)[2:])
            except queue.Empty:
                continue
