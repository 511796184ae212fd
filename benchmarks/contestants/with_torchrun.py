"""torchrun, which restarts every worker when one dies. They resume from a checkpoint.

The module is the launcher, and also the script that it launches.
"""

import itertools
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.nn.parallel import DistributedDataParallel

from benchmarks import training
from benchmarks.measuring import free_port, publish, sized

JOB, STEPS_BETWEEN = training.Classifier(64), 3
SHARES = [(rank, 3) for rank in range(3)]
CHECKPOINT, KILLED_AT, TIMES = Path("checkpoint.pt"), Path("killed-at"), Path("times")


def work(attempt: int, kills: int) -> None:
    # A store for each attempt, since the keys of the last would lead Gloo to dead workers.
    rank, store = int(os.environ["RANK"]), Path(f"store-{attempt}").absolute()
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=3)
    model, optimizer = JOB.build()
    done = attempt * STEPS_BETWEEN
    batches = itertools.islice(training.batches(JOB, SHARES[rank]), done, None)
    if attempt:
        model.load_state_dict(torch.load(CHECKPOINT))
    replica = DistributedDataParallel(model)
    loss = JOB.step(replica, optimizer, next(batches))
    dist.all_reduce(loss)
    if attempt and rank == 0:
        milliseconds = (time.monotonic() - float(KILLED_AT.read_text())) * 1e3
        training.check_losses(JOB, {done + 1: loss.item() / 3}, SHARES)
        with TIMES.open("a") as times:
            print(milliseconds, file=times)
    for _ in range(STEPS_BETWEEN - 1):
        JOB.step(replica, optimizer, next(batches))
    if rank == 2 and attempt < kills:
        torch.save(model.state_dict(), CHECKPOINT)
        KILLED_AT.write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    JOB.step(replica, optimizer, next(batches))
    dist.barrier()
    dist.destroy_process_group()


def launch(kills: int) -> None:
    options = f"--nproc-per-node=3 --max-restarts={kills} --master-port={free_port()}"
    torchrun.main([*options.split(), "--module", "benchmarks.contestants.with_torchrun"])
    publish("recovery", [float(line) for line in TIMES.read_text().split()])


if __name__ == "__main__":
    if restarts := os.getenv("TORCHELASTIC_RESTART_COUNT"):
        work(int(restarts), sized(training.KILLS, 1))
    else:
        launch(sized(training.KILLS, 1))
