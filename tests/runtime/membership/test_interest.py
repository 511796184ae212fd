"""A worker's processes hear only of the tasks that they use, and of losses."""

import grpc
import pytest

from opmesh_protos.v1 import common_pb2, coordinator_pb2
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.membership.view import MOST_FOLLOWED, Exits, Interest, process_endpoint
from tests.coordinator.harness import CREDENTIALS, PATIENCE, task, until

CONTEXT = common_pb2.Context(id=7)


def losses_of(directory):
    losses = []
    directory.subscribe(lambda info, reason: losses.append((info.name, info.incarnation)))
    return losses


def test_a_join_is_sent_to_no_worker_but_a_loss_is_sent_to_all(stage):
    coordinator = stage.coordinator()
    directory = stage.directory(coordinator, Interest())
    call = directory.stub.Watch(
        coordinator_pb2.WatchRequest(narrow={"tasks": [task(2)]}), metadata=CREDENTIALS.metadata
    )
    assert next(call).snapshot
    losses = losses_of(directory)
    workers = [stage.worker(coordinator) for _ in range(3)]
    assert [each.endpoint.task for each in next(call).tasks] == [task(2)]

    workers[0].registration.close()
    news = next(call)
    assert (news.tasks, [each.endpoint for each in news.losses]) == ([], workers[0].endpoints)
    assert until(lambda: losses) == [(task(0), workers[0].endpoints[0].incarnation)]
    assert directory.has_lost(workers[0].endpoints[0])
    assert not directory.tasks


def test_a_task_that_is_looked_up_is_followed_and_its_loss_is_told_once(stage):
    coordinator = stage.coordinator()
    workers = [stage.worker(coordinator) for _ in range(2)]
    directory = stage.directory(coordinator, Interest())
    losses = losses_of(directory)
    directory.look_up([task(1), task(5)])
    assert list(directory.tasks) == [task(1)]
    assert directory.knows(task(5))
    assert not directory.knows(task(0))

    workers[1].registration.close()
    until(lambda: losses)
    successor = stage.worker(coordinator)
    assert directory.wait_for(lambda now: now[task(1)].endpoint == successor.endpoints[0], PATIENCE)
    directory.look_up(None)
    assert list(directory.tasks) == [task(0), task(1)]
    assert losses == [(task(1), workers[1].endpoints[0].incarnation)]


def test_a_refresh_does_not_wait_for_news_that_a_narrow_watch_would_not_get(stage):
    coordinator = stage.coordinator()
    directory = stage.directory(coordinator, Interest())
    stage.worker(coordinator)
    assert directory.refresh(PATIENCE)
    assert directory.version == 1


def test_a_supervisor_follows_the_task_that_its_process_holds(stage):
    coordinator = stage.coordinator()
    workers = [stage.worker(coordinator) for _ in range(2)]
    process = stage.directory(coordinator).tasks[task(1)].process
    directory = stage.directory(coordinator, Interest(process=process))
    assert [info.endpoint for info in directory.tasks.values()] == workers[1].endpoints


@pytest.mark.parametrize("when", ["before the watch", "while the coordinator is away"])
def test_a_loss_that_came_with_no_stream_open_is_told(stage, when):
    coordinator = stage.coordinator()
    worker = stage.worker(coordinator)
    directory = stage.own(Directory(coordinator.address, CREDENTIALS, Interest()))
    losses = losses_of(directory)
    if when == "before the watch":
        worker.registration.close()
        until(lambda: coordinator.cluster.counts()["lost"])
        stage.worker(coordinator)
        directory.start()
    else:
        directory.wait_ready(PATIENCE)
        coordinator.close()
        worker.registration.close()
        coordinator.start(recovery=0.1)
    assert until(lambda: losses) == [(task(0), worker.endpoints[0].incarnation)]


def test_the_crash_of_a_process_on_a_task_that_is_not_followed_is_a_loss(stage):
    coordinator = stage.coordinator()
    endpoint = stage.worker(coordinator).endpoints[0]
    directory = stage.directory(coordinator, Interest())
    directory.focus(CONTEXT)
    losses = losses_of(directory)
    coordinator.cluster.report_exits(endpoint, (Exits(CONTEXT.id, 1, "it crashed"),))
    crashed, successor = (process_endpoint(endpoint, CONTEXT.id, n).incarnation for n in (0, 1))
    assert until(lambda: losses) == [(task(0), crashed)]
    directory.look_up([task(0)])
    assert directory.tasks[task(0)].incarnation == successor


def test_an_exit_is_told_only_to_its_namespace_and_to_those_that_have_met_the_process(stage):
    coordinator = stage.coordinator()
    endpoint = stage.worker(coordinator).endpoints[0]
    process = process_endpoint(endpoint, 7, 0)
    supervisor, sharer, stranger, caller = (
        stage.directory(coordinator, Interest()) for _ in "abcd"
    )
    sharer.focus(common_pb2.Context(id=8, namespace="shared"))
    stranger.focus(common_pb2.Context(id=9))
    caller.focus(common_pb2.Context(id=10))
    coordinator.cluster.report_exits(endpoint, (Exits(7, 1, "it crashed", "shared"),))
    caller.meet(process)
    everyone = supervisor, sharer, stranger, caller
    assert all(each.refresh_with_retry(PATIENCE) for each in everyone)
    until(lambda: sharer.has_lost(process))
    assert [each.has_lost(process) for each in everyone] == [False, True, False, True]


def test_with_the_coordinator_away_it_borrows_a_view_or_says_that_nobody_can_tell(stage):
    coordinator = stage.coordinator()
    endpoints = [stage.worker(coordinator).endpoints[0] for _ in range(3)]
    client, directory = stage.directory(coordinator), stage.directory(coordinator, Interest())
    for each in (client, directory):
        each.focus(CONTEXT)
    losses = losses_of(directory)
    coordinator.close()
    with pytest.raises(UnavailableError, match=r"neither the coordinator at .* nor the client"):
        directory.look_up([task(1)])

    crashed = client.tasks[task(1)].endpoint
    client.note_crash(crashed, "it crashed")
    directory.borrow = client.snapshot
    directory.look_up([task(1)])
    assert dict(directory.tasks) == {task(1): client.tasks[task(1)]}

    coordinator.start()
    assert directory.refresh_with_retry(PATIENCE)
    assert directory.tasks[task(1)].supervisor == endpoints[1].incarnation
    assert losses == [(task(1), crashed.incarnation)]


def test_a_peer_that_died_while_a_coordinator_without_a_state_file_was_away_is_lost(stage):
    coordinator = stage.coordinator(durable=False)
    workers = [stage.worker(coordinator) for _ in range(2)]
    directory = stage.directory(coordinator, Interest())
    directory.focus(CONTEXT)
    losses = losses_of(directory)
    for worker in workers:
        directory.meet(process_endpoint(worker.endpoints[0], CONTEXT.id, 0))
    coordinator.close()
    workers[0].registration.close()
    coordinator.start()
    until(lambda: coordinator.cluster.counts()["alive"] == 1 and task(1) in directory.tasks)
    assert not losses
    coordinator.cluster._members.deadline = 0  # Its recovery ends at its next tick.
    with coordinator.cluster._lock:
        coordinator.cluster._lock.notify()
    assert until(lambda: losses) == [(task(0), workers[0].endpoints[0].incarnation)]


def test_word_of_a_crash_on_a_task_that_is_not_followed_is_a_loss_at_once(stage):
    coordinator = stage.coordinator()
    worker = stage.worker(coordinator).endpoints[0]
    directory = stage.directory(coordinator, Interest())
    directory.focus(CONTEXT)
    losses = losses_of(directory)
    crashed, successor = (process_endpoint(worker, CONTEXT.id, number) for number in (0, 1))
    directory.note_crash(crashed, "it crashed")
    assert (losses, directory.latest_crash) == (
        [(task(0), crashed.incarnation)],
        crashed.incarnation,
    )
    directory.look_up([task(0)])
    assert directory.tasks[task(0)].endpoint == successor


def test_a_process_that_uses_very_many_tasks_follows_all(stage):
    coordinator = stage.coordinator()
    stage.worker(coordinator, job="ps")
    directory = stage.directory(coordinator, Interest())
    names = list(map(task, range(MOST_FOLLOWED + 1)))
    directory.look_up(names)
    assert list(directory.tasks) == [task(0, "ps")]
    request = coordinator_pb2.WatchRequest(narrow={"tasks": names})
    with pytest.raises(grpc.RpcError, match="256 tasks at most"):
        next(directory.stub.Watch(request, metadata=CREDENTIALS.metadata))
