"""The usual mistakes of a newcomer, each of which gets a message that says what to do."""

import functools
import threading
import types

import pytest
import torch
from torch import nn

import opmesh as om
from tests.support import W0, W1

LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("mistake", "error", "advice"),
    [
        (lambda: om.place([], W0).append(1), AttributeError, "Pass it to an om.function"),
        (lambda: om.create([], device=W0), TypeError, "use om.place"),
        (lambda: om.function(int).submit().item(), AttributeError, r"result\(\) waits"),
        (lambda: om.wait(om.function(int).submit()), TypeError, "a list of futures"),
        (lambda: om.remote_call(int, target=W0, timeout="3"), TypeError, "number of seconds"),
        (lambda: om.wait_for_workers("2"), TypeError, "count must be an int"),
        (lambda: om.local_cluster(), om.errors.FailedPreconditionError, r"first call close\(\)"),
        (lambda: om.to(torch.ones(1), W0).to(W1), om.errors.InvalidArgumentError, "Use om.to"),
    ],
)
def test_the_message_says_what_to_do(cluster, mistake, error, advice):
    with pytest.raises(error, match=advice):
        mistake()


@pytest.mark.skipif(torch.cuda.is_available(), reason="this process has a GPU to move it to")
@pytest.mark.parametrize(
    "move",
    [
        lambda model: model.cuda(),
        lambda model: model.to("cuda"),
        lambda model: model.weight.to(device=torch.device("cuda:0")),
    ],
)
def test_moving_a_remote_tensor_to_cuda_points_to_om_to(cluster, move):
    with pytest.raises(om.errors.InvalidArgumentError, match=r"cuda.*Use om.to\(x, name\)"):
        move(om.to(nn.Linear(1, 1), W0))


class Trainer:
    def __init__(self):
        self.sinks = {"log": threading.Lock()}

    def step(self):
        pass


def test_what_cannot_be_pickled_is_named(cluster):
    settings = types.SimpleNamespace(hooks=[len, (i for i in [1])])

    def helper():
        return LOCK

    for function, arguments, name in [
        (lambda: LOCK, (), "LOCK"),
        (functools.partial(lambda: helper()), (), "LOCK"),
        (lambda: settings, (), "settings.hooks[1]"),
        (Trainer().step, (), "self.sinks['log']"),
        (id, (Trainer(),), "Trainer.sinks['log']"),
    ]:
        with pytest.raises(om.errors.InvalidArgumentError) as raised:
            om.remote_call(function, *arguments, target=W0)
        assert f"because `{name}` cannot be pickled" in raised.value.message


def test_a_function_cannot_capture_the_connection(cluster):
    connection = om.connect()
    with pytest.raises(om.errors.InvalidArgumentError, match="connected already"):
        om.remote_call(lambda: connection.address, target=W0)
