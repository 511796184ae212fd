"""A client's process on a worker dies, or is ended, while the worker lives on."""

import atexit
import contextlib
import ctypes
import os
import re
import signal
import subprocess

import grpc
import psutil
import pytest
import torch

import opmesh as om
from opmesh_protos.v1 import worker_pb2, worker_pb2_grpc
from opmesh_runtime.membership.view import crash_reason
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.transport import route
from tests.client.training import oracle
from tests.coordinator.harness import gone
from tests.stopping import worker_pid
from tests.support import W0, W1, eventually


def segfault():
    ctypes.string_at(0)


def crash(function=segfault, task=W0):
    with pytest.raises(om.errors.UnavailableError) as raised:
        om.remote_call(function, target=task)
    assert raised.value.task == task
    return raised.value


def test_the_error_has_the_signal_the_memory_and_the_last_output(cluster):
    def load_the_data():
        hoard = torch.ones(400 << 20, dtype=torch.uint8)
        print("about to read", end="")
        os.write(2, b"libfoo: bad \x1b[2Jpointer \xff\n")
        ctypes.string_at(hoard.numel() * 0)

    error = crash(load_the_data)
    assert re.search(r"signal 11 \(SIGSEGV.* while running .*load_the_data", error.message)
    assert 400 < int(re.search(r"held up to (\d+) MiB", error.message)[1]) < 1200
    output = error.message.partition("Its last output:\n")[2]
    assert "about to read" in output and "libfoo: bad  [2Jpointer" in output
    assert re.search(r'test_crashes.py", line \d+ in load_the_data', output)
    assert "opmesh_runtime" not in output and crash_reason(error).endswith(output)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda: os._exit(3), "exited with code 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL.*memory runs out"),
        (lambda: (os.kill(os.getpid(), signal.SIGTERM), signal.pause()), "SIGTERM"),
        (
            lambda: (print("é" * 10**5, "\n%" * 999), os.write(1, b"%\n" * 10**5), os.abort()),
            "SIGABRT",
        ),
    ],
    ids=["exit", "kill", "term", "flood"],
)
def test_every_way_to_die_is_named(cluster, function, words):
    assert re.search(words, crash(function).message)


@pytest.mark.parametrize("relayed", [False, True], ids=["direct", "relayed"])
def test_a_fresh_process_takes_its_place_at_once_for_everyone(cluster, monkeypatch, relayed):
    if relayed:
        monkeypatch.setattr(route, "health_name", lambda process: "nobody")
    kept, pids = om.to(torch.ones(2), W1), set()
    for _ in range(3):
        old = om.to(kept, W0)
        om.async_wait()
        crash()
        pids.add(om.remote_call(lambda: om.remote_call(os.getpid, target=W0), target=W1))
        assert om.check_alive(W0)
        assert om.all_reduce([om.to(kept, W0), kept])[0].tolist() == [2, 2]
        for use in (
            old.tolist,
            lambda old=old: om.remote_call(torch.Tensor.tolist, old, target=W1),
        ):
            with pytest.raises(om.errors.UnavailableError, match=W0):
                use()
    assert len(pids) == 3


def test_training_goes_on_through_a_crash_and_takes_the_fresh_process_in(cluster, caplog):
    def step(model, opt, batch, number):
        if os.getpid() == victim and number == 2:
            segfault()
        return oracle.step(model, opt, batch)

    victim, data = om.remote_call(os.getpid, target=W1), oracle.batches(6, 5, 7, 6, 4)
    objects, strategy = oracle.with_sgd(oracle.network()), om.MirroredStrategy()
    handles = strategy.replicate(*objects)
    for number, batch in enumerate(strategy.distribute(data)):
        strategy.run(step, *handles, batch, number)
    (expected, _), _ = oracle.train_here(oracle.step, objects, data)
    oracle.assert_same_model(om.fetch(handles[0]), expected)
    assert strategy.num_replicas == 3
    oracle.assert_in_step(strategy, handles[0])
    assert re.search(f"{W1}.* was lost.*SIGSEGV", caplog.text)


def test_a_run_that_always_crashes_a_replica_is_given_up_with_the_cause(cluster):
    def step(model):
        if om.replica_context().replica_id == 1:
            segfault()

    strategy = om.MirroredStrategy()
    model = strategy.replicate(torch.nn.Linear(1, 1))
    with pytest.raises(om.errors.UnavailableError, match=r"3 losses in a row.*SIGSEGV"):
        strategy.run(step, model).values  # noqa: B018
    assert strategy.run(lambda model: 1, model).values.count(1) >= 2


def test_training_goes_on_without_a_worker_on_which_every_run_crashes(cluster, caplog):
    def step(model, opt, batch):
        if worker_pid() == too_small:
            segfault()
        return oracle.step(model, opt, batch)

    too_small, data = cluster.pid(W1), oracle.batches(6, 5, 7)
    objects, strategy = oracle.with_sgd(oracle.network()), om.MirroredStrategy()
    handles = strategy.replicate(*objects)
    for batch in strategy.distribute(data):
        strategy.run(step, *handles, batch)
    (expected, _), _ = oracle.train_here(oracle.step, objects, data)
    oracle.assert_same_model(om.fetch(handles[0]), expected)
    assert "left out for 30 s" in caplog.text


def test_a_row_that_crashes_whoever_gets_it_fails_its_run_and_spares_the_model(cluster):
    def step(model, batch):
        if batch[0].isnan().any():
            segfault()

    strategy, net = om.MirroredStrategy(), torch.nn.Linear(1, 1)
    model = strategy.replicate(net)
    (batch,) = strategy.distribute([[torch.tensor([0.0, 0, 0, 0, 0, torch.nan])]])
    with pytest.raises(om.errors.UnavailableError, match="3 losses in a row"):
        strategy.run(step, model, batch).values  # noqa: B018
    oracle.assert_same_model(om.fetch(model), net)


def test_a_program_of_stubs_hears_of_a_crash_too(cluster):
    om.publish("segfault", segfault, device=W0)
    credentials, address = Credentials(cluster.token), om.get_server_def().cluster.as_dict()
    with open_channel(address["worker"][0], credentials) as channel:
        call = worker_pb2_grpc.WorkerStub(channel).RemoteCall
        with pytest.raises(grpc.RpcError, match="SIGSEGV") as raised:
            call(worker_pb2.RemoteCallRequest(function="segfault"), metadata=credentials.metadata)
    assert raised.value.code() == grpc.StatusCode.UNAVAILABLE


def start_a_subprocess():
    return os.getpid(), subprocess.Popen(["sleep", "1000"]).pid


@pytest.mark.parametrize("end", [om.reset, crash], ids=["closed", "crashed"])
def test_what_a_function_has_started_ends_with_its_process(cluster, end):
    processes = list(map(psutil.Process, om.remote_call(start_a_subprocess, target=W0)))
    end()
    eventually(lambda: all(map(gone, processes)))


def test_a_process_whose_client_closes_runs_its_exit_handlers_and_flushes(cluster, tmp_path):
    class Log:
        def __init__(self):
            self.file = (tmp_path / "log").open("w")
            self.file.write("buffered")
            atexit.register((tmp_path / "exited").touch)

    _log = om.create(Log, device=W0)
    om.async_wait()
    om.reset()
    eventually((tmp_path / "exited").exists)
    assert (tmp_path / "log").read_text() == "buffered"


def test_a_process_that_holds_the_gil_ends_with_its_context(services, fresh, tmp_path):
    def hold():
        (tmp_path / "holding").touch()
        ctypes.PyDLL(None).sleep(1000)

    with contextlib.suppress(EOFError), om.connect(services.address, token=services.token):
        process = psutil.Process(om.remote_call(os.getpid, target=W0))
        with om.device(W0):
            om.function(hold).submit()
        eventually((tmp_path / "holding").exists)
        raise EOFError  # So that closing does not wait.
    eventually(lambda: gone(process))


def test_closing_does_not_wait_for_a_cancelled_call_that_holds_the_gil(
    cluster, tmp_path, monkeypatch, caplog
):
    def hold():
        ctypes.PyDLL(None).system(f"touch {tmp_path}/holding && sleep 1000".encode())

    monkeypatch.setattr("opmesh._session.process._WARN_AFTER_SECONDS", 0.1)
    process, manager = (
        psutil.Process(om.remote_call(os.getpid, target=W0)),
        om.CancellationManager(),
    )
    with om.device(W0):
        future = manager.cancelable(hold).submit()
    eventually((tmp_path / "holding").exists)
    manager.cancel()
    with pytest.raises(om.errors.CancelledError):
        future.result()
    om.reset()
    eventually(lambda: gone(process))
    assert "stuck in a call that was cancelled" in caplog.text
