"""Puts together what a process hears of its cluster, from the coordinator and from its peers."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from types import MappingProxyType

from opmesh_protos.v1 import common_pb2, coordinator_pb2
from opmesh_runtime.base.ids import RecentIds
from opmesh_runtime.membership.view import (
    CRASHED,
    EXITS_ANNOUNCED,
    NO_LONGER_LISTED,
    ClusterView,
    Exits,
    Interest,
    Loss,
    TaskInfo,
)

#: The reason for a crash of which only the fact is known.
ENDED = f"{CRASHED} has ended"


class Knowledge:
    """A state machine, whose events return each loss once. Any thread may read its attributes."""

    def __init__(self, interest: Interest) -> None:
        #: The tasks that it wants, those that the view has, and those that a watch has given it.
        self.wanted = interest
        self.known = self.watched = interest if interest.tasks is None else Interest()
        #: All that it knows, as of one moment.
        self.view = ClusterView()
        #: The incarnation of the last of the context's processes that has crashed, or 0.
        self.latest_crash = 0
        self.lost = RecentIds()
        #: What a narrow watch has said of the last worker that was lost under each name.
        self.lost_workers: dict[str, coordinator_pb2.Task] = {}
        #: The crashes of which another process has told it.
        self.rumours = RecentIds()
        self._workers = self.view  # The view without the focus.
        self._context = 0
        self._job: common_pb2.JobAttempt | None = None
        self._crashes: dict[int, int] = {}  # Of the context's processes, by worker's incarnation.
        # By name, the workers that it deals with, and those that the coordinator must vouch for.
        self._met: dict[str, common_pb2.Endpoint] = {}
        self._doubted: dict[str, common_pb2.Endpoint] = {}

    def focus(self, context: common_pb2.Context, crashes: Mapping[int, int]) -> list[Loss]:
        self._context, self._crashes, self.latest_crash = context.id, dict(crashes), 0
        self._job = context.job if context.HasField("job") else None
        if self.wanted.tasks is not None:
            self.wanted = self.wanted._replace(context=context.id, namespace=context.namespace)
        self._refocus()
        return []

    def meet(self, peer: common_pb2.Endpoint) -> list[Loss]:
        if peer.supervisor and self.wanted.tasks is not None:
            worker = common_pb2.Endpoint(task=peer.task, incarnation=peer.supervisor)
            self._met[peer.task] = worker
            if peer.context != self._context:  # Only its task's record is sure to have its exit.
                self.wanted = self.wanted.adding([peer.task])
        return []

    def follow(self, tasks: Iterable[str] | None) -> list[Loss]:
        self.wanted = self.wanted.adding(tasks)
        return []

    def receive(self, update: coordinator_pb2.WatchResponse, asked: Interest) -> list[Loss]:
        """Takes a message of a watch, unless that lacks what is wanted and is being reopened."""
        if self.view.epoch not in (0, update.revision.epoch) and self._met:
            self._doubted, self._met = self._doubted | self._met, {}
            self.wanted = self.wanted.adding(self._doubted)
        if asked != self.wanted:
            return []
        losses = self.merge(update) + ([] if update.recovering else self._settle_doubts())
        self.known = self.watched = asked
        return losses

    def merge(self, update: coordinator_pb2.WatchResponse) -> list[Loss]:
        self._workers, losses = self._workers.apply(update)
        losses = [loss for loss in losses if self._mark_lost(loss[0])]
        for worker in map(TaskInfo.from_proto, update.losses):
            losses += self._new_exits(worker, worker.exits)
            if not worker.alive:
                self.lost_workers[worker.name] = worker.to_proto()
                losses += [(worker, worker.reason)] * self._mark_lost(worker)
        for task in update.tasks:
            worker = self._workers.tasks[task.endpoint.task]
            losses += self._new_exits(worker, worker.exits)
            if not worker.alive:  # It may have been lost before this process saw it alive.
                self._mark_lost(worker)
        self._refocus()
        return losses

    def adopt(self, snapshot: coordinator_pb2.WatchResponse) -> list[Loss]:
        """Takes the tasks that it wants and lacks from another process's snapshot."""
        update = self._workers.snapshot()
        update.snapshot = False
        for task in snapshot.tasks:
            name = task.endpoint.task
            has = self.known.covers([name]) and name in self._workers.tasks
            if self.wanted.covers([name]) and not has:
                update.tasks.append(task)
                self._doubted[name] = task.endpoint
        losses, self.known = self.merge(update), self.wanted
        return losses

    def note_crash(self, process: common_pb2.Endpoint, reason: str) -> list[Loss]:
        incarnation, losses = process.incarnation, []
        self.rumours.add(incarnation)  # For a worker that it does not follow yet.
        for worker in self._workers.tasks.values():
            known = self._crashes.get(worker.incarnation, 0)
            for number in range(known, known + EXITS_ANNOUNCED):
                if worker.of_context(self._context, number).incarnation == incarnation:
                    self._crashes[worker.incarnation] = number + 1
                    losses = self._new_exits(worker, [Exits(self._context, number + 1, reason)])
        if process.task and process.context == self._context and incarnation not in self.lost:
            self.lost.add(incarnation)
            self.latest_crash, losses = incarnation, [(_gone(process), reason)]
        self._refocus()
        return losses

    def snapshot(self) -> coordinator_pb2.WatchResponse:
        snapshot = self._workers.snapshot()
        snapshot.losses.extend(self.lost_workers.values())
        for task in snapshot.tasks:
            told = [each.count for each in task.exits if each.context == self._context]
            if (crashes := self._crashes.get(task.endpoint.incarnation, 0)) > sum(told):
                task.exits.append(Exits(self._context, crashes, ENDED).to_proto())
        return snapshot

    def _settle_doubts(self) -> list[Loss]:
        doubted, self._doubted, losses = self._doubted, {}, []
        for name, worker in doubted.items():
            listed = self._workers.tasks.get(name)
            unlisted = listed is None or listed.incarnation != worker.incarnation
            if unlisted and self._mark_lost(info := _gone(worker)):
                losses.append((info, NO_LONGER_LISTED))
        return losses

    def _mark_lost(self, worker: TaskInfo) -> bool:
        """False if that is no news."""
        if worker.incarnation in self.lost:
            return False
        self.lost.add(worker.incarnation)
        if self._context:
            crashes = self._crashes.pop(worker.incarnation, 0)
            self.lost.add(worker.of_context(self._context, crashes).incarnation)
        return True

    def _new_exits(self, worker: TaskInfo, exits: Iterable[Exits]) -> list[Loss]:
        losses = []
        for context, ended, reason, _ in exits:
            if context == self._context and worker.incarnation not in self.lost:
                known = self._crashes.get(worker.incarnation, 0)
                self._crashes[worker.incarnation] = max(known, ended)
            for number in range(ended)[-EXITS_ANNOUNCED:]:
                info = worker.of_context(context, number)
                if info.incarnation not in self.lost:
                    self.lost.add(info.incarnation)
                    losses.append((info, reason))
                    if context == self._context:
                        self.latest_crash = info.incarnation
        return losses

    def _refocus(self) -> None:
        """Keeps each object of the view that has not changed, since others cache by identity."""
        view, old = self._workers, self.view
        if self._context:
            tasks = {
                name: self._focused(worker)
                for name, worker in view.tasks.items()
                if self._job is None or worker.serves(self._job)
            }
            same = tasks == old.tasks
            view = dataclasses.replace(view, tasks=old.tasks if same else MappingProxyType(tasks))
        self.view = old if view == old else view

    def _focused(self, worker: TaskInfo) -> TaskInfo:
        # A coordinator that has restarted knows of no exits until the worker has told it again.
        told = [each.ended for each in worker.exits if each.context == self._context]
        crashes = max([self._crashes.get(worker.incarnation, 0), *told])
        while (info := worker.of_context(self._context, crashes)).incarnation in self.rumours:
            crashes += 1
        if crashes:
            self._crashes[worker.incarnation] = crashes
        return info


def _gone(endpoint: common_pb2.Endpoint) -> TaskInfo:
    return TaskInfo.from_proto(coordinator_pb2.Task(endpoint=endpoint))
