"""What n joins, losses or exits at once cost the coordinator. It counts, and times nothing."""

import contextlib
import threading
import types
from unittest import mock

import pytest

from opmesh_coordinator import cluster as cluster_module
from opmesh_coordinator.cluster import Cluster
from opmesh_coordinator.membership import RegisteringWorker
from opmesh_coordinator.outages import Timing
from opmesh_coordinator.state_file import StateFile
from opmesh_protos.v1.common_pb2 import Context
from opmesh_protos.v1.coordinator_pb2 import Claim, WatchRequest, WatchResponse
from opmesh_protos.v1.jobs_pb2 import ClaimReport, ClaimRequest, JobSpec
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.membership.view import CLIENT_CLOSED, Exits
from tests.coordinator.harness import PATIENCE, until
from tests.counting import lines_run


class Deaf:
    """Takes any call, far more quickly than a mock."""

    def __getattr__(self, name):
        return lambda *given: None


class Rig(contextlib.ExitStack):
    """A cluster whose clock stands still until the test moves it."""

    def __init__(self):
        super().__init__()
        self.now, self.watchers, self.stores = 0.0, [], 0
        clock = types.SimpleNamespace(monotonic=lambda: self.now, time=lambda: 1.0)
        self.enter_context(mock.patch.object(cluster_module, "time", clock))
        state = self.enter_context(contextlib.closing(StateFile(None)))
        state.commit_jobs = lambda *change: setattr(self, "stores", self.stores + 1)
        self.cluster = Cluster(state, Deaf(), Deaf(), Deaf(), Timing(3600, 3600))
        self.callback(self.cluster.close)

    def join(self, index, process=None):
        process = process or index + 1
        return self.cluster.register(RegisteringWorker("worker", process, process, f"w:{index}"))

    def watch(self, **narrow):
        self.watchers.append(self.cluster.watch(WatchRequest(narrow=narrow)))

    def send(self):
        """The responses that are due, one for each watcher that has been woken."""
        due = [(each, each.queue._messages) for each in self.watchers if each.queue._messages]
        for watcher, _ in due:
            watcher.queue._messages = []
        return [self.cluster.watch_response(watcher, batch) for watcher, batch in due]

    def submit(self):
        spec = JobSpec(name="a", min_workers=1)
        self.cluster.change_jobs(lambda jobs: jobs.submit("a", spec, 1.0))

    def claims(self):
        return [task.claim for task in self.cluster.status().tasks if task.HasField("claim")]


def losses_in(response):
    return len(WatchResponse.FromString(response).losses)


def test_losing_all_workers_takes_one_message_for_each_and_work_in_proportion():
    def lines(count):
        with Rig() as rig:
            streams, sent = list(map(rig.join, range(count))), []
            for index in range(count):
                rig.watch(process=index + 1)
            rig.send()
            spent = lines_run(lambda: list(map(rig.cluster.stream_ended, streams)))
            spent += lines_run(lambda: sent.extend(rig.send()))
            assert list(map(losses_in, sent)) == [count] * count
        return spent

    assert lines(160) < 5 * lines(40)


def test_restarting_each_worker_in_turn_takes_work_in_proportion():
    def lines(count):
        def restart():
            for index, stream in enumerate(streams):
                rig.cluster.stream_ended(stream)
                rig.join(index, process=1000 + index)

        with Rig() as rig:
            streams = list(map(rig.join, range(count)))
            return lines_run(restart)

    assert lines(160) < 5 * lines(40)


def test_the_end_of_a_context_is_told_only_to_the_others_of_its_namespace():
    with Rig() as rig:
        rig.join(0)
        for narrow in ({"process": 2}, {"context": 6}, {"context": 7, "namespace": "shared"}):
            rig.watch(**narrow)
        rig.cluster.attach(Context(id=7, namespace="shared"), 60, "")
        rig.cluster.detach(7)
        rig.send()
        (worker,) = rig.cluster.status().tasks
        rig.cluster.report_exits(worker.endpoint, (Exits(7, 1, CLIENT_CLOSED, "shared"),))
        assert not rig.send()
        rig.watch(context=8, namespace="shared")
        assert list(map(losses_in, rig.send())) == [1]


def test_a_running_job_is_stored_a_few_times_for_many_joins_and_losses():
    with Rig() as rig:
        rig.submit()
        streams = []
        for index in range(300):
            streams.append(rig.join(index))
            rig.now += 0.001
        rig.now += 1
        until(lambda: len(rig.claims()) == len(streams))
        for stream in streams[:0:-1]:
            rig.cluster.stream_ended(stream)
            rig.now += 0.001
        rig.now += 1
        until(lambda: rig.cluster.read_jobs(lambda jobs: len(jobs.find("a").holdings)) == 1)
        assert rig.stores < 30


@pytest.mark.parametrize("stops", [False, True])
def test_a_report_is_answered_only_after_the_round_that_takes_it(stops):
    def report():
        with pytest.raises(UnavailableError) if stops else contextlib.nullcontext():
            of = ClaimRequest(job="a", claim=claim.id)
            rig.cluster.report_claim(ClaimReport(of=of, ready=True))
        answered.set()

    with Rig() as rig:
        rig.submit()
        rig.join(0)
        (claim,), answered = rig.claims(), threading.Event()
        (thread := threading.Thread(target=report, daemon=True)).start()
        until(lambda: rig.cluster.read_jobs(lambda jobs: jobs.has_news))
        assert not answered.is_set()
        if stops:
            rig.cluster.close()
        rig.now += 1
        thread.join(PATIENCE)
        assert answered.is_set()
        assert stops or [each.script for each in rig.claims()] == [Claim.SCRIPT_RUN]
