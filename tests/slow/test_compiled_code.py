"""What has been compiled in the client is compiled on the worker, and once."""

import os
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import opmesh as om
from tests.client.training.oracle import assert_same_model, batches, network, step, train_here
from tests.support import W0, W1

pytestmark = pytest.mark.slow


class Probe(nn.Module):
    def forward(self, x):
        return F.relu(x) + torch.compiler.is_compiling()


def in_place(model):
    model.compile(backend="eager", fullgraph=True)
    return model


def its_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def wrapped(model):
    return torch.compile(model, backend="eager", dynamic=True)


@pytest.mark.parametrize("compile_it", [in_place, its_forward, wrapped])
def test_a_model_stays_compiled(cluster, compile_it):
    def run(model):
        return model(torch.zeros(1)).item()

    placed = om.place(compile_it(Probe()), W0)
    assert om.function(run)(placed) == run(om.fetch(placed)) == 1
    strategy = om.MirroredStrategy([W0, W1])
    assert list(strategy.run(run, strategy.replicate(compile_it(Probe()))).values) == [1, 1]


def test_the_options_travel(cluster):
    def breaks(x):
        torch._dynamo.graph_break()
        return x

    with pytest.raises(Exception, match="graph_break"):
        om.remote_call(torch.compile(breaks, fullgraph=True, mode="max-autotune"), 1, target=W0)


def test_a_compiled_step_trains_as_in_one_process(cluster):
    model, data = network(), batches(6, 6)
    objects = (model, torch.optim.SGD(model.parameters(), lr=0.1))
    strategy, compiled = om.MirroredStrategy([W0, W1]), torch.compile(step, backend="aot_eager")
    handles = strategy.replicate(*objects)
    for batch in strategy.distribute(data):
        strategy.run(compiled, *handles, batch)
    assert_same_model(om.fetch(handles[0]), train_here(step, objects, data)[0][0])


def test_a_change_in_what_a_step_has_captured_is_seen_without_compiling_again(cluster, tmp_path):
    config = types.SimpleNamespace(scale=torch.ones(1), step=0)

    def counting(graph, inputs):
        with open(tmp_path / str(os.getpid()), "a") as file:
            file.write(".")
        return graph

    strategy = om.MirroredStrategy([W0, W1])
    model = strategy.replicate(Probe())

    @torch.compile(backend=counting, fullgraph=True)
    def scaled(model):
        return model(config.scale) * config.scale

    for config.step in range(1, 5):
        config.scale.fill_(config.step)
        assert (
            strategy.reduce(strategy.run(scaled, model), "mean") == (config.step + 1) * config.step
        )
    assert [path.read_text() for path in tmp_path.iterdir()] == [".", "."]
