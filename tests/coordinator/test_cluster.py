import contextlib
from unittest import mock

import pytest

from opmesh_coordinator.cluster import Cluster
from opmesh_coordinator.membership import RegisteringWorker
from opmesh_coordinator.outages import Timing
from opmesh_coordinator.state_file import StateFile
from opmesh_protos.v1.common_pb2 import Context
from opmesh_protos.v1.coordinator_pb2 import WatchRequest, WatchResponse
from opmesh_runtime.base.errors import FailedPreconditionError, UnavailableError
from opmesh_runtime.membership.view import ClusterView, TaskInfo
from tests.coordinator.harness import task


@pytest.fixture
def state():
    with contextlib.closing(StateFile(None)) as state:
        yield state


@pytest.fixture
def groups():
    return mock.Mock()


@pytest.fixture
def cluster(state, groups):
    timing = Timing(recovery=3600, stall=3600)
    with contextlib.closing(Cluster(state, groups, mock.Mock(), mock.Mock(), timing)) as cluster:
        yield cluster


def watch(cluster):
    watcher = cluster.watch(WatchRequest())
    return (
        WatchResponse.FromString(cluster.watch_response(watcher, batch))
        for batch in watcher.queue.batches()
    )


def test_groups_hear_of_lost_tasks_and_ended_namespaces(cluster, groups):
    cluster.stream_ended(cluster.register(RegisteringWorker("worker", 7, 7, "w:1")))
    cluster.attach(Context(id=0xAB), 60, "")
    cluster.detach(0xAB)
    assert groups.mock_calls == [mock.call.task_lost(task(0), 7), mock.call.namespace_ended("ab")]


def test_a_watcher_that_falls_behind_catches_up_in_one_message(cluster):
    cluster.register(RegisteringWorker("ps", 5000, 5000, "ps:1"))
    batches = watch(cluster)
    view, _ = ClusterView().apply(next(batches))
    streams = [
        cluster.register(RegisteringWorker("worker", i + 1, i + 1, f"w:{i}", index=i))
        for i in range(1000)
    ]
    cluster.stream_ended(streams[0])
    cluster.stream_ended(streams[1])
    cluster.register(RegisteringWorker("worker", 2000, 2000, "w:1", index=1000))

    update = next(batches)
    assert (len(update.tasks), update.removed) == (1000, [task(1)])
    assert update.revision == cluster.revision()
    caught_up, _ = view.apply(update)
    assert [info.to_proto() for info in caught_up.tasks.values()] == list(cluster.status().tasks)


def test_a_join_is_serialized_once_however_many_watch_every_task(cluster):
    def serializations(index, count):
        watchers = [watch(cluster) for _ in range(count)]
        for each in watchers:
            next(each)
        with mock.patch.object(TaskInfo, "to_proto", autospec=True, side_effect=real) as spy:
            cluster.register(RegisteringWorker("worker", index, index, f"w:{index}"))
            assert {len(next(each).tasks) for each in watchers} == {1}
        return spy.call_count

    real = TaskInfo.to_proto
    assert serializations(1, 1) == serializations(2, 20)


def test_a_slow_watcher_hears_of_a_removal_that_the_others_heard_of_long_ago(cluster):
    stream = cluster.register(RegisteringWorker("worker", 1, 1, "w:1", index=1))
    slow, quick = watch(cluster), watch(cluster)
    view, _ = ClusterView().apply(next(slow))
    for index in range(2, 6):  # Each takes the address of the last, which removes that one.
        next(quick)
        cluster.stream_ended(stream)
        stream = cluster.register(RegisteringWorker("worker", index, index, "w:1", index=index))
    assert list(view.apply(next(slow))[0].tasks) == [task(5)]
    assert [(len(news.tasks), news.removed) for news in [next(watch(cluster))]] == [(1, [])]


def test_a_change_that_cannot_be_stored_is_never_shown(cluster, state):
    batches = watch(cluster)
    next(batches)
    state.close()
    with pytest.raises(UnavailableError):
        cluster.register(RegisteringWorker("worker", 7, 7, "w:1"))
    with pytest.raises(UnavailableError):
        next(batches)
    with pytest.raises(UnavailableError):
        cluster.server_def()
    with pytest.raises(FailedPreconditionError, match="Cannot write"):
        cluster.failed.result()
