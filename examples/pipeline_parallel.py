"""Trains two halves of a model on two workers at once, with `torch.distributed.pipelining`.

opmesh run --workers 2 examples/pipeline_parallel.py
"""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import opmesh as om

STEPS, MICROBATCHES = 30, 4


def in_one_process(model: nn.Module, x: Tensor, y: Tensor) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def on_each_rank(halves: list[nn.Module], x: Tensor, y: Tensor) -> list[float]:
    rank = dist.get_rank()
    stage = PipelineStage(halves[rank], rank, len(halves), x.device)
    schedule = Schedule1F1B(stage, MICROBATCHES, loss_fn=F.mse_loss)
    optimizer = torch.optim.AdamW(halves[rank].parameters(), lr=0.02)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(x)
        else:
            parts: list[Tensor] = []
            schedule.step(target=y, losses=parts)
            losses.append(torch.stack(parts).mean().item())
        optimizer.step()
    return losses


def main() -> None:
    torch.manual_seed(0)
    x = torch.linspace(-3, 3, 128).unsqueeze(1)
    front = nn.Sequential(nn.Linear(1, 32), nn.Tanh())
    back = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    expected = in_one_process(copy.deepcopy(nn.Sequential(front, back)), x, x.sin())
    with om.connect():
        om.wait_for_workers(2)
        devices = ["/job:worker/task:0", "/job:worker/task:1"]
        _, losses = om.spmd(on_each_rank, [front, back], x, x.sin(), devices=devices)
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-5)
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, as it does in one process.")


if __name__ == "__main__":
    main()
