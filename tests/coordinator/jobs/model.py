"""The scheduler among workers that are only lines in a test, and what must hold at every moment."""

import itertools

from opmesh_coordinator.jobs.scheduler import AnnounceClaim, Fence, Scheduler, StoreJobs
from opmesh_protos.v1.coordinator_pb2 import Claim
from opmesh_protos.v1.jobs_pb2 import (
    ClaimReport,
    ClaimRequest,
    JobRecord,
    JobSpec,
    Machine,
    RankFailure,
    ScriptExit,
)
from opmesh_runtime.jobs import records
from opmesh_runtime.membership.view import TaskInfo
from tests.coordinator.harness import task


class Model:
    """A worker acts only in `answer`, on the claim that was last announced for it."""

    def __init__(self, workers=0):
        self.tasks, self.claims, self.disk, self._ids = {}, {}, {}, itertools.count(1)
        #: The jobs that cannot shrink, and the scripts that run, by their worker's incarnation.
        self.rigid, self.scripts, self.fences = set(), {}, []
        self._begun, self._machines = set(), {}
        #: While it is set, the scheduler's news piles up.
        self.resting, self._unanswered = False, []
        self.restart()
        for index in range(workers):
            self.join(index)

    def restart(self):
        stored = [JobRecord.FromString(data) for data in self.disk.values()]
        self.fences = []
        self.scheduler = Scheduler(stored, self.tasks, 30.0, lambda: next(self._ids))
        unanswered = self._unanswered
        self.perform(self.scheduler.catch_up(1.0))
        for report in unanswered:
            self._send(report)

    def catch_up(self):
        if not self.resting:
            self.perform(self.scheduler.catch_up(2.0))

    def perform(self, actions):
        self._unanswered = []
        for place, action in enumerate(actions):
            if isinstance(action, StoreJobs):
                assert place == 0
                self.disk |= {job.id: job.SerializeToString() for job in action.records}
                for id in action.removed:
                    del self.disk[id]
            elif isinstance(action, AnnounceClaim):
                self.claims[action.task] = action.claim
            elif isinstance(action, Fence):
                self.fences.append((action.job, action.worker.endpoint.incarnation))
        jobs = self.scheduler.records
        stored = {id: JobRecord.FromString(data) for id, data in self.disk.items()}
        for job in stored.values():
            if job.phase == JobRecord.PHASE_WAITING:
                job.reason = jobs[job.id].reason
        assert stored == jobs
        held = [(h.worker.task, h.claim) for job in jobs.values() for h in job.holdings]
        assert len(held) == len(dict(held)), "a worker belongs to two jobs"
        assert dict(held) == {name: claim for name, claim in self.claims.items() if claim}
        for job in jobs.values():
            staying = [h for h in job.holdings if h.claim.stage <= Claim.STAGE_ACTIVE]
            assert job.reason or records.state_of(job) != "queued"
            assert job.id in self.rigid or len(staying) <= (job.spec.max_workers or 999)
            assert job.restarts <= job.spec.restarts

    def submit(self, id, least=1, most=0, priority=0, restarts=1):
        spec = JobSpec(
            name=id, min_workers=least, max_workers=most, priority=priority, restarts=restarts
        )
        self.perform(self.scheduler.submit(id, spec, 1.0))

    def submit_ranks(self, id, least, most, priority=0, restarts=1):
        spec = JobSpec(
            name=id,
            min_ranks=least,
            max_ranks=most,
            priority=priority,
            restarts=restarts,
            min_workers=1,
        )
        self.perform(self.scheduler.submit(id, spec, 1.0))

    def cancel(self, id):
        self.perform(self.scheduler.cancel(id, 1.0))

    def join(self, index, cpus=1, gpus=0, machine=None, names=None):
        kinds = [("CPU", n) for n in range(cpus)] + [("GPU", n) for n in range(gpus)]
        devices = tuple(f"{task(index)}/device:{kind}:{n}" for kind, n in kinds)
        names = names or [f"{index}.{n}" for n in range(gpus)]
        self._machines[task(index)] = Machine(id=machine or task(index), gpus=names, port=index + 1)
        self._set(index, devices, alive=True, incarnation=next(self._ids))

    def lose(self, index):
        """It may be only cut off, so its script runs on until it is fenced."""
        self._set(index, (), alive=False, incarnation=self.tasks[task(index)].incarnation)

    def fence(self):
        id, incarnation = self.fences.pop(0)
        self.scripts.pop(incarnation, None)
        self.scheduler.fenced(id, incarnation)
        self.catch_up()

    def answer(self, name):
        """False if it had nothing to say."""
        if not (claim := self.claims.get(name)):
            return False
        id, incarnation = claim.job.id, self.tasks[name].incarnation
        if claim.stage == Claim.STAGE_PREPARING:
            self.report(name, ready=True, machine=self._machines[name])
        elif claim.stage == Claim.STAGE_RECALLED and id in self.rigid:
            self.report(name, objection="its strategy is not elastic")
        elif claim.stage in (Claim.STAGE_RECALLED, Claim.STAGE_ENDING):
            assert claim.stage == Claim.STAGE_ENDING or not claim.script
            self.scripts.pop(incarnation, None)
            self.report(name, released=True)
        elif claim.script == Claim.SCRIPT_STOP and not self.has_exited(name):
            self.exit(name, 143, "" if claim.node.ranks else "was killed")
        elif claim.script == Claim.SCRIPT_RUN and claim.id not in self._begun:
            others = [each for each in self.scripts.values() if each.id == id]
            at_once = claim.node.ranks and all(each == claim.job for each in others)
            assert at_once or not others, "a script runs twice at once"
            self.scripts[incarnation] = claim.job
            self._begun.add(claim.id)
        else:
            return False
        return True

    def report(self, name, **fields):
        claim = self.claims[name]
        self._send(ClaimReport(of=ClaimRequest(job=claim.job.id, claim=claim.id), **fields))

    def exit(self, name, code=0, loss=""):
        self.scripts.pop(self.tasks[name].incarnation, None)
        self.report(name, exit=ScriptExit(code=code, loss=loss))

    def fail(self, name, text, time=1.0, echo=False):
        self.scripts.pop(self.tasks[name].incarnation, None)
        failure = RankFailure(text=text, time=time, echo=echo, code=1)
        self.report(name, exit=ScriptExit(code=1, failure=failure))

    def has_exited(self, name):
        holdings = self[self.claims[name].job.id].holdings
        return any(each.exited for each in holdings if each.worker.task == name)

    def nodes(self):
        claims = filter(None, self.claims.values())
        return sorted((c.node for c in claims if c.node.ranks), key=lambda node: node.index)

    def settle(self):
        """By job, the indexes of its workers."""
        for _ in range(100):
            if not sum(map(self.answer, list(self.claims))):
                jobs = self.scheduler.records.values()
                owned = {j.id: sorted(int(t[-1]) for t in records.tasks_of(j)) for j in jobs}
                return {id: indexes for id, indexes in owned.items() if indexes}
        raise AssertionError("workers change hands for ever")

    def __getitem__(self, id):
        return self.scheduler.records[id]

    def _send(self, report):
        self._unanswered.append(report)
        self.scheduler.report(report)
        self.catch_up()

    def _set(self, index, devices, **fields):
        name = task(index)
        self.tasks[name] = TaskInfo(name, "w:1", devices=devices, reason="it died", **fields)
        self.claims.pop(name, None)
        self.scheduler.tasks_changed([self.tasks[name]])
        self.catch_up()
