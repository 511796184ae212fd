"""A worker's metrics, which are the sums of those of its contexts' processes."""

from __future__ import annotations

import collections
import functools
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, ProcessCollector
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from opmesh_worker.ipc import messages
from opmesh_worker.supervisor.child import Child

# After this many seconds, a scrape takes a process's last answer.
_ANSWER_SECONDS = 1.0
# Of the usual `process_*`, these count the children too. The rest are the supervisor's alone.
_SUMMED = ("process_cpu_seconds", "process_resident_memory_bytes")

_Key = tuple[str, frozenset[tuple[str, str]]]


class WorkerMetrics(Collector):
    """Counters keep what ended processes have counted. One that crashes loses what is unscraped."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.task = Gauge(
            "opmesh_task_info", "The task that this worker holds.", ["task"], registry=registry
        )
        self.contexts = Gauge("opmesh_contexts", "Open contexts.", registry=registry)
        self._crashes = Counter(
            "opmesh_context_crashes", "Contexts' processes that have died.", registry=registry
        )
        #: An engine's before it has counted anything. Set once, before any child is added.
        self.blank: Sequence[Metric] = ()
        self._own = ProcessCollector(registry=None)
        self._lock = threading.Lock()  # Guards the fields below.
        self._retired: collections.Counter[_Key] = collections.Counter()
        self._engines: dict[Child, Sequence[Metric]] = {}
        self._usage: dict[Child, Sequence[Metric]] = {}
        registry.register(self)

    def add(self, child: Child) -> None:
        with self._lock:
            self._engines[child] = self._usage[child] = ()

    def retire(self, child: Child, last: Sequence[Metric] | None, crashed: bool) -> None:
        self._crashes.inc(crashed)
        with self._lock:
            scraped, usage = self._engines.pop(child, ()), self._usage.pop(child, ())
            counted = [family for family in (*(last or scraped), *usage) if family.type != "gauge"]
            _add(self._retired, counted)

    def collect(self) -> Iterator[Metric]:
        answers = {child: child.question(messages.GetMetrics()) for child in list(self._engines)}
        deadline = time.monotonic() + _ANSWER_SECONDS
        for answer in answers.values():
            answer.wait(deadline - time.monotonic())
        with self._lock:
            for child in answers.keys() & self._engines.keys():
                self._engines[child] = answers[child].value or self._engines[child]
                self._usage[child] = _usage_of(child.pid) or self._usage[child]
            sums = self._retired.copy()
            for families in (*self._engines.values(), *self._usage.values()):
                _add(sums, families)
        for family in (*self._own.collect(), *self.blank):
            total = Metric(family.name, family.documentation, family.type)
            total.samples = [s._replace(value=s.value + sums[_key(s)]) for s in family.samples]
            yield total


def _usage_of(pid: int) -> list[Metric]:
    collector = ProcessCollector(pid=functools.partial(int, pid), registry=None)
    return [family for family in collector.collect() if family.name in _SUMMED]


def _add(sums: collections.Counter[_Key], families: Iterable[Metric]) -> None:
    for family in families:
        sums.update({_key(sample): sample.value for sample in family.samples})


def _key(sample: Sample) -> _Key:
    return sample.name, frozenset(sample.labels.items())
