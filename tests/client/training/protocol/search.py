"""Seeded random schedules for the simulated cluster, and what must hold after each."""

import contextlib
import inspect
import random
import sys
from collections import Counter

from opmesh._training.protocol import failures, recovery, replica_set, run_log
from opmesh._training.protocol.actions import Goal
from opmesh._training.protocol.recovery import RecoveryFailed
from opmesh_runtime.base.error_codec import to_proto
from opmesh_runtime.base.errors import InvalidArgumentError
from tests.client.training.protocol.simulation import STEP_ERROR, Cluster

_REFUSAL = to_proto(InvalidArgumentError("It lacks a package."))
_IN_THE_CLIENT = {module.__name__ for module in (failures, recovery, replica_set, run_log)}


class RandomCluster(Cluster):
    """Events come in any order, so any answer or notice may be late. Faults come among them."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        super().__init__(
            workers=rng.randint(1, 4),
            heavy=rng.random() < 0.7,
            elastic=rng.random() < 0.9,
            min_replicas=rng.choice([1, 1, 1, 2]),
            wait_timeout=60,
            steps_per_run=rng.choice([1, 1, 3]),
        )
        self.fault_rate, self.faults_left = rng.choice([0.005, 0.02, 0.08]), rng.randint(0, 6)
        self.interrupts, self.faults = False, Counter()

    def between(self):
        rng = self.rng
        if self.interrupts and rng.random() < 0.02:  # A real one nearly always comes in a wait.
            raise KeyboardInterrupt
        if self.faults_left and rng.random() < self.fault_rate:
            self.faults_left -= 1
            self._fault()
            return True
        events = list(self.events())
        return bool(events) and (rng.choice(events)() or True)

    def toss(self):
        return self.rng.random() < 0.5

    def before_sending(self):
        if self.interrupts and self.rng.random() < 0.01:
            raise KeyboardInterrupt

    def _fault(self):
        rng, live = self.rng, [worker for worker in self.workers if worker.alive]
        kind = rng.choice(["loss"] * 4 + ["join"] * 3 + ["departure", "cut", "outage", "refusal"])
        if kind == "join" or len(live) < 2:
            kind = "join"
            self.join()
        elif kind == "refusal" and self.replicas.has_state:
            self.join().refusal = _REFUSAL
        elif kind in ("loss", "refusal"):
            kind = "loss"
            self.kill(rng.choice(live))
        elif kind == "departure":
            rng.choice(live).draining = True
        elif kind == "cut":
            self.cuts.add(frozenset(rng.sample(live, 2)))
        else:
            self.coordinator_back_at = self.now + rng.choice([3, 20])
        self.faults[kind] += 1


@contextlib.contextmanager
def ctrl_c_in_the_machine(after):
    """Raises KeyboardInterrupt at a call that the protocol's code makes, where a signal could."""
    left = [after]

    def profile(frame, event, _):
        if event in ("call", "c_return") and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            left[0] -= frame.f_globals.get("__name__") in _IN_THE_CLIENT
            if not left[0]:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def play(seed):
    """Runs one random program under one random schedule, and checks it. Returns what it met."""
    cluster = RandomCluster(seed)
    rng, log, reported = cluster.rng, cluster.log, []
    interrupted = rng.random() < 0.25

    def attempt(work):
        """False if the strategy has ended for good."""
        cluster.interrupts = interrupted and cluster.replicas.has_state
        at = rng.randint(1, 300) if cluster.interrupts and rng.random() < 0.3 else None
        try:
            with ctrl_c_in_the_machine(at) if at else contextlib.nullcontext():
                work()
        except KeyboardInterrupt:
            cluster.faults["Ctrl-C"] += 1
        except RecoveryFailed:
            reported.append(log.take_failure())
        return cluster.machine.fatal is None

    def submit():
        raises = rng.choice(["before", "after", "split"]) if rng.random() < 0.08 else None
        on = rng.choice([0, 1, None])
        cluster.submit(synchronizes=rng.random() < 0.7, raises=raises, on=on)

    def wait():
        if cluster.runs and (run := rng.choice(cluster.runs[-3:])) in log:
            log.release()
            cluster.drive(run)

    def look():
        """As `strategy.devices`, a multi-worker script's waits, and a change of epoch do."""
        cluster.drive(rng.choice([Goal.UP_TO_DATE, Goal.CONFIGURED, Goal.DRAINED]))

    def fetch():
        if (model := cluster.fetch()) is not None:
            check_model(cluster.runs, model)

    def let_workers_go():
        for _ in range(rng.randint(0, 30)):
            cluster.between()
        if leaving := [w for w in cluster.replicas.members if w.known_draining]:
            cluster.drive(Goal.DEPARTED)
            for worker in leaving:
                assert worker not in cluster.replicas.members
                cluster.kill(worker)

    going = attempt(lambda: cluster.drive(Goal.READY))
    for _ in range(rng.randint(1, 24)):
        work = rng.choice([submit] * 9 + [wait, let_workers_go] * 3 + [look, fetch])
        going = going and attempt(work)
        if log.failure is not None and rng.random() < 0.5:
            reported.append(log.take_failure())
    interrupted, models = False, [None]
    while going and models[-1] is None:
        if log.failure is not None:
            reported.append(log.take_failure())
        going = attempt(lambda: models.append(cluster.fetch()))
        if len(reported) > 30:  # A lasting fault keeps the replicas apart.
            break
    check(cluster, models[-1], reported)
    cluster.faults["failed step"] += sum(f.error == STEP_ERROR for f in reported)
    cluster.faults["lost answer"] += sum(None in (run.results or ()) for run in cluster.runs)
    cluster.faults["ended for good"] += not going
    return cluster.faults


def check(cluster, model, reported):
    runs, faults = cluster.runs, cluster.faults
    # Ctrl-C may come before a run is in the log, and then it has no outcome.
    assert all(run.over for run in runs) or faults["Ctrl-C"], "A run has no outcome."
    assert cluster.log.head() is None
    failed = {run.failure for run in runs if run.failure is not None}
    assert failed <= {*reported, cluster.log.failure}, "A failure was never reported."
    assert all(run.failure.undone for run in runs if run.results and run.failure)
    for failure in reported:
        justify(cluster, failure.error)
    check_model(runs, model)


def check_model(runs, model):
    """Each run that has results is in the model once, and was computed from those before it."""
    # As in plain PyTorch, an update stays if its step raised after it.
    optional = {run.key for run in runs if run.raises == "after" and run.synchronizes}
    applied = [run for run in runs if run.results is not None and run.failure is None]
    expected = [run.key for run in applied if run.key not in optional]
    if model is not None:
        assert [key for key in model if key not in optional] == expected, (model, expected)
        assert list(model) == sorted(set(model)), f"A run was applied twice: {model}"
        assert {run.key for run in applied} <= set(model)
    for run in applied:
        assert any(run.results), f"{run} counts as applied, though no replica has finished it."
        for seen in {done.contents[0] for done in run.results if done is not None}:
            before = [key for key in expected if key < run.key]
            assert [key for key in seen if key not in optional] == before, "A result is stale."


def justify(cluster, error):
    """A strategy fails only for a reason that its manual gives."""
    faults, policy = cluster.faults, cluster.machine.policy
    partings = faults["loss"] + faults["departure"] + faults["cut"]
    progress = [w.history.progress(0) for w in cluster.replicas.members if w.alive]
    holders = [each for each in progress if each.steps or each.stuck_in]
    reasons = {
        STEP_ERROR.message: True,
        "is not elastic": not policy.elastic,
        "Every replica is lost": not any(
            w.alive and not w.draining for w in cluster.replicas.members
        ),
        "No replica with a whole state": not holders,
        "losses in a row": partings + faults["outage"] + faults["Ctrl-C"] >= 3,
        "replicas that it needs": policy.min_replicas > 1 or partings,
        "out of reach": faults["cut"] or faults["outage"],
        "is gone": not (policy.elastic or cluster.runs),
        "No coordinator": faults["outage"],
    }
    assert any(text in error.message and holds for text, holds in reasons.items()), error.message


def search(seeds):
    """Returns how often each kind of fault came."""
    met = Counter()
    for seed in seeds:
        try:
            met += play(seed)
        except Exception as error:
            error.add_note(f"Schedule {seed} has failed. `play({seed})` repeats it.")
            raise
    return met
