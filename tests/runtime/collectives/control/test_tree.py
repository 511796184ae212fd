"""Groups that agree through a tree: here eight processes, with two children each at most."""

import types

import pytest
import torch

from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_protos.v1.coordinator_pb2 import GetStatusResponse
from opmesh_runtime.base import errors
from opmesh_runtime.base.promise import CancelToken, Promise
from opmesh_runtime.collectives.control import joining, member_call
from opmesh_runtime.collectives.protocol import topology
from opmesh_runtime.status.summary import merge_groups, merge_waits
from tests.runtime.collectives.rig import reduce, start_all, until

pytestmark = pytest.mark.parametrize("rig", ["sockets"], indirect=True)

# 0 leads 1 and 4. 1 has 2 and 3. 4 has 5 and 6, and 6 has 7.
SIZE, RELAY, LEAF = 8, 4, 7
ONES = [torch.ones(1)] * SIZE


@pytest.fixture
def devices(rig, monkeypatch):
    monkeypatch.setattr(topology, "FAN_OUT", 2)
    monkeypatch.setattr(topology, "FEW", 2)
    yield [rig.worker(index).device() for index in range(SIZE)]
    for engine in rig.engines.values():
        until(lambda relay=engine.state.relay: not (len(relay._aggregation) or relay._responses))


def formed(devices):
    assert reduce(devices, ONES, private_keys=True) == [SIZE] * SIZE


either_keys = pytest.mark.parametrize("private_keys", [True, False])


def start_without(devices, absent, **fields):
    others = (device for device in devices if device is not devices[absent])
    return [d.start(ONES[0], SIZE, instance=2, private_keys=True, **fields) for d in others]


def await_at_the_leader(devices, count):
    waiting = devices[0].engine.state.leader._agreement._waiting
    until(lambda: any(len(each.announced) == count for each in list(waiting.values())))


def test_the_kinds_give_their_values_with_several_members_in_a_process(rig, devices):
    devices.insert(LEAF, devices[LEAF - 1].engine.device(1))
    values = [torch.tensor([float(rank)]) for rank in range(len(devices))]
    assert reduce(devices, values, private_keys=True) == [36] * 9
    gather = {"kind": CollectiveSpec.KIND_ALL_GATHER, "private_keys": True}
    assert {tuple(r.tolist()) for r in reduce(devices, values, instance=2, **gather)} == {
        (*range(9),)
    }
    shift = {"kind": CollectiveSpec.KIND_SHIFT, "shift": 3, "private_keys": True}
    assert reduce(devices, values, instance=3, **shift) == values[-3:] + values[:-3]
    broadcast = {"kind": CollectiveSpec.KIND_BROADCAST, "private_keys": True, "instance": 4}
    futures = [
        device.start(value, 9, is_source=rank == LEAF, **broadcast)
        for rank, (device, value) in enumerate(zip(devices, values, strict=True))
    ]
    assert [future.result() for future in futures] == [LEAF] * 9


def test_no_process_sends_anything_but_to_its_parent(rig, devices, monkeypatch):
    used = set()
    for rank, device in enumerate(devices):

        def link_to(endpoint, rank=rank, real=device.engine.link_to):
            used.add((rank, int(endpoint.task[-1])))
            return real(endpoint)

        monkeypatch.setattr(device.engine, "link_to", link_to)
    monkeypatch.setattr(member_call, "LINK_CHECK_DELAY", 1e9)
    formed(devices)
    assert used == {(1, 0), (2, 1), (3, 1), (4, 0), (5, 4), (6, 4), (7, 6)}


def test_a_users_keys_can_be_used_again_and_a_timeout_breaks_their_group(devices):
    for value in (1, 2):
        assert reduce(devices, [ONES[0] * value] * SIZE) == [SIZE * value] * SIZE
    futures = [device.start(ONES[0], SIZE) for device in devices[2:]]
    await_at_the_leader(devices, SIZE - 2)
    futures.append(devices[1].start(ONES[0], SIZE, timeout=0.01))
    for future in futures:
        with pytest.raises(errors.DeadlineExceededError, match=r"for \S*task:0\S*, which is alive"):
            future.result()
    assert reduce(devices, ONES, era=1) == [SIZE] * SIZE


def test_a_timeout_at_a_leaf_breaks_a_users_group_whose_keys_are_used_once(devices):
    assert reduce(devices, ONES, keys_used_once=True) == [SIZE] * SIZE
    assert devices[LEAF].engine.state.find_group(CollectiveSpec(group_key=1)).place
    futures = [device.start(ONES[0], SIZE, instance=2) for device in devices[1:LEAF]]
    await_at_the_leader(devices, SIZE - 2)
    futures.append(devices[LEAF].start(ONES[0], SIZE, instance=2, timeout=0.01))
    futures[-1].exception()
    for future in futures + start_all(devices, ONES, instance=3):
        with pytest.raises(errors.DeadlineExceededError, match=r"for \S*task:0\S*, which is alive"):
            future.result()


def test_many_groups_can_await_their_members_at_once(devices, monkeypatch):
    monkeypatch.setattr(joining, "_LISTS_KEPT", 1)
    leader = devices[0].engine
    leader.awake.clear()
    futures = [future for key in range(3) for future in start_all(devices, ONES, group=key)]
    until(lambda: len(devices[RELAY].engine.state.member_lists._groups) == 3)
    leader.awake.set()
    assert [future.result() for future in futures] == [SIZE] * 3 * SIZE


def test_a_parent_that_gives_up_still_passes_the_members_on(devices, monkeypatch):
    monkeypatch.setattr(member_call, "WITHDRAWAL_GRACE", 0)
    leader, relay, token = devices[0].engine, devices[RELAY], CancelToken()
    leader.awake.clear()
    futures = [d.start(ONES[0], SIZE, token=token if d is relay else None) for d in devices]
    until(lambda: leader.inbox.qsize())  # With the one in hand, both its children have asked.
    token.cancel(errors.CancelledError("Enough."))
    assert isinstance(futures[RELAY].exception(), errors.CancelledError)
    leader.awake.set()
    await_at_the_leader(devices, SIZE - 1)
    futures[RELAY] = relay.start(ONES[0], SIZE)
    assert [future.result() for future in futures] == [SIZE] * SIZE


@either_keys
def test_a_mismatch_at_a_leaf_is_named_to_all(devices, private_keys):
    for future in start_all(devices, [*ONES[:LEAF], torch.ones(2)], private_keys=private_keys):
        with pytest.raises(errors.InvalidArgumentError, match=r"task:7.*shape=\[2\]"):
            future.result()


@pytest.mark.parametrize("absent", [0, RELAY, LEAF])
def test_a_timeout_names_the_absent_member_alone(devices, absent):
    formed(devices)
    rest = [rank for rank in range(SIZE) if rank != absent]
    futures = [devices[r].start(ONES[0], SIZE, instance=2, private_keys=True) for r in rest[:-1]]
    await_at_the_leader(devices, SIZE - 2)
    futures.append(
        devices[rest[-1]].start(ONES[0], SIZE, instance=2, private_keys=True, timeout=0.01)
    )
    for future in futures:
        with pytest.raises(errors.DeadlineExceededError, match=f"task:{absent}") as raised:
            future.result()
        assert str(raised.value).count("task:") == 1


def test_a_cancellation_at_a_leaf_fails_the_others_and_the_group_goes_on(devices):
    formed(devices)
    token, leaf = CancelToken(), devices[LEAF]
    futures = [leaf.start(ONES[0], SIZE, instance=2, private_keys=True, token=token)]
    until(lambda: leaf.engine.state.relay._responses)
    token.cancel(errors.CancelledError("Enough."))
    futures[0].exception()
    for future in futures + start_without(devices, LEAF):
        with pytest.raises(errors.CancelledError):
            future.result()
    assert reduce(devices, ONES, instance=3, private_keys=True) == [SIZE] * SIZE


@pytest.mark.parametrize("victim", [0, RELAY, LEAF])
def test_a_loss_is_named_to_all(rig, devices, victim):
    formed(devices)
    futures = start_without(devices, victim)
    await_at_the_leader(devices, SIZE - 1)
    rig.declare_lost(devices[victim].engine)
    for future in futures:
        with pytest.raises(errors.UnavailableError, match=f"task:{victim}"):
            future.result()


@pytest.mark.parametrize("has_formed", [False, True])
def test_a_latecomer_that_names_only_the_next_member_hears_of_a_loss(
    rig, devices, monkeypatch, has_formed
):
    monkeypatch.setattr(topology, "_LISTERS", 1)
    monkeypatch.setattr(member_call, "DIRECTORY_LAG", 0)

    def start(rank, instance):
        named = [devices[each] for each in topology.named_by(rank, SIZE)]
        names = {
            "devices": [each.name for each in named],
            "incarnations": [each.engine.endpoint.incarnation for each in named],
        }
        return devices[rank].start(ONES[0], SIZE, instance=instance, private_keys=True, **names)

    if has_formed:
        assert [each.result() for each in [start(n, 1) for n in range(SIZE)]] == [SIZE] * SIZE
    early = start(LEAF - 1, 2)
    if has_formed:
        await_at_the_leader(devices, 1)
    else:
        rig.await_joins(1)
    rig.declare_lost(devices[LEAF].engine)
    assert early.exception().task == f"/job:worker/task:{LEAF}"
    assert start(2, 2).exception().task == f"/job:worker/task:{LEAF}"


@either_keys
def test_a_group_forms_although_the_coordinator_died_before_it_answered_the_leader(
    rig, devices, monkeypatch, private_keys
):
    monkeypatch.setattr(joining, "REJOIN_SECONDS", 0.05)
    lists, restarted = devices[0].engine.state.member_lists, []
    real = lists._rendezvous._call

    def deaf_at_first(method, request, timeout, read, *rest):
        if restarted:
            return real(method, request, timeout, read, *rest)
        unheard = real(method, request, timeout, read, *rest)
        restarted.append((unheard, retried := type(unheard)(), request))
        return retried

    monkeypatch.setattr(lists._rendezvous, "_call", deaf_at_first)
    futures = start_all(devices, ONES, private_keys=private_keys)
    until(lambda: restarted and restarted[0][0].done)
    rig.stop_coordinator()
    rig.start_coordinator()
    _, retried, request = restarted[0]
    retried.resolve(lists._rendezvous.join(request).result())
    assert [future.result() for future in futures] == [SIZE] * SIZE


@either_keys
def test_a_cut_above_a_parent_fails_the_joins_of_its_whole_branch(
    devices, monkeypatch, private_keys
):
    monkeypatch.setattr(joining, "REJOIN_SECONDS", 0.05)
    silent = types.SimpleNamespace(error=None, down_since=1e-9, request=lambda item: Promise())
    monkeypatch.setattr(devices[RELAY].engine, "link_to", lambda endpoint: silent)
    token = CancelToken()
    futures = start_all(devices, ONES, private_keys=private_keys, token=token)
    for future in futures[RELAY:]:
        with pytest.raises(
            errors.UnavailableError, match=r"task:4 cannot reach its member .*task:0"
        ):
            future.result()
    token.cancel(errors.CancelledError("Enough."))
    assert all(future.exception() for future in futures)


def test_status_names_the_absent_member_though_few_list_the_members(devices, monkeypatch):
    monkeypatch.setattr(topology, "_LISTERS", 2)
    formed(devices)
    futures = start_without(devices, 0)

    def status():
        response = GetStatusResponse()
        for device in devices:
            device.engine.collectives.report(response.reports.add(endpoint=device.engine.endpoint))
        return response

    until(lambda: [len(wait.waiting) for wait in merge_waits(status())] == [SIZE - 1])
    now = status()
    assert sum(bool(report.groups[0].group.members) for report in now.reports) == 2
    assert [each.device for each in merge_waits(now)[0].absent] == [devices[0].name]
    assert [group.members for group in merge_groups(now)] == [[each.name for each in devices]]
    futures.append(devices[0].start(ONES[0], SIZE, instance=2, private_keys=True))
    assert [future.result() for future in futures] == [SIZE] * SIZE
