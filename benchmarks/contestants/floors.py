"""What the machine allows: a memory copy, bare shared memory, and a lone step."""

import itertools
import multiprocessing
import os
from multiprocessing.connection import Connection

import numpy as np
import torch

from benchmarks import all_reduces, training, workloads
from benchmarks.measuring import wanted

# Nothing here has started a thread, and a fork saves importing torch again.
FORK = multiprocessing.get_context("fork")
SHARE = (0, 2)


def measure_copy() -> None:
    source = workloads.bulk_array()
    workloads.measure_copy(source, lambda target: np.copyto(target, source))


def measure_all_reduces() -> None:
    """Each process copies its input to shared memory, sums half, and copies the result out."""
    slots = torch.zeros(2, max(all_reduces.SIZES.values()) // 4).share_memory_()
    arrivals = torch.zeros(2, dtype=torch.int64).share_memory_().numpy()

    def take_part(rank: int, size: int, count: int) -> float:
        own, other = slots[rank].numpy(), slots[1 - rank].numpy()

        def meet() -> None:
            arrivals[rank] += 1
            while arrivals[1 - rank] < arrivals[rank]:
                os.sched_yield()

        def reduce(tensor: torch.Tensor) -> torch.Tensor:
            values = tensor.numpy()
            halves = slice(0, len(values) // 2), slice(len(values) // 2, len(values))
            mine, theirs = halves[rank], halves[1 - rank]
            own[theirs] = values[theirs]
            meet()
            values[mine] += other[mine]
            own[mine] = values[mine]
            meet()
            values[theirs] = other[theirs]
            meet()
            return tensor

        return all_reduces.time_all_reduces(reduce, torch.device("cpu"), rank, size, count)

    def follow(orders: Connection) -> None:
        while True:
            take_part(1, *orders.recv())

    def lead(size: int, count: int) -> float:
        ours.send((size, count))
        return take_part(0, size, count)

    ours, theirs = FORK.Pipe()
    FORK.Process(target=follow, args=(theirs,), daemon=True).start()
    all_reduces.measure_all_reduces(lead)


def start_training(work: str) -> training.Train:
    job = training.job_of(work)
    (model, optimizer), batches = job.build(), training.batches(job, SHARE)

    def train(count: int) -> float:
        for batch in itertools.islice(batches, count):
            loss = job.step(model, optimizer, batch)
        return loss.item()

    return train


if __name__ == "__main__":
    if wanted("put", "get"):
        measure_copy()
    if wanted(*all_reduces.SIZES):
        measure_all_reduces()
    training.measure_steps(start_training, [SHARE])
