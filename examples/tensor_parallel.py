"""Splits each weight of a model between two workers, with PyTorch's own tensor parallelism.

opmesh run --workers 2 examples/tensor_parallel.py
"""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import opmesh as om


def train(model: nn.Module, x: Tensor, y: Tensor) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def on_each_rank(model: nn.Module, x: Tensor, y: Tensor) -> list[float]:
    mesh = init_device_mesh(x.device.type, (dist.get_world_size(),))
    # Each rank has half of the hidden units, and their outputs are summed.
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return train(model, x, y)


def main() -> None:
    torch.manual_seed(0)
    x = torch.linspace(-3, 3, 128).unsqueeze(1)
    model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    expected = train(copy.deepcopy(model), x, x.sin())
    with om.connect():
        om.wait_for_workers(2)
        devices = ["/job:worker/task:0", "/job:worker/task:1"]
        losses, _ = om.spmd(on_each_rank, model, x, x.sin(), devices=devices)
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-5)
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, as it does in one process.")


if __name__ == "__main__":
    main()
