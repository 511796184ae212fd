"""The training that is timed, which is the same for every contestant."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.measuring import plan, publish, sample, wanted

Batch = tuple[Tensor, ...]
#: A rank, and the number of ranks among which a batch is split.
Share = tuple[int, int]
#: Trains for some more steps, and returns the loss of the last.
Train = Callable[[int], float]

WHOLE: Share = (0, 1)
KILLS = 2
FINE_TUNING, LOGGED = "fine-tuning distilgpt2", "logged step h=64"
_HIDDEN = {"step h=64": 64, "step h=1024": 1024, LOGGED: 64}
_FIRST_STEPS = 3


class Job(Protocol):
    """A model and its data. Its step is a plain function, like a user's, and captures no class."""

    #: The rows of a global batch.
    rows: int
    #: How far rounding may move the loss of one of the first steps, as a fraction of it.
    tolerance: float

    def build(self) -> tuple[nn.Module, Optimizer]:
        """The model and its optimizer, with the same weights each time."""

    def data(self) -> Batch:
        """All the examples, the same in every process."""

    def loss(self, model: nn.Module, batch: Batch) -> Tensor: ...

    def step(self, model: nn.Module, optimizer: Optimizer, batch: Batch) -> Tensor: ...


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels)


def _step(model: nn.Module, optimizer: Optimizer, batch: Batch) -> Tensor:
    optimizer.zero_grad()
    loss = _loss(model, batch)
    loss.backward()
    optimizer.step()
    return loss.detach()


class Classifier:
    """SGD on an MLP."""

    rows, tolerance = 128, 1e-5
    loss, step = staticmethod(_loss), staticmethod(_step)

    def __init__(self, hidden: int) -> None:
        self._hidden = hidden

    def build(self) -> tuple[nn.Module, Optimizer]:
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(784, self._hidden),
            nn.ReLU(),
            nn.Linear(self._hidden, self._hidden),
            nn.ReLU(),
            nn.Linear(self._hidden, 10),
        )
        return model, torch.optim.SGD(model.parameters(), lr=0.01)

    def data(self) -> Batch:
        inputs = torch.randn(8 * self.rows, 784, generator=torch.Generator().manual_seed(0))
        return inputs, inputs[:, :10].argmax(1)


def job_of(work: str) -> Job:
    if work != FINE_TUNING:
        return Classifier(_HIDDEN[work])
    from benchmarks.distilgpt2 import FineTuning  # Only this work needs transformers.

    return FineTuning()


def batches(job: Job, share: Share = WHOLE) -> Iterator[Batch]:
    """That share of each global batch, epoch after epoch, without end."""
    data, (rank, ranks) = job.data(), share
    low, high = job.rows * rank // ranks, job.rows * (rank + 1) // ranks
    starts = itertools.cycle(range(0, len(data[0]), job.rows))
    return (tuple(field[start + low : start + high] for field in data) for start in starts)


def expected_losses(job: Job, shares: Sequence[Share] = (WHOLE,)) -> Iterator[float]:
    """Those of one process that minimizes the mean of the shares' losses, as DDP's ranks do."""
    model, optimizer = job.build()
    for parts in zip(*(batches(job, share) for share in shares), strict=True):
        optimizer.zero_grad()
        loss = torch.stack([job.loss(model, part) for part in parts]).mean()
        loss.backward()
        optimizer.step()
        yield loss.item()


def check_losses(job: Job, losses: dict[int, float], shares: Sequence[Share] = (WHOLE,)) -> None:
    """`losses` has the loss of some steps, which are counted from 1."""
    for step, expected in zip(
        range(1, max(losses) + 1), expected_losses(job, shares), strict=False
    ):
        if step in losses:
            # Rounding adds up over many steps, and other kernels round otherwise.
            early = step <= _FIRST_STEPS and plan().device == "cpu"
            rtol = job.tolerance if early else 1e-3
            torch.testing.assert_close(losses[step], expected, rtol=rtol, atol=1e-5)


def measure_steps(start: Callable[[str], Train], shares: Sequence[Share] = (WHOLE,)) -> None:
    """`start(work)` prepares that work's job. Its losses are to be those of `shares`."""
    for work in filter(wanted, (*_HIDDEN, FINE_TUNING)):
        train = start(work)
        losses = {_FIRST_STEPS: train(_FIRST_STEPS)}
        samples = sample(functools.partial(_time_steps, train, losses))
        check_losses(job_of(work), losses, shares)
        if min(samples) < plan().delay:
            raise AssertionError("A step was faster than the delayed link, so it did not use it.")
        publish(work, [each * 1e3 for each in samples])


def _time_steps(train: Train, losses: dict[int, float], count: int) -> float:
    start = time.perf_counter()
    loss = train(count)
    seconds = time.perf_counter() - start
    losses[max(losses) + count] = loss
    return seconds
