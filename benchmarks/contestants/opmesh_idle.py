"""The CPU that the busiest process of an idle cluster takes, after its client's last step."""

import os
import time

import opmesh as om
from benchmarks import processes
from benchmarks.contestants.with_opmesh import WORKERS, start_training
from benchmarks.measuring import check, publish, sized


def main() -> None:
    with om.local_cluster(workers=2):
        train = start_training("step h=64")
        train(8)
        working = {om.remote_call(os.getpid, target=worker) for worker in WORKERS}
        time.sleep(sized(1.0, 0.1))
        pids = processes.family(os.getpid())
        check(working - pids, set())
        start, before = time.monotonic(), {pid: processes.cpu_seconds(pid) for pid in pids}
        time.sleep(sized(10.0, 0.5))
        busiest = max(processes.cpu_seconds(pid) - before[pid] for pid in pids)
        publish("idle CPU", [100 * busiest / (time.monotonic() - start)])
        train(1)  # The cluster was idle, and not dead.


if __name__ == "__main__":
    main()
