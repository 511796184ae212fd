"""PyTorch's own ways to spread a model, unchanged, against one process."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, _random, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import opmesh as om
from opmesh_runtime.compat.distributed import clear_dtensor_caches
from tests.support import W0, W1, W2

# PyTorch 2.9 clips sharded gradients a little differently from whole ones, with Gloo too.
CLIP = torch.__version__ >= "2.13"


def problem():
    torch.manual_seed(0)
    layers = [nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 2)]
    return nn.Sequential(*layers).double(), torch.randn(24, 5).double(), torch.randn(24, 2).double()


def train(model, x, y, clip=CLIP):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return weights_of(model)


def weights_of(model):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach() for p in model.parameters()]


def share(rows):
    return rows.chunk(dist.get_world_size())[dist.get_rank()]


def ddp(model, x, y):
    return train(DistributedDataParallel(model, bucket_cap_mb=1e-4), share(x), share(y))


def ddp_with_options(model, x, y):
    if dist.get_rank():
        nn.init.zeros_(model[0].weight)
    model = DistributedDataParallel(
        model, find_unused_parameters=True, gradient_as_bucket_view=True
    )
    model.register_comm_hook(None, allreduce_hook)
    return train(model, share(x), share(y))


def fsdp(model, x, y):
    for module in (model[0], model[2], model):
        fully_shard(module)
    return train(model, share(x), share(y))


def hybrid_fsdp(model, x, y):
    mesh = init_device_mesh("cpu", (3, 1), mesh_dim_names=("replicate", "shard"))
    return train(fully_shard(model, mesh=mesh), share(x), share(y))


def assert_alike(results, expected):
    for result in om.fetch(results):
        torch.testing.assert_close(result, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("way", [ddp, ddp_with_options, fsdp, hybrid_fsdp])
def test_data_parallelism(cluster, way):
    model, x, y = problem()
    expected = train(copy.deepcopy(model), x, y)
    assert_alike(om.spmd(way, model, x, y), expected)


def test_tensor_parallelism_again_with_the_ranks_on_other_workers(cluster):
    def run(model, x, y):
        plan = {
            "0": ColwiseParallel(),
            "2": RowwiseParallel(output_layouts=Shard(0)),
            "4": ColwiseParallel(input_layouts=Shard(0), output_layouts=Shard(0)),
        }
        parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
        # Each rank's loss is the mean of half the rows, and they add up.
        model.register_forward_hook(lambda *call: (call[2] + call[2].detach()) / 2)
        return train(model, x, share(y), clip=False)

    model, x, y = problem()
    expected = train(copy.deepcopy(model), x, y, clip=False)
    for devices in ([W0, W1], [W1, W0], [W2, W1]):
        assert_alike(om.spmd(run, model, x, y, devices=devices), expected)


def test_nothing_holds_the_meshes_of_an_earlier_call(fresh):
    def use():
        mesh = init_device_mesh("cpu", (1, 1), mesh_dim_names=("a", "b"))
        tensor = distribute_tensor(torch.ones(2, 2), mesh, [Shard(0), Shard(0)])
        (tensor + tensor.redistribute(mesh, [Replicate(), Shard(1)])).full_tensor()
        return weakref.ref(mesh), weakref.ref(mesh._flatten())

    def run():
        meshes = use()
        _random._rng_tracker = object()  # Only a GPU gets a real one.
        clear_dtensor_caches()
        gc.collect()
        return [mesh() is None for mesh in meshes], _random._rng_tracker is None

    assert om.spmd(run) == [([True, True], True)]


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_pipelining(cluster, schedule):
    def run(model, x, y):
        rank = dist.get_rank()
        own = model[2 * rank : 2 * rank + 2]
        stage = pipelining.PipelineStage(own, rank, 3, torch.device("cpu"))
        pipeline = getattr(pipelining, schedule)(stage, 4, loss_fn=F.mse_loss)
        optimizer = torch.optim.AdamW(own.parameters(), lr=0.05)
        for _ in range(3):
            optimizer.zero_grad()
            pipeline.step(*[x][: stage.is_first], target=y if stage.is_last else None)
            optimizer.step()
        return weights_of(own)

    model, x, y = problem()
    expected = train(copy.deepcopy(model), x, y, clip=False)
    assert_alike([[weight for own in om.spmd(run, model, x, y) for weight in own]], expected)
