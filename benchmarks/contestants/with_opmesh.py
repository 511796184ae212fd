"""opmesh, as it ships: with authentication, metrics and exact steps."""

from typing import Any

import numpy as np
import torch

import opmesh as om
from benchmarks import all_reduces, training, workloads
from benchmarks.measuring import plan

WORKERS = ["/job:worker/task:0", "/job:worker/task:1"]


def devices() -> list[str]:
    return [f"{worker}/device:{plan().device.upper()}:0" for worker in WORKERS]


class Adder:
    def __init__(self) -> None:
        with om.device(WORKERS[0]):
            self._total, self._one = torch.zeros(4), torch.ones(4)

    def add_and_fetch(self, count: int) -> list[float]:
        total, one = self._total, self._one
        for _ in range(count):
            total = total + one
        self._total = total
        return total.tolist()


class Store:
    def native(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array)

    def put(self, tensor: torch.Tensor) -> float:
        self._held = om.to(tensor, WORKERS[0])
        return float(self._held[-1].item())

    def get(self) -> Any:
        return om.fetch(self._held)


@om.function
def increment(number: int) -> int:
    return number + 1


def call_all(numbers: range) -> list[int]:
    return [future.result() for future in [increment.submit(number) for number in numbers]]


@om.function
def take_part(rank: int, size: int, count: int) -> float:
    def reduce(tensor: torch.Tensor) -> torch.Tensor:
        return om.collective.all_reduce(tensor, 2, group_key=1, instance_key=1)

    return all_reduces.time_all_reduces(reduce, om.current_device(), rank, size, count)


def time_all_reduces(size: int, count: int) -> float:
    futures = []
    for rank, worker in enumerate(devices()):
        with om.device(worker):
            futures.append(take_part.submit(rank, size, count))
    return sum(float(future.result()) for future in futures) / 2


def start_training(work: str) -> training.Train:
    job, logged = training.job_of(work), work == training.LOGGED
    strategy = om.MirroredStrategy(exact=True)
    model, optimizer = strategy.replicate(*job.build())
    batches = iter(strategy.distribute(training.batches(job)))

    def train(count: int) -> float:
        for left, batch in zip(reversed(range(count)), batches, strict=False):
            losses = strategy.run(job.step, model, optimizer, batch)
            if logged or not left:
                loss = float(strategy.reduce(losses, op="mean"))
        return loss

    return train


def main() -> None:
    with om.local_cluster(workers=2, devices=f"{plan().device}:1"):
        workloads.measure_adding(Adder())
        with om.device(WORKERS[0]):
            workloads.measure_call(increment)
            workloads.measure_calls(call_all)
        workloads.measure_bulk(Store())
        all_reduces.measure_all_reduces(time_all_reduces)
        training.measure_steps(start_training)


if __name__ == "__main__":
    main()
