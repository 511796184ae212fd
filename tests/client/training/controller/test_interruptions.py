"""Ctrl-C and caught exceptions, at the moments when they could do harm."""

import inspect
import itertools
import sys

import pytest
import torch

import opmesh as om
from opmesh._functions.calls import Call
from tests.client.training.oracle import (
    assert_in_step,
    assert_same_model,
    batches,
    loss_of,
    network,
    step,
    train_here,
)
from tests.support import split_cpu

DATA = batches(6, 5, 4)


@pytest.fixture
def strategy(fresh):
    split_cpu(3)
    return om.MirroredStrategy()


def replicated(strategy, width=8):
    model = network(width)
    objects = (model, torch.optim.SGD(model.parameters(), lr=0.01))
    return objects, strategy.replicate(*objects)


def fail(strategy):
    with pytest.raises(ZeroDivisionError):
        strategy.reduce(strategy.run(lambda: 1 / 0))


@pytest.mark.parametrize("called", [1, 2])
@pytest.mark.parametrize("reconfiguration", [False, True])
def test_ctrl_c_between_the_replicas_calls_does_no_harm(
    strategy, monkeypatch, reconfiguration, called
):
    submit, count = Call.submit, itertools.count(1)

    def submit_and_interrupt(call):
        submit(call)
        if next(count) == called:
            raise KeyboardInterrupt

    log = strategy.replicate([])
    if reconfiguration:
        fail(strategy)
    monkeypatch.setattr(Call, "submit", submit_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        strategy.run(list.append, log, 1)
    strategy.run(list.append, log, 2)
    assert strategy.run(list, log).values == [[2] if reconfiguration else [1, 2]] * 3


def interrupted(work, at):
    """Runs it with Ctrl-C as the `at`-th function of opmesh's begins. False if it ends first."""
    entered = itertools.count(1)

    def trace(frame, event, _):
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        cleans_up = code.co_flags & inspect.CO_GENERATOR or code.co_name in ("__del__", "__exit__")
        if module.startswith("opmesh") and not cleans_up and next(entered) == at:
            raise KeyboardInterrupt

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(outer)
    return False


def test_ctrl_c_anywhere_in_a_run_loses_no_result_and_applies_it_whole_or_not_at_all(fresh):
    def count(seen, number):
        seen.append(number)
        return number

    split_cpu(2)
    assignment = om.xla.DeviceAssignment.build(om.xla.Topology(om.list_devices()))
    strategy = om.XLAStrategy(assignment, steps_per_run=3)
    seen = strategy.replicate([])
    for at in itertools.count(1):
        strategy.reduce(strategy.run(lambda seen: seen.clear() or 0, seen))
        held = [strategy.run(count, seen, number) for number in range(2)]
        if not interrupted(lambda: strategy.run(count, seen, 2), at):
            break
        assert [result.values for result in held] == [[0, 0], [1, 1]], at
        assert strategy.run(list, seen).values in ([[0, 1]] * 2, [[0, 1, 2]] * 2), at
    assert at > 100


def test_a_backward_pass_that_the_step_has_caught_does_not_spoil_the_next(strategy):
    def second_try(model, opt, batch):
        hook = model[0].weight.register_hook(lambda _: 1 / 0)
        try:
            step(model, opt, batch)
        except ZeroDivisionError:
            hook.remove()
            step(model, opt, batch)

    objects, handles = replicated(strategy)
    for batch in strategy.distribute(DATA):
        strategy.run(second_try, *handles, batch)
    (expected, _), _ = train_here(step, objects, DATA)
    assert_same_model(om.fetch(handles[0]), expected)
    assert_in_step(strategy, handles[0])


def test_a_step_that_catches_every_exception_does_not_go_on_from_a_stopped_run(strategy, tmp_path):
    def careless(model, batch):
        if om.replica_context().replica_id == 1:
            raise KeyError("the only cause")
        try:
            loss_of(model, batch).backward()
        except Exception:
            (tmp_path / "went on").touch()

    _, (model, _) = replicated(strategy)
    (batch,) = strategy.distribute(DATA[:1])
    with pytest.raises(KeyError, match="the only cause"):
        strategy.reduce(strategy.run(careless, model, batch))
    assert not list(tmp_path.iterdir())
