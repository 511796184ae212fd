"""The membership under seeded random events, with workers that may miss what they are told."""

import collections
import copy
import dataclasses
import itertools
import random

import pytest

from opmesh_coordinator.membership import (
    AssignTask,
    Commit,
    Head,
    MarkLost,
    Membership,
    RegisteringWorker,
    ServerDefUpdate,
    Supersede,
)
from opmesh_runtime.base.errors import AbortedError, OpmeshError
from opmesh_runtime.membership.view import job_and_index
from tests.coordinator.harness import task

NAMES = [task(index, job) for job in ("worker", "ps") for index in range(4)]
RECOVERY = 3


class World:
    """A coordinator, its disk and its workers. Each worker is the request that it would send."""

    def __init__(self, seed):
        self.rng, self.ids, self.now = random.Random(seed), itertools.count(1), 0
        self.head, self.disk = Head(), {}
        self.workers = {}  # By process.
        self.lost, self.left_out = set(), set()
        self.seen = collections.Counter()
        self.restart()

    def restart(self):
        self.members = Membership(self.head, self.disk.values(), self.now + RECOVERY)
        self.streams = {}  # Each one's process, and what it has yet to read.

    def start_worker(self):
        address = f"w:{self.rng.randrange(6)}"
        if address not in [worker.address for worker in self.workers.values()]:
            process, index = next(self.ids), self.rng.choice([None, None, 0, 3])
            self.workers[process] = RegisteringWorker("worker", process, 0, address, index=index)

    def kill_worker(self):
        if self.workers:
            del self.workers[self.rng.choice(list(self.workers))]

    def register(self):
        if not self.workers:
            return
        worker, stream = self.rng.choice(list(self.workers.values())), next(self.ids)
        if not worker.resume:
            worker = dataclasses.replace(worker, incarnation=next(self.ids))
        before = self.addresses()
        try:
            actions = self.attempt(self.members.register, stream, worker)
        except AbortedError:
            self.change(worker.process, resume=False, spare=False)
        except OpmeshError:
            pass
        else:
            self.streams[stream] = (worker.process, [])
            version = self.head.version
            self.perform(actions)
            assert self.head.version == version + (before != self.addresses())

    def hear(self):
        for process, unread in self.streams.values():
            if unread and process in self.workers and self.rng.random() < 0.7:
                self.obey(process, unread.pop(0))

    def obey(self, process, info):
        worker = self.workers[process]
        if worker.resume and (info is None or info.incarnation != worker.incarnation):
            self.change(process, retired=worker.retired | {worker.incarnation})
        self.change(process, resume=info is not None, spare=info is None)
        if info is not None:
            assert info.incarnation not in worker.retired
            job, index = job_and_index(info.name)
            self.change(process, incarnation=info.incarnation, job=job, last_index=index)

    def disconnect(self):
        stream = self.rng.choice([0, *self.streams])
        self.streams.pop(stream, None)
        self.perform(self.members.disconnect(stream))

    def tick(self):
        self.perform(self.members.tick(self.now))

    def stall(self):
        self.members.stall(self.now + RECOVERY)

    def update(self):
        rng, before, version = self.rng, dict(self.disk), self.head.version
        found = {
            prefix + worker.address: worker.process
            for worker in self.workers.values()
            for prefix in ("", "alias-")
        }
        addresses = {name: at for name, at in self.addresses().items() if rng.random() < 0.8}
        for address in rng.sample(sorted(found), min(len(found), rng.randrange(3))):
            addresses = {name: at for name, at in addresses.items() if at != address}
            addresses[rng.choice(NAMES)] = address
        filters = rng.choice([{}, {"/job:worker": ("/job:ps",)}])
        update = ServerDefUpdate(addresses, filters, rng.choice([None, None, version, version + 1]))
        try:
            actions = self.attempt(self.members.update, update, found, self.ids.__next__)
        except OpmeshError:
            return
        if rng.random() < 0.1:  # It is killed before the commit.
            return self.restart()
        self.perform(actions)
        assert update.if_version in (None, version)
        assert (self.addresses(), self.head.filters) == (addresses, filters)
        assert self.head.version == version + 1
        for name, info in self.disk.items():
            if name in before and before[name].address == info.address:
                assert info == before[name]
            else:
                assert (info.alive, info.process) == (True, found[info.address])
        holders = {info.process for info in self.disk.values()}
        self.left_out = (self.left_out | {info.process for info in before.values()}) - holders
        self.seen["updates"] += 1

    def attempt(self, event, *arguments):
        before = copy.copy(self.members.tasks), self.members.head
        try:
            return event(*arguments)
        except OpmeshError:
            assert (self.members.tasks, self.members.head) == before
            self.seen["refusals"] += 1
            raise

    def perform(self, actions):
        assert not any(isinstance(action, Commit) for action in actions[1:])
        alive = self.alive()
        for action in actions:
            match action:
                case Commit(head, tasks, removed):
                    self.head = head
                    self.disk = {n: info for n, info in self.disk.items() if n not in removed}
                    self.disk.update((info.name, info) for info in tasks)
                case AssignTask(stream, info):
                    process, unread = self.streams[stream]
                    assert info is None or (self.disk[info.name], info.process) == (info, process)
                    unread.append(info)
                case Supersede(stream):
                    del self.streams[stream]
        lost = [action.task.incarnation for action in actions if isinstance(action, MarkLost)]
        assert sorted(lost) == sorted(alive - self.alive())
        self.lost.update(lost)

    def check(self):
        members, tasks = self.members, self.disk.values()
        assert (members.head, members.tasks) == (self.head, self.disk)
        for field in ("address", "process", "incarnation"):
            assert len({getattr(info, field) for info in tasks}) == len(tasks)
        assert not self.lost & self.alive()
        assert not self.left_out & {info.process for info in tasks}
        assert self.left_out == set(self.head.spares)

        connected = [process for process, _ in self.streams.values()]
        held = {info.process: info.incarnation for info in tasks if info.alive}
        assert len(set(connected)) == len(connected)
        assert set(connected) <= set(held) | self.left_out
        assert members.recovering or set(held) <= set(connected)
        assert len(members.spare_addresses()) == len(self.left_out & set(connected))
        for process, unread in self.streams.values():
            if not unread and (worker := self.workers.get(process)):
                assert held.get(process) == (None if worker.spare else worker.incarnation)

    def change(self, process, **fields):
        self.workers[process] = dataclasses.replace(self.workers[process], **fields)

    def addresses(self):
        return {name: info.address for name, info in self.disk.items()}

    def alive(self):
        return {info.incarnation for info in self.disk.values() if info.alive}


WEIGHTS = {
    World.start_worker: 3,
    World.kill_worker: 1,
    World.register: 12,
    World.hear: 6,
    World.update: 5,
    World.disconnect: 4,
    World.tick: 4,
    World.stall: 0.5,
    World.restart: 0.5,
}


@pytest.mark.parametrize("seed", range(20))
def test_invariants_hold_after_every_event(seed):
    world = World(seed)
    for event in world.rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=800):
        world.now += world.rng.random()
        event(world)
        world.check()
    assert min(world.seen["updates"], world.seen["refusals"]) > 10
