"""opmesh, from killing one of three training workers to the next finished step."""

import os
import signal
import time

import opmesh as om
from benchmarks import training
from benchmarks.measuring import check, publish, sized

JOB, VICTIM = training.Classifier(64), "/job:worker/task:2"


def main() -> None:
    with om.local_cluster(workers=3) as cluster:
        strategy = om.MirroredStrategy(exact=True)
        model, optimizer = strategy.replicate(*JOB.build())
        batches = iter(strategy.distribute(training.batches(JOB)))
        losses: dict[int, float] = {}
        times = []

        def step() -> int:
            """Returns the number of replicas that took it."""
            result = strategy.run(JOB.step, model, optimizer, next(batches))
            losses[len(losses) + 1] = float(strategy.reduce(result, op="mean"))
            return len(result.values)

        for attempt in range(sized(training.KILLS, 1)):
            if attempt:
                cluster.restart(VICTIM)
            while step() < 3:
                time.sleep(0.1)
            step(), step()
            pid, start = cluster.pid(VICTIM), time.perf_counter()
            os.kill(pid, signal.SIGKILL)
            replicas = step()
            times.append((time.perf_counter() - start) * 1e3)
            check(replicas, 2)
        training.check_losses(JOB, losses)
        publish("recovery", times)


if __name__ == "__main__":
    main()
