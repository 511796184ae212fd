"""The peak memory of a DistributedDataParallel rank: in training, and in a restore."""

import multiprocessing
import os
import tempfile

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks import footprint, memory
from benchmarks.measuring import free_port, publish


def work(rank: int, port: int) -> None:
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    idle = memory.resident(os.getpid())
    model, optimizer = footprint.model_and_optimizer()
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)

    def train(name: str) -> None:
        for _ in range(footprint.STEPS):
            footprint.step(wrapped, optimizer, footprint.batch().chunk(2)[rank])
        if rank == 0:
            publish(name, [footprint.multiple(os.getpid(), idle)])

    train(footprint.TRAINING)
    with tempfile.NamedTemporaryFile() as file:
        torch.save([model.state_dict(), optimizer.state_dict()], file.name)
        states = torch.load(file.name)
        model.load_state_dict(states.pop(0))
        optimizer.load_state_dict(states.pop(0))
    train(footprint.RESTORE)


def main() -> None:
    port = free_port()
    other = multiprocessing.get_context("spawn").Process(target=work, args=(1, port), daemon=True)
    other.start()
    work(0, port)
    other.join()


if __name__ == "__main__":
    main()
