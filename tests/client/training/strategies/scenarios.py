"""What every process of a multi-worker test runs. It prints "passed" if all its checks do."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import opmesh as om
from opmesh._cluster import multi_worker
from opmesh_runtime.collectives.control import member
from tests.client.training.oracle import (
    assert_same_model,
    batches,
    loss_of,
    network,
    step,
    train_here,
)
from tests.support import HOST, eventually

RESOLVER = om.ClusterResolver.from_env()
FOLDER = Path(os.environ["FOLDER"])
DATA = batches(8, 5, 1, 7)


class Net(nn.Module):
    def __init__(self, seed, width=8):
        super().__init__()
        self.layers = network(width, seed)

    def forward(self, x):
        return self.layers(x)


class BoomError(Exception):
    pass


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def objects(seed=0, width=8):
    model = Net(seed, width)
    return model, torch.optim.SGD(model.parameters(), lr=0.1 + seed, momentum=0.9)


def rank_in(strategy):
    (rank,) = strategy.run(lambda: om.replica_context().replica_id).values
    return rank


def assert_in_step(strategy, model):
    rows = strategy.gather(
        strategy.run(lambda m: nn.utils.parameters_to_vector(m.parameters())[None], model)
    )
    assert len(rows) == strategy.num_replicas
    assert (rows == rows[0]).all()


def check_training(strategy):
    rank, size = rank_in(strategy), RESOLVER.num_workers
    assert (strategy.num_replicas, rank == 0) == (size, RESOLVER.is_chief)
    own = f"/job:{RESOLVER.task_type}/replica:0/task:{RESOLVER.task_id}/device:CPU:0"
    assert (strategy.devices, strategy.input_workers) == ([own], [(own, [own])])
    assert om.device_of(torch.ones(1) + 1) == HOST

    model, opt = strategy.replicate(*objects(seed=rank))
    results = [strategy.run(step, model, opt, batch) for batch in strategy.distribute(DATA)]
    (expected, _), losses = train_here(step, objects(), DATA)
    torch.testing.assert_close([strategy.reduce(loss, "mean") for loss in results], losses)
    assert_in_step(strategy, model)
    if rank == size - 1:
        fetched = om.fetch(model)
        assert type(fetched) is Net
        assert_same_model(fetched, expected)
    assert strategy.run(lambda m: isinstance(m, Net), model).values == [True]
    labels = [
        strategy.gather(strategy.run(lambda b: b[1], batch)) for batch in strategy.distribute(DATA)
    ]
    torch.testing.assert_close(labels, [y for _, y in DATA])

    total = strategy.variable(float(rank), aggregation="sum")
    strategy.run(lambda v: v.assign_add(1.0), total)
    assert total.item() == size


def check_input_that_ends_apart(strategy):
    """Process r has r + 1 batches of its own."""
    rank, size = rank_in(strategy), strategy.num_replicas
    shards = [batches(*range(2 + r, 3 + 2 * r)) for r in range(size)]
    steps = [[shard[i] for shard in shards if i < len(shard)] for i in range(size)]
    whole = [tuple(map(torch.cat, zip(*pieces, strict=True))) for pieces in steps]
    (expected, _), losses = train_here(step, objects(), whole)
    for data in (
        strategy.distribute(shards[rank], already_sharded=True),
        strategy.distribute_from_function(lambda context: shards[context.input_pipeline_id]),
    ):
        model, opt = strategy.replicate(*objects())
        results = [strategy.run(step, model, opt, batch) for batch in data]
        torch.testing.assert_close([strategy.reduce(loss, "mean") for loss in results], losses)
        assert_same_model(om.fetch(model), expected)


def check_loaders_that_differ(strategy):
    """Their shuffles and augmentations are the chief's. Any other difference is refused."""

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return index + random.random() / 2

    rank = rank_in(strategy)
    torch.manual_seed(rank)
    own = torch.Generator().manual_seed(rank)
    for loader in (
        DataLoader(range(20), 6, shuffle=True),
        DataLoader(Noisy(), 6, shuffle=True, generator=own),
    ):
        data = strategy.distribute(loader)
        epochs = [torch.cat([strategy.gather(batch) for batch in data]).long() for _ in range(2)]
        assert [sorted(epoch.tolist()) for epoch in epochs] == [list(range(20))] * 2
        assert epochs[0].tolist() != epochs[1].tolist()
        next(batches := iter(data))
        (resumed := strategy.distribute(loader)).load_state_dict(data.state_dict())
        rest = [strategy.gather(batch).long().tolist() for batch in batches]
        assert [strategy.gather(batch).long().tolist() for batch in resumed] == rest
    assert torch.initial_seed() == rank
    sampler = DistributedSampler(range(20), strategy.num_replicas, rank)
    for loader in (DataLoader(range(20), 6, sampler=sampler), DATA[: 1 + rank]):
        with pytest.raises(om.errors.FailedPreconditionError, match="already_sharded=True"):
            list(strategy.distribute(loader))


def check_resuming(strategy):
    def state(seed):
        model, opt = strategy.replicate(*objects(seed))
        return {"model": model, "opt": opt, "data": strategy.distribute(DATA)}

    om.manual_seed(0)
    saved, restored = state(seed=0), state(seed=1)
    for _, batch in zip(range(2), saved["data"], strict=False):
        strategy.run(step, saved["model"], saved["opt"], batch)
    om.save(FOLDER / "checkpoint", saved)
    om.restore(FOLDER / "checkpoint", restored)
    for batch in restored["data"]:
        strategy.run(step, restored["model"], restored["opt"], batch)
    assert_same_model(om.fetch(restored["model"]), train_here(step, objects(), DATA)[0][0])


def check_handles_that_die_apart(strategy):
    kept = strategy.replicate(Net(1))
    model, opt = strategy.replicate(*objects())
    if not RESOLVER.is_chief:
        del kept
    for batch in strategy.distribute(DATA[:2]):
        strategy.run(step, model, opt, batch)
        strategy.barrier()
    assert_same_model(om.fetch(model), train_here(step, objects(), DATA[:2])[0][0])


def failing_step(model, opt, batch, culprit, when):
    def fail_if(now):
        if now == when and om.replica_context().replica_id == culprit:
            raise BoomError(f"{when} on {culprit}")

    opt.zero_grad()
    fail_if("forward")
    loss_of(model, batch).backward()
    fail_if("backward")
    opt.step()
    fail_if("step")


def check_failing_steps(strategy):
    model, opt = strategy.replicate(*objects())
    last = strategy.num_replicas - 1
    faults = [(last, "forward"), (0, "backward"), (last, "step"), (0, "forward")]
    for batch, (culprit, when) in zip(strategy.distribute(DATA), faults, strict=True):
        strategy.run(failing_step, model, opt, batch, culprit, when)
        strategy.run(step, model, opt, batch)
        with pytest.raises(BoomError, match=f"{when} on {culprit}.*1 run queued"):
            strategy.barrier()
        strategy.run(step, model, opt, batch)
    assert_same_model(om.fetch(model), train_here(step, objects(), DATA)[0][0])

    with pytest.raises((ValueError, om.errors.OpmeshError), match=r"not a number|could not begin"):
        argument = Unloadable() if RESOLVER.is_chief else None
        strategy.run(lambda: argument).values  # noqa: B018
    with pytest.raises(om.errors.FailedPreconditionError, match="must make the same calls"):
        result = strategy.run(lambda: 1)
        strategy.reduce(result) if RESOLVER.is_chief else strategy.barrier()
    with pytest.raises(om.errors.FailedPreconditionError, match=r"same calls.*said om\.save"):
        if RESOLVER.is_chief:
            om.save("unwritten", {"model": model})
        else:
            next(iter(strategy.distribute(DATA, already_sharded=True)))
    assert_in_step(strategy, model)


def check_a_failure_keeps_an_accumulation(strategy):
    def accumulate(model, opt, batch):
        with om.replica_context().no_sync():
            loss_of(model, batch).backward()

    def apply(model, opt, batch):
        loss_of(model, batch).backward()
        opt.step()

    model, opt = strategy.replicate(*objects())
    first, second = strategy.distribute(DATA[:2])
    strategy.run(accumulate, model, opt, first)
    with pytest.raises(BoomError):
        strategy.run(failing_step, model, opt, second, 1, "forward").values  # noqa: B018
    strategy.run(apply, model, opt, second)
    expected = objects()
    accumulate(*expected, DATA[0])
    apply(*expected, DATA[1])
    assert_same_model(om.fetch(model), expected[0])


def check_a_step_that_cannot_be_undone(strategy):
    """The others copy the state of the replica that raised, under their own handles."""
    model, opt = strategy.replicate(*objects(width=20_000))
    batch = next(iter(strategy.distribute(DATA)))
    for _ in range(17):
        strategy.run(failing_step, model, opt, batch, None, None)
    with pytest.raises(BoomError):
        strategy.run(failing_step, model, opt, batch, 1, "backward").values  # noqa: B018
    strategy.run(step, model, opt, batch)
    assert_in_step(strategy, model)


def everything():
    strategy = om.MultiWorkerMirroredStrategy()
    check_training(strategy)
    check_input_that_ends_apart(strategy)
    check_resuming(strategy)
    check_loaders_that_differ(strategy)
    check_handles_that_die_apart(strategy)
    second = om.MultiWorkerMirroredStrategy(RESOLVER)
    check_failing_steps(second)
    check_a_failure_keeps_an_accumulation(second)
    check_a_step_that_cannot_be_undone(strategy)

    # The chief ends first, and its peer's last call needs the replicas to reconfigure.
    model, opt = second.replicate(*objects())
    with pytest.raises(BoomError):
        second.run(failing_step, model, opt, DATA[0], 0, "step").values  # noqa: B018
    if not RESOLVER.is_chief:
        eventually(lambda: om.fetch(model) and not om.check_alive("/job:worker/task:0"))
        assert_same_model(om.fetch(model), objects()[0])
        assert om.get_server_def().version, "the coordinator is still there"
        for call in (strategy.barrier, lambda: second.run(step, model, opt, DATA[0]).values):
            with pytest.raises(om.errors.UnavailableError, match="has ended or was lost") as caught:
                call()
            assert "reset()" not in str(caught.value) and "Go on" not in str(caught.value)


def train_until_lost(strategy, end):
    """`end` is called in every process, with steps in flight."""
    model, opt = strategy.replicate(*objects())
    batch = next(iter(strategy.distribute(DATA)))
    for _ in range(3):
        strategy.run(step, model, opt, batch)
    end()
    with pytest.raises(om.errors.UnavailableError, match="has ended or was lost") as caught:
        while True:
            strategy.run(step, model, opt, batch)
    print("lost", caught.value.task)
    for call in (strategy.barrier, lambda: strategy._exchange(None)):
        with pytest.raises(om.errors.UnavailableError):
            call()


def killed_if(condition):
    return lambda: condition and os.kill(os.getpid(), signal.SIGKILL)


def peer_is_killed():
    strategy = om.MultiWorkerMirroredStrategy()
    check_training(strategy)
    check_input_that_ends_apart(strategy)
    check_resuming(strategy)
    check_failing_steps(strategy)
    train_until_lost(strategy, killed_if(RESOLVER.task_id == 1))


def chief_is_killed():
    train_until_lost(om.MultiWorkerMirroredStrategy(), killed_if(RESOLVER.is_chief))


def chief_crashes():
    def end():
        if RESOLVER.is_chief:
            raise BoomError("in the script")

    train_until_lost(om.MultiWorkerMirroredStrategy(), end)
    eventually((FOLDER / "chief has exited").exists)


def chief_leaves_first():
    def slow_down(chief):
        def run(*args):
            result = plain(*args)
            time.sleep(2)
            (FOLDER / "chief was there").write_text(str(Path(f"/proc/{chief}/fd/0").exists()))
            return result

        plain, member.run = member.run, run

    strategy = om.MultiWorkerMirroredStrategy()
    chief, _ = strategy.gather(strategy.run(os.getpid)).tolist()
    if not RESOLVER.is_chief:
        om.remote_call(slow_down, chief, target=strategy.devices[0])
    strategy.barrier()
    if not RESOLVER.is_chief:
        assert (FOLDER / "chief was there").read_text() == "True"


def peer_never_comes():
    multi_worker.JOIN_SECONDS = 5.0
    absent = "/job:worker/task:1" if RESOLVER.is_chief else "/job:worker/task:0"
    with pytest.raises(om.errors.UnavailableError, match=f"{absent}.* not come") as caught:
        om.MultiWorkerMirroredStrategy()
    assert caught.value.task == absent
    assert om.list_devices() == [HOST]


def beside_torch_distributed():
    torch.distributed.init_process_group("gloo")
    strategy = om.MultiWorkerMirroredStrategy()
    check_training(strategy)
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    assert total.item() == strategy.num_replicas
    torch.distributed.destroy_process_group()
    om.reset()
    check_training(om.MultiWorkerMirroredStrategy())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("passed")
