"""Which job has which worker, and what becomes of each. A state machine: no I/O, lock or clock."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from opmesh_coordinator.jobs import ranks
from opmesh_coordinator.jobs.allocation import (
    ENDED,
    ENDING,
    PREPARING,
    RUNNING,
    WAITING,
    Allocation,
    counted,
    name_of,
)
from opmesh_protos.v1.coordinator_pb2 import Claim, Task
from opmesh_protos.v1.jobs_pb2 import (
    ClaimReport,
    ClaimRequest,
    Holding,
    JobRecord,
    JobSpec,
    RankFailure,
    ScriptExit,
)
from opmesh_runtime.base import limits
from opmesh_runtime.base.collective_errors import listing
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import (
    FailedPreconditionError,
    NotFoundError,
    ResourceExhaustedError,
)
from opmesh_runtime.jobs.records import first_cause, ranks_start_again
from opmesh_runtime.membership.view import TOLD_TO_STOP, TaskInfo, is_worker


@dataclass(frozen=True)
class StoreJobs:
    """Store this change as a whole. It precedes the other actions."""

    records: tuple[JobRecord, ...]
    removed: tuple[str, ...] = ()


@dataclass(frozen=True)
class AnnounceClaim:
    """Show watchers whose the task is now."""

    task: str
    claim: Claim | None


@dataclass(frozen=True)
class Note:
    """Add to the job's timeline and, if it is `logged`, to its log."""

    job: str
    kind: str
    text: str
    logged: bool = False


@dataclass(frozen=True)
class EndContexts:
    """End the contexts of the job's clients."""

    job: str


@dataclass(frozen=True)
class Fence:
    """Call `fenced` once the script is sure not to be running on that worker."""

    job: str
    worker: Task


JobAction = StoreJobs | AnnounceClaim | Note | EndContexts | Fence

# A round goes through all jobs and workers. For each of them, news waits this many seconds after
# one, so that n changes at once take a few rounds, and not n.
_REST_FOR_EACH, _LONGEST_REST = 0.0005, 0.5


class Scheduler:
    """The state machine of jobs.

    Each event returns the actions to take, in order. One that raises has changed nothing. `now` is
    only for the records.

        WAITING -> PREPARING -> RUNNING -> ENDING -> ENDED
           ^                                 |
           +---------------------------------+  its script was lost, and may start again

    A worker has one claim at most, and gets the next only once it has released that.

    News of workers, from `tasks_changed`, `report` and `fenced`, changes nothing until the next
    round. `catch_up` makes one, as `submit` and `cancel` do.

    Args:
        tasks: The cluster's, as they change. `tasks_changed` must follow each change.
        lease: As in `Claim`.

    Attributes:
        rest: How many seconds should pass between the last `catch_up` and the next.
    """

    def __init__(
        self,
        records: Iterable[JobRecord],
        tasks: Mapping[str, TaskInfo],
        lease: float,
        new_id: Callable[[], int],
    ) -> None:
        #: In the order of their submission.
        self.records = {job.id: job for job in sorted(records, key=lambda job: job.number)}
        self._active = {id: job for id, job in self.records.items() if job.phase != ENDED}
        self._tasks, self._lease, self._new_id = tasks, lease, new_id
        # As of the last event's actions.
        self._stored = {id: _stored_part(job) for id, job in self._active.items()}
        self._announced: dict[str, bytes] = {}
        self._holdings = _by_claim(self._active.values())
        self._pending: list[JobAction] = [
            _fence(job, worker) for job in self._active.values() for worker in job.unfenced
        ]
        self.rest = 0.0
        # The news since the last round. The last two are by workers' incarnations.
        self._stale = True
        self._reports: list[ClaimReport] = []
        self._reasons: dict[int, str] = {}
        self._fenced: set[tuple[str, int]] = set()
        # Within a round: by job and machine, the workers of the nodes whose ranks still run.
        self._nodes: dict[str, dict[str, list[Holding]]] = {}

    @property
    def has_news(self) -> bool:
        return self._stale or bool(self._reports)

    @property
    def workers_wanted(self) -> int:
        """A job with no maximum counts for its minimum, since no cluster would be enough."""
        specs = [job.spec for job in self._active.values()]
        slots = max(ranks.slots_of(self._live()).values(), default=1)
        return sum(
            math.ceil((spec.max_ranks or spec.min_ranks) / slots)
            or spec.max_workers
            or spec.min_workers
            for spec in specs
        )

    def find(self, id: str) -> JobRecord:
        if id not in self.records:
            raise NotFoundError(f"There is no job {id[:40]!r}. `opmesh jobs` lists them.")
        return self.records[id]

    def holding(self, of: ClaimRequest) -> Holding:
        """A lost worker has none, even before the next round."""
        holding = self._holdings.get((of.job, of.claim))
        if holding is None or self._why_lost(holding) is not None:
            raise FailedPreconditionError(f"Job {of.job[:40]} no longer has this worker.")
        return holding

    def check_running(self, id: str, attempt: int) -> None:
        job = self._active.get(id)
        if job is None or (job.phase, job.attempt) != (RUNNING, attempt):
            raise FailedPreconditionError(
                f"This process belongs to job {id[:40]}, which has ended or has started again."
            )

    def check_room(self) -> None:
        if len(self.records) >= limits.MAX_JOBS:
            raise ResourceExhaustedError(
                f"The coordinator keeps {limits.MAX_JOBS:,} jobs at most. Remove some that have "
                "ended, with `opmesh delete`."
            )

    def submit(self, id: str, spec: JobSpec, now: float) -> list[JobAction]:
        if id not in self.records:
            self.check_room()
            number = next((job.number for job in reversed(self.records.values())), 0) + 1
            job = JobRecord(id=id, spec=spec, number=number, submitted=now)
            self.records[id] = self._active[id] = job
        return self._advance(now)

    def cancel(self, id: str, now: float) -> list[JobAction]:
        job = self.find(id)
        if job.phase == RUNNING:
            job.cancelling, job.reason = True, "It has been asked to stop."
            _stop_scripts(job)
        elif not job.outcome:
            self._end_attempt(job, JobRecord.OUTCOME_CANCELLED, "It was cancelled.")
        return self._advance(now)

    def delete(self, id: str) -> list[JobAction]:
        if self.find(id).phase != ENDED:
            raise FailedPreconditionError(
                f"Job {id} has not ended. Run `opmesh cancel {id}` first."
            )
        del self.records[id]
        return [StoreJobs((), (id,))]

    def tasks_changed(self, changed: Iterable[TaskInfo]) -> None:
        if self._active:
            self._stale = True
            self._reasons.update((t.incarnation, t.reason) for t in changed if not t.alive)

    def report(self, report: ClaimReport) -> None:
        """One of a claim that has ended is dropped."""
        with contextlib.suppress(FailedPreconditionError):
            self.holding(report.of)
            self._reports.append(report)

    def fenced(self, id: str, incarnation: int) -> None:
        self._stale = True
        self._fenced.add((id, incarnation))

    def catch_up(self, now: float) -> list[JobAction]:
        self.rest = 0.0
        self._take_reports(now)
        return self._advance(now) if self._stale else []

    def _take_reports(self, now: float) -> None:
        reports, self._reports = self._reports, []
        for report in reports:
            self._stale |= self._apply(report, now)

    def _take_news(self, now: float) -> None:
        """Reports come first, since each was made before its worker was lost."""
        self._take_reports(now)
        for key, holding in list(self._holdings.items()):
            if (reason := self._why_lost(holding)) is not None:
                self._lose(self.records[key[0]], self._holdings.pop(key), reason, now)
        for job in self._active.values():
            for at in reversed(range(len(job.holdings))):
                if (job.id, job.holdings[at].claim.id) not in self._holdings:
                    del job.holdings[at]
            for at in reversed(range(len(job.unfenced))):
                if (job.id, job.unfenced[at].endpoint.incarnation) in self._fenced:
                    del job.unfenced[at]
        self._stale, self._reasons, self._fenced, self._nodes = False, {}, set(), {}

    def _why_lost(self, holding: Holding) -> str | None:
        task, incarnation = self._tasks.get(holding.worker.task), holding.worker.incarnation
        if task is None or task.incarnation != incarnation:
            return self._reasons.get(incarnation, "it was removed or replaced")
        return None if task.alive else task.reason

    def _apply(self, report: ClaimReport, now: float) -> bool:
        """Says whether anything has changed. Most reports only renew a lease."""
        if (holding := self._holdings.get(key := (report.of.job, report.of.claim))) is None:
            return False
        job, claim, name = self.records[report.of.job], holding.claim, name_of(holding)
        before = holding.SerializeToString(), job.phase, len(self._holdings)
        helps = not claim.script and claim.stage != Claim.STAGE_ENDING
        if report.failure and (helps or claim.stage == Claim.STAGE_PREPARING):
            self._fail_to_prepare(job, holding, report.failure)
        elif claim.stage == Claim.STAGE_PREPARING and report.ready:
            claim.stage = Claim.STAGE_ACTIVE
            holding.machine.CopyFrom(report.machine)
            if job.phase == RUNNING:
                self._note(job, "join", f"{name} has joined.")
        holding.objection = report.objection
        if claim.stage == Claim.STAGE_RECALLED and report.objection:
            claim.stage = Claim.STAGE_ACTIVE
        if report.HasField("exit") and claim.script and job.phase == RUNNING:
            if job.spec.min_ranks:
                self._node_ended(job, holding, report.exit, now)
            else:
                code = report.exit.code if report.exit.HasField("code") else None
                self._script_ended(job, holding, code, report.exit.loss)
        if report.released and (job.phase == ENDING or not claim.script):
            if claim.stage == Claim.STAGE_RECALLED:
                self._note(job, "departure", f"{name} has gone to another job.")
            del self._holdings[key]
        return before != (holding.SerializeToString(), job.phase, len(self._holdings))

    def _lose(self, job: JobRecord, holding: Holding, reason: str, now: float) -> None:
        name, left, spec = name_of(holding), reason == TOLD_TO_STOP, job.spec
        fate = "has left" if left else "was lost"
        self._note(job, "departure" if left else "loss", f"{name} {fate}: {reason}.")
        runs_script = bool(holding.claim.script)
        if job.phase == RUNNING and not holding.exited:
            if spec.min_ranks:
                _fail_ranks(job, RankFailure(text=f"{name} {fate}: {reason}.", time=now))
                if runs_script:
                    self._node_ended(job, holding, ScriptExit(), now)
            elif runs_script:
                self._script_ended(job, holding, None, f"was lost with {name} ({reason})")
            if runs_script:
                worker = job.unfenced.add(endpoint=holding.worker, process=holding.process)
                self._pending.append(_fence(job, worker))
        elif job.phase == PREPARING and (runs_script or spec.min_ranks):
            self._end_attempt(job, JobRecord.OUTCOME_NONE, f"{name} {fate} before the job began.")

    def _fail_to_prepare(self, job: JobRecord, holding: Holding, failure: str) -> None:
        text = f"{name_of(holding)} cannot take the job's project. {failure}"
        if job.phase == PREPARING:
            self._note(job, "error", text, logged=True)
            self._end_attempt(job, JobRecord.OUTCOME_FAILED, text.splitlines()[0], logged=False)
        else:
            self._note(job, "error", f"{text}\nThe job goes on without it.", logged=True)
            job.shunned.append(holding.worker.incarnation)
            holding.claim.stage = Claim.STAGE_ENDING

    def _script_ended(self, job: JobRecord, host: Holding, code: int | None, loss: str) -> None:
        job.last_host, spec = host.worker.task, job.spec
        if job.cancelling:
            self._end_attempt(job, JobRecord.OUTCOME_CANCELLED, "It was cancelled.", logged=True)
        elif loss and job.restarts < spec.restarts:
            job.restarts += 1
            again = f"It starts again: restart {job.restarts} of {spec.restarts}."
            self._end_attempt(job, JobRecord.OUTCOME_NONE, f"Its script {loss}. {again}", True)
        elif loss:
            code = code or None  # It was asked to stop, so it has not finished.
            spent = f"Its script {loss}, and it has no restart left (--restarts {spec.restarts})."
            self._end_attempt(job, JobRecord.OUTCOME_FAILED, spent, logged=True)
        elif code:
            self._end_attempt(job, JobRecord.OUTCOME_FAILED, f"It exited with code {code}.")
        else:
            self._end_attempt(job, JobRecord.OUTCOME_SUCCEEDED, "")
        if job.outcome and code is not None:
            job.exit_code = code

    def _node_ended(self, job: JobRecord, holding: Holding, exit: ScriptExit, now: float) -> None:
        """The attempt ends with its last node, since any of them may have the first cause."""
        if holding.exited:
            return
        if job.id not in self._nodes:
            self._nodes[job.id] = ranks.running_nodes(job)
        for each in self._nodes[job.id].pop(holding.machine.id):
            each.exited = True
        if exit.HasField("failure"):
            _fail_ranks(job, exit.failure)
        if exit.loss:
            _fail_ranks(job, RankFailure(text=f"Its script {exit.loss}.", time=now))
        if job.cancelling and exit.code:
            job.exit_code = exit.code
        if self._nodes[job.id]:
            return
        failure, most = job.failure, job.spec.restarts
        first, newline, details = failure.text.partition("\n")
        if job.cancelling:
            self._end_attempt(job, JobRecord.OUTCOME_CANCELLED, "It was cancelled.", logged=True)
        elif not job.HasField("failure"):
            job.exit_code = 0
            self._end_attempt(job, JobRecord.OUTCOME_SUCCEEDED, "")
        elif job.restarts < most:
            job.restarts += 1
            again = f"{first} {ranks_start_again(job.restarts, most)}"
            self._end_attempt(job, JobRecord.OUTCOME_NONE, again + newline + details, logged=True)
        else:
            if failure.code:
                job.exit_code = failure.code
            spent = f"{first} No restart is left (--restarts {most})."
            self._end_attempt(job, JobRecord.OUTCOME_FAILED, spent + newline + details, logged=True)
        job.ClearField("failure")

    def _end_attempt(
        self, job: JobRecord, outcome: JobRecord.Outcome.ValueType, why: str, logged: bool = False
    ) -> None:
        job.phase, job.outcome, job.reason = ENDING, outcome, why.partition("\n")[0]
        for holding in job.holdings:
            holding.claim.stage = Claim.STAGE_ENDING
        self._note(job, "end" if outcome else "loss", why or "It has succeeded.", logged)
        self._pending.append(EndContexts(job.id))

    def _note(self, job: JobRecord, kind: str, text: str, logged: bool = False) -> None:
        self._pending.append(Note(job.id, kind, text, logged))

    def _advance(self, now: float) -> list[JobAction]:
        self._take_news(now)
        jobs = list(self._active.values())
        for job in jobs:
            if job.phase != ENDING or job.holdings:
                continue
            if not job.outcome:
                job.phase = WAITING
                job.ClearField("shunned")
            elif not job.unfenced:
                job.phase, job.ended = ENDED, now
                del self._active[job.id]
        if self._active:
            allocation = Allocation(list(self._active.values()), self._live())
            for job, tasks in allocation.grants():
                self._grant(job, tasks, allocation.slots(job))
        for job in jobs:
            if job.phase == PREPARING:
                self._start_if_ready(job, now)
        self._holdings = _by_claim(jobs)
        size = len(self._active) + len(self._tasks) if self._active else 0
        self.rest = min(size * _REST_FOR_EACH, _LONGEST_REST)
        actions, self._pending = self._pending, []
        return [*self._changes(jobs), *actions]

    def _changes(self, jobs: list[JobRecord]) -> Iterator[JobAction]:
        stored, self._stored = self._stored, {job.id: _stored_part(job) for job in jobs}
        if changed := tuple(job for job in jobs if stored.get(job.id) != self._stored[job.id]):
            yield StoreJobs(changed)
        claims = {each.worker.task: each.claim for job in jobs for each in job.holdings}
        earlier = self._announced
        self._announced = {task: claim.SerializeToString() for task, claim in claims.items()}
        yield from (AnnounceClaim(task, None) for task in earlier.keys() - claims.keys())
        for task, data in self._announced.items():
            if earlier.get(task) != data:
                yield AnnounceClaim(task, Claim.FromString(data))

    def _start_if_ready(self, job: JobRecord, now: float) -> None:
        staying = [each for each in job.holdings if each.claim.stage != Claim.STAGE_ENDING]
        if not job.spec.min_ranks and len(staying) < job.spec.min_workers:
            self._end_attempt(job, JobRecord.OUTCOME_NONE, "It lost workers before it began.")
        elif slow := [
            name_of(each) for each in staying if each.claim.stage == Claim.STAGE_PREPARING
        ]:
            job.reason = f"Its files and packages are being installed on {listing(slow)}."
        elif job.unfenced:
            tasks = listing([short_task(each.endpoint.task) for each in job.unfenced])
            job.reason = f"It waits until its script is sure to have stopped on {tasks}."
        elif job.spec.min_ranks and (
            (size := next(ranks.lay_out(job))[1].world_size) < job.spec.min_ranks
        ):
            names = listing(list(map(name_of, job.holdings)))
            why = (
                f"Its ranks need {job.spec.min_ranks} GPUs, and {names} have only {size}, since "
                "some offer the same one. Give each worker its own CUDA_VISIBLE_DEVICES."
            )
            self._end_attempt(job, JobRecord.OUTCOME_FAILED, why, logged=True)
        else:
            job.phase, job.reason, job.started = RUNNING, "", job.started or now
            workers = counted(len(staying), "worker")
            for holding, node in ranks.lay_out(job) if job.spec.min_ranks else ():
                holding.claim.node.CopyFrom(node)
                job.on_gpus = bool(node.gpus)
                holding.claim.script, job.ranks = Claim.SCRIPT_WAIT, node.world_size
            hosts = [each for each in job.holdings if each.claim.script]
            for host in hosts:
                host.claim.script, host.claim.lease = Claim.SCRIPT_RUN, self._lease
            if job.ranks:
                nodes = counted(len(hosts), "node")
                text = f"It starts {counted(job.ranks, 'rank')} on {workers}, as {nodes}."
            else:
                text = f"Its script starts on {name_of(hosts[0])}, with {workers}."
            self._note(job, "start", text, logged=bool(job.ranks))

    def _live(self) -> list[TaskInfo]:
        return [task for task in self._tasks.values() if task.alive and is_worker(task.name)]

    def _grant(self, job: JobRecord, tasks: list[TaskInfo], slots: Mapping[str, int]) -> None:
        host = None
        if job.phase == WAITING:
            job.phase, job.attempt = PREPARING, job.attempt + 1
            # The lowest index is the last that a cluster loses as it is scaled down.
            host = min(tasks, key=lambda task: task.name == job.last_host)
        for task in tasks:
            holding = job.holdings.add(worker=task.endpoint, process=task.process)
            claim, holding.slots = holding.claim, slots.get(task.name, 0)
            claim.id, claim.job.id, claim.job.attempt = self._new_id(), job.id, job.attempt
            claim.script = Claim.SCRIPT_WAIT if task is host else Claim.SCRIPT_NONE


def _by_claim(jobs: Iterable[JobRecord]) -> dict[tuple[str, int], Holding]:
    return {(job.id, each.claim.id): each for job in jobs for each in job.holdings}


def _stored_part(job: JobRecord) -> object:
    """It differs if the job must be stored again. Each round finds anew why a queued job waits."""
    return (job.attempt, len(job.unfenced)) if job.phase == WAITING else job.SerializeToString()


def _fence(job: JobRecord, worker: Task) -> Fence:
    return Fence(job.id, Task(endpoint=worker.endpoint, process=worker.process))


def _stop_scripts(job: JobRecord) -> None:
    for holding in job.holdings:
        if holding.claim.script:
            holding.claim.script = Claim.SCRIPT_STOP


def _fail_ranks(job: JobRecord, failure: RankFailure) -> None:
    if not job.HasField("failure"):
        _stop_scripts(job)
    if not job.HasField("failure") or first_cause([job.failure, failure]) is failure:
        job.failure.CopyFrom(failure)
    if not job.cancelling:
        cause = job.failure.text.partition("\n")[0]
        job.reason = f"Its ranks are being stopped. {cause}"
