from opmesh_protos.v1 import coordinator_pb2
from opmesh_runtime.base.ids import RecentIds
from opmesh_runtime.membership.view import ClusterView, TaskInfo
from tests.coordinator.harness import task


def info(index, incarnation=1, alive=True):
    return TaskInfo(
        task(index), f"w:{index}", incarnation, (), alive, reason="" if alive else "died"
    )


def update(*tasks, **fields):
    return coordinator_pb2.WatchResponse(tasks=[t.to_proto() for t in tasks], **fields)


def view_of(*tasks):
    return ClusterView().apply(update(*tasks, snapshot=True))[0]


def test_tasks_are_in_numerical_order():
    view, _ = view_of(info(10), info(2)).apply(update(info(9)))
    assert list(view.tasks) == [task(2), task(9), task(10)]


def test_the_mapping_is_replaced_only_by_a_change():
    view = view_of(info(0))
    assert view.apply(update(info(0), snapshot=True))[0].tasks is view.tasks
    assert view.apply(update(info(1)))[0].tasks is not view.tasks
    assert list(view.tasks) == [task(0)]


def test_each_way_of_losing_an_incarnation_is_reported_once():
    change = update(info(0, alive=False), info(1, incarnation=2), removed=[task(2)])
    view, losses = view_of(info(0), info(1), info(2)).apply(change)
    assert dict(losses) == {
        info(0): "died",
        info(1): "another process took its place",
        info(2): "it was removed from the cluster",
    }
    assert view.apply(change)[1] == []


def test_tasks_that_a_recovering_coordinator_lacks_are_kept_until_it_has_recovered():
    view, losses = view_of(info(0), info(1)).apply(update(snapshot=True, recovering=True))
    assert (len(view.tasks), losses) == (2, [])
    view, losses = view.apply(update(info(0), recovering=True))
    assert (len(view.tasks), losses) == (2, [])
    view, losses = view.apply(update())
    assert list(view.tasks) == [task(0)]
    assert [old for old, _ in losses] == [info(1)]


def test_only_the_latest_ids_are_remembered():
    recent = RecentIds(capacity=2)
    for id in (1, 2, 3):
        recent.add(id)
    assert [id in recent for id in (1, 2, 3)] == [False, True, True]
