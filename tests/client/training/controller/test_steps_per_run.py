"""Several runs in one call. The logic is the same on any device, so CPUs stand in for XLA's."""

import pytest
import torch

import opmesh as om
from opmesh._functions.calls import Call
from opmesh._session.lane import Lane
from tests.client.training.oracle import assert_same_model, batches, network, step, train_here
from tests.support import W0, W1, eventually, full, metric


@pytest.fixture
def strategy(cluster):
    return on_cpus(3)


def on_cpus(steps):
    topology = om.xla.Topology([full(W0), full(W1)])
    return om.XLAStrategy(om.xla.DeviceAssignment.build(topology), steps_per_run=steps)


def calls(cluster):
    return metric(cluster, W1, "opmesh_call_duration_seconds_count")


def note(path, number):
    with open(path, "a") as file:
        file.write(str(number) if om.replica_context().replica_id else "")


def test_runs_share_calls_and_keep_their_own_results_and_weights(cluster, strategy, no_notices):
    model, data = network(), batches(6, 5, 1, 2, 7, 3, 4)
    objects = (model, torch.optim.AdamW(model.parameters()))
    handles, before = strategy.replicate(*objects), calls(cluster)
    results = [strategy.run(step, *handles, batch) for batch in strategy.distribute(data)]
    ours = [strategy.reduce(result, "mean") for result in results]
    assert calls(cluster) - before == 3
    (expected, _), losses = train_here(step, objects, data)
    torch.testing.assert_close(ours, losses)
    assert_same_model(om.fetch(handles[0]), expected)


def test_more_steps_than_the_usual_window_are_one_call(cluster, no_notices):
    strategy = on_cpus(70)
    count, before = strategy.replicate(torch.zeros(())), calls(cluster)
    results = [strategy.run(lambda count: count.add_(1), count) for _ in range(70)]
    assert [result.values[1].item() for result in results] == list(range(1, 71))
    assert calls(cluster) - before == 1


@pytest.mark.parametrize("use", ["wait", "barrier", "other", "save", "close"])
def test_what_is_held_is_sent_by_any_other_use(strategy, tmp_path, use):
    path = tmp_path / "notes"
    for number in range(5):
        strategy.run(note, path, number)
    eventually(lambda: path.exists() and path.read_text() == "012")
    {
        "wait": om.async_wait,
        "barrier": strategy.barrier,
        "other": lambda: strategy.run(int),
        "save": lambda: om.save(tmp_path / "saved", {}),
        "close": om.reset,
    }[use]()
    eventually(lambda: path.read_text() == "01234")


def test_a_remote_argument_is_read_as_of_its_place(strategy):
    x, results = om.to(torch.zeros(()), W0), []
    for _ in range(2):
        results.append(strategy.run(float, x))
        x.add_(1)
    assert [result.values for result in results] == [[0, 0], [1, 1]]


def test_an_earlier_result_is_read_as_of_its_place(strategy):
    earlier = strategy.run(torch.zeros, ())
    later = strategy.run(float, earlier)
    earlier.values[0].add_(1)
    assert later.values == [0, 0]


def test_a_failure_on_one_replica_belongs_to_its_own_step(strategy):
    def fragile(seen, number):
        seen.append(number)
        if (number, om.replica_context().replica_id) == (1, 1):
            raise KeyError("bad step")
        return number

    seen = strategy.replicate([])
    results = [strategy.run(fragile, seen, number) for number in range(4)]
    assert results[0].values == [0, 0]
    with pytest.raises(KeyError, match="bad step") as raised:
        strategy.barrier()
    raised.match("2 runs queued behind it were skipped")
    assert strategy.run(fragile, seen, 4).values == [4, 4]
    assert om.fetch(seen) == [0, 4]


@pytest.mark.parametrize("at", [0, 2])
def test_a_replica_that_finishes_a_step_too_soon_hangs_nobody(strategy, monkeypatch, at):
    def unequal(model, number):
        model(torch.ones(4, dtype=torch.double)).sum().backward()
        if om.replica_context().replica_id and number == at:
            om.replica_context().all_reduce(1)

    monkeypatch.setattr("opmesh._training.controller.watchdog._SUSPICION_SECONDS", 0.1)
    model = strategy.replicate(network())
    for number in range(3):
        strategy.run(unequal, model, number)
    with pytest.raises(om.errors.InvalidArgumentError, match="took different ways"):
        strategy.barrier()


def test_a_notice_about_a_replica_that_was_only_slow_counts_no_failure(
    cluster, strategy, no_notices
):
    def failures():
        return metric(cluster, W1, "opmesh_collective_failures_total")

    assert strategy.run(int).values == [0, 0]
    before, called = failures(), calls(cluster)
    strategy._controller._calls.fail_extra_collectives()
    eventually(lambda: calls(cluster) > called)
    assert strategy.run(int).values == [0, 0]
    assert failures() == before


def test_under_autocast_each_step_sees_the_last_ones_update(strategy):
    def grow(layer):
        out = layer(torch.ones(1)).item()
        layer.weight.data += 1
        return out

    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    layer = strategy.replicate(layer)
    with torch.autocast("cpu"):
        results = [strategy.run(grow, layer) for _ in range(3)]
    assert [result.values[0] for result in results] == [0, 1, 2]


def test_a_step_that_turns_off_gradients_leaves_them_on_for_the_next(strategy):
    def careless():
        enabled = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        return enabled

    results = [strategy.run(careless) for _ in range(3)]
    assert [result.values for result in results] == [[True, True]] * 3


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (lambda: torch.ones(1, device="meta"), "meta device"),
        (lambda: torch.ones(2 << 20).to_mkldnn(), "mkldnn"),
    ],
    ids=["small", "large"],
)
def test_a_result_that_cannot_be_sent_fails_its_own_step(strategy, bad, words):
    def count(seen, number):
        seen.append(number)
        return bad() if number == 1 else torch.ones(1)

    seen = strategy.replicate([])
    results = [strategy.run(count, seen, number) for number in range(3)]
    assert strategy.reduce(results[0]) == 2
    with pytest.raises(om.errors.UnimplementedError, match=rf"{words}.*1 run queued"):
        strategy.barrier()
    assert om.fetch(seen) == [0]


@pytest.mark.parametrize("called", [1, 2])
def test_ctrl_c_as_a_call_leaves_keeps_the_results_of_the_held_runs(strategy, monkeypatch, called):
    submit, made = Call.submit, []

    def submit_and_interrupt(call):
        submit(call)
        made.append(call)
        if len(made) == called:
            if called == 2:
                call.settled.wait()  # Too far on to be stopped or undone.
            raise KeyboardInterrupt

    def count(seen, number):
        seen.append(number)
        return number

    seen = strategy.replicate([])
    results = [strategy.run(count, seen, number) for number in range(2)]
    monkeypatch.setattr(Call, "submit", submit_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        strategy.run(count, seen, 2)
    assert [result.values for result in results] == [[0, 0], [1, 1]]
    assert om.fetch(seen) == [0, 1, 2]


def test_ctrl_c_just_as_a_call_is_queued_does_not_cancel_it(strategy, monkeypatch):
    add, cancel, cancelled = Lane.add, Call.cancel, []

    def add_and_interrupt(lane, item, *rest, **options):
        position = add(lane, item, *rest, **options)
        if item.HasField("call") and lane.device.name == full(W1):
            monkeypatch.setattr(Lane, "add", add)
            raise KeyboardInterrupt
        return position

    def note_cancel(call, error):
        cancelled.append(call.name)
        return cancel(call, error)

    def count(seen, number):
        seen.append(number)
        return number

    seen = strategy.replicate([])
    results = [strategy.run(count, seen, number) for number in range(2)]
    monkeypatch.setattr(Lane, "add", add_and_interrupt)
    monkeypatch.setattr(Call, "cancel", note_cancel)
    with pytest.raises(KeyboardInterrupt):
        strategy.run(count, seen, 2)
    assert not cancelled  # That would drop its answer, and could tear an optimizer's step.
    assert [result.values for result in results] == [[0, 0], [1, 1]]
    assert om.fetch(seen) == [0, 1, 2]
