"""The training whose memory is measured, which is the same for every contestant."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from benchmarks import memory
from benchmarks.measuring import sized

TRAINING, JOIN, RESTORE = "memory in training", "memory in a join", "memory in a restore"
STEPS = 6
_LAYERS = 12
# A float32 parameter, its gradient, and AdamW's two averages.
_BYTES_EACH = 16


def width() -> int:
    return sized(2048, 128)


def model_and_optimizer() -> tuple[nn.Module, torch.optim.AdamW]:
    """50 million parameters."""
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(width(), width()), nn.GELU()) for _ in range(_LAYERS))
    model = nn.Sequential(*layers)
    return model, torch.optim.AdamW(model.parameters())


def batch() -> Tensor:
    return torch.randn(12, width())


def step(model: nn.Module, optimizer: torch.optim.Optimizer, rows: Tensor) -> None:
    optimizer.zero_grad()
    nn.functional.mse_loss(model(rows), rows).backward()
    optimizer.step()


def multiple(pid: int, idle: float) -> float:
    """The process's peak above its idle size, over what AdamW needs. It forgets that peak."""
    needed = _LAYERS * width() * (width() + 1) * _BYTES_EACH / 2**20
    peak = memory.peak(pid)
    memory.forget_peak(pid)
    return (peak - idle) / needed
