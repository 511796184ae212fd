"""The private parts of what a training step changes: gradients, schedulers and running buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch.optim.lr_scheduler import LRScheduler

#: Whether the running backward pass adds to every leaf's `.grad`. It is False under
#: `autograd.grad` and `backward(inputs=...)`, which leave the other leaves alone.
backward_accumulates: Callable[[], bool] = torch.autograd._is_checkpoint_valid
#: How the names of spectral norm's two buffers end. They estimate the weight's singular vectors.
SPECTRAL_NORM_SUFFIXES = ("_u", "_v")


def child_schedulers(scheduler: LRScheduler) -> Sequence[LRScheduler]:
    """The schedulers that a `SequentialLR` or a `ChainedScheduler` steps. Others have none."""
    return getattr(scheduler, "_schedulers", ())
