import cProfile
import random

import pytest

from opmesh_coordinator.jobs.allocation import Allocation
from opmesh_coordinator.jobs.scheduler import StoreJobs
from opmesh_protos.v1.coordinator_pb2 import Claim
from opmesh_protos.v1.jobs_pb2 import ClaimReport, ClaimRequest, JobRecord, JobSpec
from opmesh_runtime.base.errors import FailedPreconditionError
from opmesh_runtime.jobs.records import state_of
from opmesh_runtime.membership.view import TaskInfo
from tests.coordinator.harness import task
from tests.coordinator.jobs.model import Model
from tests.counting import lines_run


def counts(model):
    return {id: len(indexes) for id, indexes in model.settle().items()}


def test_equals_share_equally_each_up_to_its_maximum():
    model = Model(7)
    model.submit("a")
    assert counts(model) == {"a": 7}
    model.submit("b")
    assert counts(model) == {"a": 4, "b": 3}
    model.submit("c", most=1)
    assert counts(model) == {"a": 3, "b": 3, "c": 1}
    model.exit(task(0))
    assert counts(model) == {"b": 6, "c": 1}
    assert state_of(model["a"]) == "succeeded"


def test_an_urgent_job_shrinks_another_to_its_minimum_and_no_further():
    model = Model(5)
    model.submit("old", least=2)
    model.settle()
    model.submit("urgent", priority=1)
    assert "waits for" in model["urgent"].reason
    assert model.settle() == {"old": [0, 1], "urgent": [2, 3, 4]}
    model.submit("most", least=3, priority=2)
    assert counts(model) == {"old": 2, "urgent": 3}
    assert model["most"].reason.startswith("It needs 3 workers, and can have 2.")


def test_a_job_that_objects_keeps_its_workers_until_it_no_longer_does():
    model = Model(2)
    model.submit("rigid")
    model.rigid.add("rigid")
    model.settle()
    model.submit("urgent", priority=1)
    assert counts(model) == {"rigid": 2}
    assert "task:1, since its strategy is not elastic" in model["urgent"].reason
    model.rigid.clear()
    model.report(task(1), objection="")
    assert counts(model) == {"rigid": 1, "urgent": 1}


def test_small_jobs_do_not_starve_a_large_one_but_pass_one_that_can_never_start():
    model = Model(3)
    model.submit("too large", 4, 4)
    model.submit("running", 2, 2)
    model.submit("large", 3, 3)
    model.submit("small", 1, 1)
    assert counts(model) == {"running": 2}
    assert "behind large" in model["small"].reason
    assert model.scheduler.workers_wanted == 10
    model.cancel("running")
    assert counts(model) == {"large": 3}


def test_a_job_that_has_lost_a_worker_is_made_whole_before_another_starts():
    model = Model(2)
    model.submit("pair", 2, 2)
    model.submit("next", 1, 1)
    model.settle()
    model.lose(1)
    model.join(2)
    assert model.settle() == {"pair": [0, 2]}


def test_a_lost_script_starts_again_only_once_it_is_fenced_also_after_a_restart():
    model = Model(2)
    model.submit("a")
    model.settle()
    model.lose(0)
    model.settle()
    model.restart()
    model.settle()
    assert "sure to have stopped" in model["a"].reason
    model.fence()
    model.settle()
    assert (state_of(model["a"]), model["a"].attempt, model["a"].restarts) == ("running", 2, 1)
    model.join(0)
    model.lose(1)
    model.settle()
    assert not model["a"].ended
    model.fence()
    assert state_of(model["a"]) == "failed"


def test_a_late_worker_that_cannot_take_the_project_is_done_without():
    model = Model(1)
    model.submit("a")
    model.settle()
    model.join(1)
    model.report(task(1), failure="No room.")
    assert counts(model) == {"a": 1}
    model.join(1)
    assert counts(model) == {"a": 2}


def test_such_a_worker_is_not_kept_from_other_jobs():
    model = Model(2)
    model.submit("a", 2, 2)
    model.settle()
    model.join(1)
    model.report(task(1), failure="No room.")
    model.submit("b", 1, 1)
    assert counts(model) == {"a": 1, "b": 1}
    model.exit(task(1))
    model.exit(task(0), 137, "was killed")
    assert counts(model) == {"a": 2}


def test_only_a_job_that_has_ended_is_deleted():
    model = Model()
    model.submit("a")
    with pytest.raises(FailedPreconditionError):
        model.scheduler.delete("a")
    model.cancel("a")
    model.perform(model.scheduler.delete("a"))
    assert not model.disk


def layout(model):
    return [(node.first_rank, node.ranks, node.world_size) for node in model.nodes()]


def test_ranks_take_the_fewest_workers_and_those_of_one_machine_make_one_node():
    model = Model()
    for index, (gpus, machine) in enumerate([(0, "a"), (1, "b"), (2, "c"), (2, "b"), (1, "d")]):
        model.join(index, cpus=8, gpus=gpus, machine=machine)
    model.submit_ranks("too many", 7, 7)
    assert model["too many"].reason == "Its ranks need 7 GPUs, and the cluster has 6."
    model.submit_ranks("a", 2, 5)
    assert model.settle() == {"a": [1, 2, 3]}
    assert layout(model) == [(0, 2, 5), (2, 3, 5)]
    assert [list(node.gpus) for node in model.nodes()] == [["2.0", "2.1"], ["3.0", "3.1", "1.0"]]
    assert {node.master_port for node in model.nodes()} == {3}


def test_ranks_wait_for_their_whole_share_and_are_never_robbed():
    model = Model(4)
    model.submit("elastic", most=3)
    model.settle()
    model.submit_ranks("ranks", 1, 3, priority=1)
    assert counts(model) == {"elastic": 1, "ranks": 3}
    model.submit("urgent", priority=2)
    assert counts(model) == {"elastic": 1, "ranks": 3}
    assert "its ranks cannot shrink" in model["urgent"].reason


def test_the_first_cause_wins_over_an_earlier_echo_and_uses_one_restart():
    model = Model(3)
    model.submit_ranks("a", 3, 3)
    for restarts in (0, 1):
        model.settle()
        assert [node.restarts for node in model.nodes()] == [restarts] * 3
        model.fail(task(0), "Echo.", time=1, echo=True)
        model.fail(task(2), "Later.", time=3)
        model.fail(task(1), "Cause.", time=2)
        assert model["a"].reason.startswith("Cause. ")
    model.settle()
    assert (state_of(model["a"]), model["a"].exit_code) == ("failed", 1)


def test_ranks_start_again_on_those_that_are_left_once_every_lost_node_is_fenced():
    model = Model(4)
    model.submit_ranks("a", 2, 4)
    model.settle()
    model.lose(0)
    model.lose(2)
    for _ in range(2):
        model.settle()
        assert "sure to have stopped" in model["a"].reason
        model.fence()
    assert model.settle() == {"a": [1, 3]}
    assert (layout(model), model["a"].restarts) == ([(0, 1, 2), (1, 1, 2)], 1)


def test_a_node_that_is_lost_after_its_ranks_have_succeeded_fails_nothing():
    model = Model(2)
    model.submit_ranks("a", 2, 2)
    model.settle()
    model.exit(task(1))
    model.lose(1)
    model.exit(task(0))
    model.settle()
    assert (state_of(model["a"]), model["a"].restarts) == ("succeeded", 0)


def mixed():
    model = Model()
    for index in range(4):
        model.join(index, gpus=int(index < 2))
    return model


@pytest.mark.parametrize("most", [0, 2, 3])
def test_urgent_ranks_get_a_worker_that_has_a_gpu(most):
    model = mixed()
    model.submit("elastic", most=most)
    model.settle()
    model.submit_ranks("ranks", 1, 1, priority=1)
    owned = model.settle()
    assert (owned["ranks"], len(owned["elastic"])) == ([1], most or 3)


def test_ranks_that_wait_for_gpus_keep_no_other_worker_idle():
    model = mixed()
    model.submit_ranks("first", 2, 2)
    model.submit_ranks("second", 2, 2)
    model.submit("ordinary")
    assert model.settle() == {"first": [0, 1], "ordinary": [2, 3]}
    assert "other jobs cannot spare them" in model["second"].reason


def test_ranks_that_had_gpus_never_start_again_without():
    model = Model(1)
    model.join(1, gpus=4)
    model.submit_ranks("a", 1, 4)
    model.settle()
    model.lose(1)
    model.fence()
    assert not model.settle()
    assert model["a"].reason == "Its ranks need 1 GPU, and the cluster has 0."


def test_no_two_ranks_get_one_gpu():
    model = Model()
    for index in range(2):
        model.join(index, gpus=1, machine="same", names=["0"])
    model.submit_ranks("a", 2, 2)
    model.submit_ranks("b", 1, 2)
    model.settle()
    assert state_of(model["a"]) == "failed" and "offer the same one" in model["a"].reason
    assert layout(model) == [(0, 1, 1)]


def happen(model, rng, gpus):
    jobs, index = list(model.scheduler.records), rng.randrange(6)
    claim, known = model.claims.get(task(index)), model.tasks.get(task(index))
    match rng.randrange(16):
        case 0:
            least, id = rng.randint(1, 4), f"j{len(jobs)}"
            submit = rng.choice([model.submit, model.submit, model.submit_ranks])
            submit(id, least, rng.choice([0, least, least + 1]), rng.randrange(3), 2)
            model.rigid |= {id} if rng.random() < 0.3 else set()
        case 1 if jobs and rng.random() < 0.5:
            model.cancel(rng.choice(jobs))
        case 2 if known and known.alive and rng.random() < 0.5:
            model.lose(index)
        case 2 | 3 if not (known and known.alive) or rng.random() < 0.1:
            model.join(index, rng.randint(1, 2), rng.randint(0, gpus), rng.choice("abcd"))
        case 4 if claim and claim.node.ranks and known.incarnation in model.scripts:
            if rng.random() < 0.5:
                model.fail(task(index), "It failed.", echo=rng.random() < 0.5)
            else:
                model.exit(task(index))
        case 4 if claim and known.incarnation in model.scripts:
            model.exit(task(index), *rng.choice([(0, ""), (1, ""), (137, "was killed")]))
        case 5 if model.fences:
            model.fence()
        case 6 if rng.random() < 0.3:
            model.restart()
        case _:
            model.answer(task(index))


@pytest.mark.parametrize("seed", range(40))
def test_in_any_order_of_events_it_keeps_its_rules_and_every_job_ends(seed):
    model, rng = Model(3), random.Random(seed)
    for _ in range(250):
        model.resting = seed % 4 > 1 and rng.random() < 0.7
        happen(model, rng, gpus=seed % 2 * 2)
    model.resting = False
    model.catch_up()
    for index in range(6):
        if seed % 2 or not getattr(model.tasks.get(task(index)), "alive", False):
            model.join(index, gpus=seed % 2 * (index > 1))
    while model.scheduler.workers_wanted:
        while model.fences:
            model.fence()
        owned = model.settle()
        hosts = [name for name, c in model.claims.items() if c and c.script == Claim.SCRIPT_RUN]
        hosts = [name for name in hosts if not model.has_exited(name)]
        assert hosts or not model.scheduler.workers_wanted, "jobs wait, and none runs"
        if sum(map(len, owned.values())) < 6:
            elastic = [id for id in owned if not model[id].spec.min_ranks]
            assert all(len(owned[id]) >= model[id].spec.max_workers > 0 for id in elastic)
        if hosts:
            model.exit(rng.choice(hosts))
    assert not model.settle()


def test_reports_that_come_together_are_stored_together():
    model = Model(3)
    model.submit("a")
    claims = [*(claim.id for claim in model.claims.values()), 999]
    reports = [ClaimReport(of=ClaimRequest(job="a", claim=id), ready=True) for id in claims]
    for report in reports:
        model.scheduler.report(report)
    actions = model.scheduler.catch_up(2.0)
    model.perform(actions)
    assert sum(isinstance(action, StoreJobs) for action in actions) == 1
    assert state_of(model["a"]) == "running"


def test_a_worker_that_is_lost_has_no_claim_even_before_the_next_round():
    model = Model(2)
    model.submit("a")
    model.settle()
    model.resting, of = True, ClaimRequest(job="a", claim=model.claims[task(0)].id)
    model.lose(0)
    model.scheduler.report(ClaimReport(of=of, exit={"code": 0}))
    model.join(0)
    with pytest.raises(FailedPreconditionError):
        model.scheduler.holding(of)
    model.perform(model.scheduler.catch_up(2.0))
    assert model["a"].reason.startswith("Its script was lost with /job:worker/task:0 (it died).")
    assert len(model.fences) == 1


def test_a_job_that_loses_a_worker_before_it_begins_takes_another_or_waits_again():
    model = Model(3)
    model.submit("a", 2, 2)
    model.lose(1)
    assert (model["a"].attempt, model.claims[task(2)].job.id) == (1, "a")
    model.lose(2)
    assert not model.settle()
    assert model["a"].reason == "It needs 2 workers, and the cluster has 1."


def test_a_queued_job_is_not_stored_again_for_each_join():
    model = Model()
    model.submit("a", 3)
    stored = dict(model.disk)
    model.join(0)
    assert (model.disk, model["a"].reason) == (stored, "It needs 3 workers, and the cluster has 1.")


@pytest.mark.parametrize("end", ["exit", "fail", "lose"])
def test_the_end_of_all_nodes_at_once_takes_work_in_proportion(end):
    def lines(count):
        model = Model()
        model.resting = True
        for index in range(count):
            model.join(index)
        model.submit_ranks("a", count, count)
        for name in list(model.claims):
            model.answer(name)
        model.perform(model.scheduler.catch_up(2.0))
        for index in range(count):
            given = {"exit": [task(index)], "fail": [task(index), "It failed."], "lose": [index]}
            getattr(model, end)(*given[end])
        spent = lines_run(lambda: model.scheduler.catch_up(2.0))
        assert model["a"].phase != JobRecord.PHASE_RUNNING
        return spent

    assert lines(200) < 5 * lines(50)


def test_a_round_grows_with_the_sum_of_jobs_and_workers():
    def calls(count):
        live = [
            TaskInfo(
                task(n), "w:1", devices=(f"{task(n)}/device:{kind}:0",), incarnation=n, alive=True
            )
            for n, kind in enumerate(["CPU", "GPU"] * count)
        ]
        specs = (JobSpec(min_workers=1, max_workers=1, min_ranks=n % 2) for n in range(4 * count))
        jobs = [JobRecord(id=str(n), spec=spec) for n, spec in enumerate(specs)]
        with cProfile.Profile() as profile:
            granted = list(Allocation(jobs, live).grants())
        assert len(granted) == len(live)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(80) < 5 * calls(20)
