"""Float16 gradients overflow at the scale at which one process's do."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import opmesh as om
from tests.client.training.oracle import assert_in_step, assert_same_model, network, train_here

pytestmark = pytest.mark.slow


def rows(count):
    """They pull one way, so that the batch's gradient is much larger than a share's."""
    x = torch.rand(count, 4, generator=torch.Generator().manual_seed(count)) + 1
    return x, torch.zeros(count, dtype=torch.long)


def plain(model, x, y):
    with torch.autocast("cpu", torch.float16):
        return F.cross_entropy(model(x), y)


def tied(model, x, y):
    """The gradient of the term in float32 may be as large as it likes."""
    return plain(model, x, y) + 50 * model[0].weight.sum()


def cast_twice(model, x, y):
    return plain(model, x, y) + plain(model, x * 0.9, y)


def hidden(model, x, y):
    with torch.autocast("cpu", torch.float16):
        return F.cross_entropy(checkpoint(model, x.clone().requires_grad_(), use_reentrant=True), y)


def half_loss(model, x, y):
    with torch.autocast("cpu", torch.float16):
        return (model(x) / 64).mean()


def divided_in_float32(model, x, y):
    with torch.autocast("cpu", torch.float16):
        return (model(x) / 64).sum().float() / len(x)


def is_finite(loss_of, model, scaler, scale, passes, batch):
    model.zero_grad()
    for _ in range(passes - 1):
        with om.replica_context().no_sync():
            (loss_of(model, *batch) * torch.tensor(scale)).backward()
    (loss_of(model, *batch) * torch.tensor(scale / passes)).backward()
    return all(each.grad.isfinite().all() for each in model.parameters())


@pytest.mark.parametrize(
    ("loss_of", "passes", "count"),
    [
        (plain, 1, 12),
        (plain, 1, 2),
        (plain, 3, 11),
        (tied, 1, 12),
        (cast_twice, 1, 12),
        (hidden, 1, 12),
        (half_loss, 1, 12),
        (divided_in_float32, 1, 12),
    ],
)
def test_the_least_scale_that_overflows_is_that_of_one_process(strategy, loss_of, passes, count):
    net, batch, low, high = network().float(), rows(count), 1.0, 2.0**30
    while high > 1.01 * low:
        middle = (low * high) ** 0.5
        fits = is_finite(loss_of, copy.deepcopy(net), None, middle, passes, batch)
        low, high = (middle, high) if fits else (low, middle)
    assert high < 2.0**29
    objects = strategy.replicate(net, torch.amp.GradScaler("cpu"))
    [batch] = strategy.distribute([batch])
    for scale, fits in ((1.01 * high, False), (0.99 * low, True), (1.01 * high, False)):
        found = strategy.run(is_finite, loss_of, *objects, scale, passes, batch)
        assert set(found.values) == {fits}


def test_a_scaler_skips_the_steps_that_it_skips_in_one_process(strategy):
    def step(model, opt, scaler, batch):
        opt.zero_grad()
        scaler.scale(plain(model, *batch)).backward()
        scaler.step(opt)
        scaler.update()
        return scaler.get_scale()

    net, data = network().float(), [rows(count) for count in range(9, 21)]
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=2)
    objects = net, torch.optim.SGD(net.parameters(), lr=0.01), scaler
    (expected, *_), scales = train_here(step, objects, data)
    handles = strategy.replicate(*objects)
    results = [strategy.run(step, *handles, batch) for batch in strategy.distribute(data)]
    assert [result.values for result in results] == [[scale] * 3 for scale in scales]
    assert_same_model(om.fetch(handles[0]), expected, rtol=1e-3, atol=1e-4)
    assert_in_step(strategy, handles[0])


def test_a_replica_of_no_weight_takes_part_in_finding_an_overflow(strategy):
    def weightless(model, x, y):
        context = om.replica_context()
        context.set_weight(len(x) * (context.replica_id != 1))
        return plain(model, x, y)

    objects = strategy.replicate(network().float(), torch.amp.GradScaler("cpu"))
    [batch] = strategy.distribute([rows(12)])
    found = [
        set(strategy.run(is_finite, weightless, *objects, 2 ** (power / 4), 2, batch).values)
        for power in range(56, 76)
    ]
    assert found == [{True}] * found.count({True}) + [{False}] * found.count({False})
    assert found[0] != found[-1]
