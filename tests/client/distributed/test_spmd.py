"""What `om.spmd` does about its arguments, and about ranks that fail, differ or stay away."""

import datetime
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import opmesh as om
from tests.support import CPU1, CPU2, W0, W1, W2, split_cpu

errors = om.errors


def total():
    x = torch.ones(())
    dist.all_reduce(x)
    return x.item()


def test_by_default_each_worker_is_a_rank_and_nothing_is_left_initialised(cluster):
    def describe():
        variables = [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
        return dist.get_rank(), dist.get_backend(), variables, total()

    assert om.spmd(describe) == [(r, "opmesh", [str(r), "3", "0"], 3) for r in range(3)]
    assert om.spmd(dist.destroy_process_group, devices=[W1]) == [None]
    assert not om.remote_call(lambda: dist.is_initialized() or "RANK" in os.environ, target=W1)
    assert om.spmd(total, devices=[W2, "/job:localhost"]) == [2, 2]


def test_with_no_cluster_this_process_is_the_one_rank(fresh):
    assert om.spmd(total) == [1]
    assert not dist.is_initialized()


def test_each_rank_has_a_copy_of_the_arguments(cluster):
    net = nn.Linear(2, 1)
    before = net.weight.clone()

    def train(model):
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=dist.get_rank()).step()
        return model

    first, second = om.fetch(om.spmd(train, net, devices=[W0, W1]))
    torch.testing.assert_close([first.weight, second.weight], [before, before - 1])
    assert torch.equal(net.weight, before)
    assert net.weight.grad is None


def test_bad_arguments_are_refused(fresh):
    split_cpu(3)
    with pytest.raises(TypeError, match="a function first"):
        om.spmd(3)
    with pytest.raises(TypeError, match="a list of devices"):
        om.spmd(total, devices=CPU1)
    with pytest.raises(ValueError, match="at least one device"):
        om.spmd(total, devices=[])
    with pytest.raises(ValueError, match="share a process"):
        om.spmd(total, devices=[CPU1, CPU2])
    with pytest.raises(ValueError, match="needs a tensor of 2 values"):
        om.spmd(lambda: dist.all_gather([torch.ones(3)], torch.ones(2)))
    with pytest.raises(ValueError, match="needs a tensor of 2 values"):
        om.spmd(lambda: dist.scatter(torch.ones(2), [torch.ones(3)], 0))


@pytest.mark.parametrize("wait", [total, dist.barrier, lambda: dist.recv(torch.ones(1), 2)])
def test_the_exception_of_one_rank_ends_the_others_and_is_raised(cluster, wait):
    def run():
        total()
        if dist.get_rank() == 2:
            dist.all_reduce(torch.ones(1), group=dist.new_group([0, 2]), async_op=True)
            raise KeyError("mine")
        wait()

    with pytest.raises(KeyError, match="mine") as raised:
        om.spmd(run)
    assert "rank 2 of 3" in raised.value.__notes__[-1]
    assert om.spmd(total) == [3] * 3


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda r: dist.all_reduce(torch.ones(2 + r // 2)), r"rank 2 \(.*task:2\) said .*\[3\]"),
        (lambda r: dist.barrier() if r else total(), r"rank 0 .* said all_reduce .* said barrier"),
        (lambda r: dist.broadcast(torch.ones(1), r // 2), "from rank 0 .* from rank 1"),
        (
            lambda r: dist.all_to_all_single(torch.ones(3), torch.ones(3), [1] * 3, [3, 0, 0]),
            "rank 0 of the group sends 3 values to its rank 0, which expects 1",
        ),
        (
            lambda r: dist.all_reduce(
                torch.tensor(1), dist.ReduceOp.BOR if r else dist.ReduceOp.BAND
            ),
            "with op band .* with op bor",
        ),
        (
            lambda r: dist.all_gather(
                [torch.ones(n) for n in (1 + r // 2, 3, 3)], torch.ones(3 if r else 1)
            ),
            r"sizes \[1, 3, 3\] .* sizes \[2, 3, 3\]",
        ),
    ],
    ids=["shape", "kind", "source", "splits", "bitwise op", "uneven sizes"],
)
def test_a_mismatch_is_named_on_every_rank_and_the_group_goes_on(cluster, call, words):
    def run():
        total()
        with pytest.raises(errors.InvalidArgumentError, match=words):
            call(dist.get_rank())
        return total()

    assert om.spmd(run) == [3] * 3


@pytest.mark.parametrize("absent", [0, 2])
@pytest.mark.parametrize("earlier", [0, 2])
def test_a_rank_that_has_returned_is_named_at_once(cluster, absent, earlier):
    def run():
        for _ in range(earlier + (dist.get_rank() != absent)):
            total()

    with pytest.raises(errors.InvalidArgumentError, match=rf"rank {absent} \(.*\) has returned"):
        om.spmd(run)


def test_ddp_names_a_rank_that_has_run_out_of_batches(cluster):
    def run():
        model = DistributedDataParallel(nn.Linear(2, 1))
        for _ in range(3 + dist.get_rank()):
            model(torch.ones(2)).sum().backward()

    with pytest.raises(errors.InvalidArgumentError, match=r"rank 0 \(.*\) has returned"):
        om.spmd(run, devices=[W0, W1])


def test_a_failure_that_no_rank_waits_for_is_still_raised(cluster):
    def run():
        dist.all_reduce(torch.ones(1 + dist.get_rank()), async_op=True)

    with pytest.raises(errors.InvalidArgumentError, match="disagree"):
        om.spmd(run)


def test_a_timeout_names_the_absent_rank(cluster):
    def run():
        group = dist.new_group(timeout=datetime.timedelta(seconds=0.3))
        total()
        if dist.get_rank() != 1:
            with pytest.raises(errors.DeadlineExceededError, match=r"rank 1 \(.*task:1\)"):
                dist.barrier(group)
        return total()

    assert om.spmd(run) == [3] * 3


def test_a_wait_can_be_aborted(cluster):
    def run():
        group = dist.new_group()
        if dist.get_rank():
            threading.Timer(0.1, group.abort).start()
            with pytest.raises(errors.AbortedError):
                dist.recv(torch.ones(1), 0, group)
        return total()

    assert om.spmd(run, devices=[W0, W1]) == [2, 2]


@pytest.mark.parametrize("formed", [False, True])
def test_no_rank_waits_for_one_that_has_aborted_the_group(cluster, formed):
    def run():
        group = dist.new_group(timeout=datetime.timedelta(seconds=20))
        if formed:
            dist.barrier(group)
        if dist.get_rank():
            group.abort()
            dist.all_reduce(torch.ones(1), group=group, async_op=True)  # Nobody need wait for it.
        else:
            with pytest.raises(errors.CancelledError, match=r"cancelled on rank 1 \("):
                dist.all_reduce(torch.ones(1), group=group)
        return total()

    assert om.spmd(run, devices=[W0, W1]) == [2, 2]


def test_ctrl_c_ends_every_rank(cluster, tmp_path):
    def run():
        (tmp_path / str(dist.get_rank())).touch()
        dist.recv(torch.ones(1), 1 - dist.get_rank())

    def interrupt():
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        om.spmd(run, devices=[W0, W1])
    assert om.spmd(total) == [3] * 3


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_is_the_cause_and_its_successor_takes_part(cluster, victim):
    def run():
        total()
        if dist.get_rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        total()

    with pytest.raises(errors.UnavailableError, match="SIGKILL") as raised:
        om.spmd(run)
    assert raised.value.task == (W0, W1)[victim]
    om.wait_for_workers(3)
    assert om.spmd(total) == [3] * 3
