"""A scheduled function whose worker is lost, at each moment at which it matters."""

import functools
import threading
from unittest import mock

import pytest
import torch

import opmesh as om
from opmesh._parameter_server import server_calls
from opmesh._parameter_server.scheduled_call import SchedulerWorker
from opmesh._parameter_server.server_shard import ServerShard
from opmesh._parameter_server.working_copy import WorkingCopy
from opmesh_runtime.base.errors import UnavailableError
from tests.client.parameter_server.training import PS0, PS1, WORKERS, Tally
from tests.client.training.oracle import assert_same_model, batches, network, step
from tests.stopping import kill_own_worker
from tests.support import eventually, full

MOMENTS = ["assigned", "half a step", "one step", "two steps", "half the end", "the end"]


def objects():
    model = network()
    opt = torch.optim.Adam(model.parameters(), 0.1)
    tally = Tally()
    tally.total, tally.sums = 0.0, [torch.zeros(9), torch.zeros(9)]
    return model, opt, torch.optim.lr_scheduler.StepLR(opt, 1, 0.5), tally


def train(model, opt, schedule, tally, variables, batch, reach=lambda moment: None):
    for variable in variables:
        variable.assign_add(1)
    reach("assigned")
    reach("half a step")
    first = step(model, opt, batch)
    reach("one step")
    schedule.step()
    second = step(model, opt, batch)
    for variable in variables:
        variable.assign_add(10)
    reach("two steps")
    tally.steps += 1
    tally.total += float(first + second)
    for each in tally.sums:
        each += 1
    reach("half the end")
    reach("the end")
    return float(first), float(second)


def lose_worker_at(moment, folder, lose):
    """The first worker to reach the moment is lost there, or at the next write to one server."""

    def only_one_server(ask, request, leave):
        if request.method is ServerShard.update and request.server == full(PS1):
            eventually((folder / "half").exists)
            lose()
        answer = ask(request, leave)
        (folder / "half").touch()
        return answer

    def reach(here):
        if here != moment or (folder / "reached").exists():
            return
        (folder / "reached").touch()
        if moment.startswith("half"):
            ask = functools.partial(only_one_server, server_calls._call_server)
            mock.patch.object(server_calls, "_call_server", ask).start()
        elif moment == "the end":
            finish = WorkingCopy.finish
            mock.patch.object(WorkingCopy, "finish", lambda *args: (finish(*args), lose())).start()
        else:
            lose()

    return reach


def check(strategy, scheduler, reach):
    data, local = batches(5, 6), objects()
    handles = strategy.replicate(*local)
    with om.device(PS1):
        variables = [strategy.variable(0), om.Variable(0)]
    assert handles[0]._state.skeleton.address.servers == (full(PS0), full(PS1))
    for batch in data:
        losses = scheduler.schedule(train, *handles, variables, batch, reach).result()
        assert losses == pytest.approx(train(*local, [], batch))
    model, opt, schedule, tally = om.fetch(handles)
    assert_same_model(model, local[0])
    assert_same_model(opt, local[1], rtol=1e-6, atol=1e-10)
    assert [variable.item() for variable in variables] == [22, 22]
    assert (schedule.last_epoch, tally.steps) == (2, 2)
    assert tally.total == pytest.approx(local[3].total)
    assert [each.tolist() for each in tally.sums] == [[2] * 9] * 2


@pytest.mark.parametrize("plain", [False, True])
def test_a_worker_that_was_given_up_writes_nothing(strategy, scheduler, tmp_path, plain):
    """Only the client gives it up, so its own links to the servers still work."""

    def add(variable):
        if (tmp_path / "waiting").exists():
            return variable.assign_add(1).item()
        (tmp_path / "waiting").touch()
        eventually((tmp_path / "go on").exists)
        with pytest.raises(om.errors.CancelledError, match="given up for lost"):
            variable.assign_add(1)
        (tmp_path / "refused").touch()

    def attempt(worker, *args):
        if first:
            return real(worker, *args)
        first.append(worker)
        thread = threading.Thread(target=real, args=(worker, *args))
        thread.start()
        threads.append(thread)
        eventually((tmp_path / "waiting").exists)
        worker.__class__ = type("Lost", (SchedulerWorker,), {"lost": True, "available": False})
        return UnavailableError("It is lost.")

    real, first, threads = SchedulerWorker.attempt, [], []
    with om.device(PS1):
        variable = om.Variable(0) if plain else strategy.variable(0)
    with mock.patch.object(SchedulerWorker, "attempt", attempt):
        assert [scheduler.schedule(add, variable).result() for _ in range(2)] == [1, 2]
    (tmp_path / "go on").touch()
    threads[0].join()
    assert variable.item() == 2 and (tmp_path / "refused").exists()


@pytest.mark.parametrize(
    "moment",
    [m if m == "half a step" else pytest.param(m, marks=pytest.mark.slow) for m in MOMENTS],
)
def test_a_killed_worker_leaves_the_result_of_one_process(
    processes, strategy, scheduler, tmp_path, moment
):
    def die():
        kill_own_worker()

    if len(alive := [task for task in WORKERS if om.check_alive(task)]) < 2:
        processes.restart(next(task for task in WORKERS if task not in alive))
    check(strategy, scheduler, lose_worker_at(moment, tmp_path, die))
    assert scheduler._dispatcher._attempts._calls == set() and (tmp_path / "reached").exists()
