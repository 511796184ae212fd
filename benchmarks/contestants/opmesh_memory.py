"""The peak memory of opmesh's replicas: in training, as a third joins, and in a restore."""

import os
import tempfile

import opmesh as om
from benchmarks import footprint, memory
from benchmarks.measuring import check, publish


def main() -> None:
    with om.local_cluster(workers=2) as cluster, tempfile.TemporaryDirectory() as folder:
        idle: dict[int, float] = {}

        def watch(task: int) -> None:
            pid = om.remote_call(os.getpid, target=f"/job:worker/task:{task}")
            idle[pid] = memory.resident(pid)
            memory.forget_peak(pid)

        def train(work: str) -> None:
            for batch in strategy.distribute([footprint.batch()] * footprint.STEPS):
                strategy.run(footprint.step, model, optimizer, batch)
                strategy.run(lambda: 1)
            strategy.barrier()
            publish(work, [max(footprint.multiple(*each) for each in idle.items())])

        for task in range(2):
            watch(task)
        strategy = om.MirroredStrategy()
        model, optimizer = strategy.replicate(*footprint.model_and_optimizer())
        train(footprint.TRAINING)
        cluster.add_worker()
        watch(2)
        train(footprint.JOIN)
        check(strategy.num_replicas, 3)
        om.save(folder, {"model": model, "optimizer": optimizer})
        om.restore(folder, {"model": model, "optimizer": optimizer})
        train(footprint.RESTORE)


if __name__ == "__main__":
    main()
