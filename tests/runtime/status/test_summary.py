"""What `opmesh status` makes of the processes' reports."""

import datetime

import pytest

from opmesh._cli import evict
from opmesh._cli.status import render
from opmesh_protos.v1.coordinator_pb2 import GetStatusResponse
from opmesh_protos.v1.report_pb2 import WaitReport
from opmesh_runtime.base.errors import InvalidArgumentError, NotFoundError
from opmesh_runtime.status.summary import AbsentMember, merge_groups, merge_waits, summarise

FORMING, AGREEING = WaitReport.STAGE_FORMING, WaitReport.STAGE_AGREEING


def endpoint(index):
    task = f"/job:worker/replica:0/task:{index}"
    return {"task": task, "address": f"host:{index + 1}", "incarnation": 100 + index}


def device(index):
    return f"{endpoint(index)['task']}/device:CPU:0"


def group(*indexes, key=20):
    members = [{"device": device(index), "endpoint": endpoint(index)} for index in indexes]
    return {"id": 1000 + key, "key": key, "members": members}


def cluster(count, silent=(), lost=()):
    """Only the tasks at the end may be silent or lost, so that reports are at their indexes."""
    return GetStatusResponse(
        tasks=[
            {"endpoint": endpoint(index), "devices": [device(index)], "alive": index not in lost}
            for index in range(count)
        ],
        reports=[{"endpoint": endpoint(i)} for i in range(count) if i not in (*silent, *lost)],
    )


def wait(status, index, stage, members=None, seconds=1, namespace="n", context=1, **spec):
    size = len(members["members"]) if members else 3
    status.reports[index].waits.add(
        incarnation=endpoint(index)["incarnation"],
        namespace=namespace,
        context=context,
        device=device(index),
        spec={"group_size": size, "group_key": 20, "instance_key": 30, **spec},
        stage=stage,
        group=members,
        waited=datetime.timedelta(seconds=seconds),
    )


def test_each_absent_member_is_named_with_what_it_is_doing():
    status = cluster(6, silent=[4], lost=[5])
    wait(status, 1, AGREEING, group(*range(6)), seconds=2)
    wait(status, 0, AGREEING, group(*range(6)), seconds=7.5)
    wait(status, 3, AGREEING, group(0, 3, key=21), group_key=21)
    first, second = merge_waits(status)
    assert (first.waiting, first.waited) == ([device(0), device(1)], 7.5)
    assert first.absent == [
        AbsentMember(device(2), "has not issued it"),
        AbsentMember(device(3), "is waiting in all_reduce (group 21, instance 30)"),
        AbsentMember(device(4), "did not answer"),
        AbsentMember(device(5), "is lost"),
    ]
    assert second.absent == [
        AbsentMember(device(0), "is waiting in all_reduce (group 20, instance 30)")
    ]
    summary = summarise("head:1", status)
    assert [task.state for task in summary.tasks[3:]] == ["alive", "no answer", "lost"]
    assert f"absent:  {device(2)}, which has not issued it" in render(summary)


def test_a_member_that_has_finished_is_not_absent():
    status = cluster(3, silent=[2])
    wait(status, 0, WaitReport.STAGE_MOVING, group(0, 1, 2))
    [merged] = merge_waits(status)
    assert (merged.stage, merged.absent) == ("moving", [AbsentMember(device(2), "did not answer")])


def test_a_forming_group_counts_devices_under_any_instance_key_but_in_one_namespace():
    status = cluster(3)
    wait(status, 0, FORMING, seconds=3, devices=map(device, range(3)))
    wait(status, 1, FORMING, seconds=2, instance_key=31)
    wait(status, 2, FORMING, namespace="other")
    assert [(w.joined, w.waiting, [a.device for a in w.absent]) for w in merge_waits(status)] == [
        (2, [device(0)], [device(2)]),
        (2, [device(1)], []),
        (1, [device(2)], []),
    ]
    assert [(g.state, len(g.members)) for g in merge_groups(status)] == [
        ("forming", 2),
        ("forming", 1),
    ]
    assert "2 of 3 devices have come" in render(summarise("head:1", status))


def test_keys_that_opmesh_picked_are_hidden_and_belong_to_their_context():
    status = cluster(2)
    for index in range(2):
        wait(status, index, FORMING, context=index + 1, private_keys=True)
    assert [(w.name, w.group_key, w.instance_key, w.joined) for w in merge_waits(status)] == [
        ("all_reduce", None, None, 1)
    ] * 2
    assert "20" not in render(summarise("head:1", status))


@pytest.mark.parametrize("witness", [0, 1])
def test_a_group_is_listed_once_and_is_broken_if_any_member_says_so(witness):
    status = cluster(2)
    for index, report in enumerate(status.reports):
        report.groups.add(namespace="n", group=group(0, 1, key=1))
        error = {"code": 4, "message": "It timed out."} if index == witness else None
        report.groups.add(namespace="n", group=group(0, 1, key=2), error=error)
    assert [(g.key, g.state, g.reason) for g in merge_groups(status)] == [
        (2, "broken", "It timed out."),
        (1, "formed", None),
    ]
    assert "is broken: It timed out." in render(summarise("head:1", status))


@pytest.fixture
def summary():
    status = cluster(2)
    status.spares.append("spare:9")
    status.contexts.add(context={"id": 0xAB}, client="train.py\x1b[2J")
    status.contexts.add(context={"id": 0xABC, "namespace": "n"}, expires_in={"seconds": 5})
    for report in status.reports:
        for id in (0xAB, 0xD):
            report.contexts.add(context={"id": id}, handles=2, bytes=2**20)
    status.reports.add(
        endpoint={"incarnation": 0xAB}, contexts=[{"context": {"id": 0xAB}, "handles": 50}]
    )
    return summarise("head:1", status)


def test_contexts_add_up_what_the_workers_hold(summary):
    assert [(c.id, c.state, c.handles, c.bytes, c.expires_in) for c in summary.contexts] == [
        ("ab", "connected", 4, 2**21, None),
        ("abc", "away", 0, 0, 5),
        ("d", "unlisted", 4, 2**21, None),
    ]
    page = render(summary)
    assert all(text in page for text in ("spare:9", "2.0 MiB", "away: ends in 5 s", "train.py"))
    assert "\x1b" not in page


def test_only_a_whole_id_or_a_unique_prefix_chooses_a_context(summary):
    assert evict.choose(" 0xAB", summary.contexts).id == "ab"
    assert evict.choose("a", summary.contexts[1:]).id == "abc"
    with pytest.raises(InvalidArgumentError, match=r"several contexts: ab .*, abc"):
        evict.choose("a", summary.contexts)
    for text in ("", "0x", "e"):
        with pytest.raises(NotFoundError, match="The cluster has d"):
            evict.choose(text, summary.contexts[2:])
