"""A client that has no route to any container of the cluster, as under Docker Desktop."""

import copy
import os
import signal
import socket
from pathlib import Path

import torch

import opmesh as om


def reachable(address):
    try:
        socket.create_connection(address.split(":"), timeout=0.5).close()
    except OSError:
        return False
    return True


def step(model, opt, batch, doomed=None):
    opt.zero_grad()
    model(batch[0]).square().mean().backward()
    # The container comes back with its name and its files, maybe in time for the step's repeat.
    if doomed == socket.gethostname() and not os.path.exists("crashed"):
        os.mkdir("crashed")
        os.kill(int(Path(f"/proc/{os.getppid()}/stat").read_text().split()[3]), signal.SIGKILL)
        os._exit(1)  # That was its supervisor, the parent of its template.
    opt.step()


def train_through_a_crash(doomed, workers):
    torch.manual_seed(0)
    net = torch.nn.Linear(4, 2).double()
    batches = [[rows] for rows in torch.randn(6, 12, 4).double()]
    strategy, here = om.MirroredStrategy(), copy.deepcopy(net)
    model, opt = strategy.replicate(net, torch.optim.SGD(net.parameters(), lr=0.1))
    for index, batch in enumerate(strategy.distribute(batches)):
        strategy.run(step, model, opt, batch, doomed if index == 2 else None)
        if index == 3:
            om.fetch(model)
            om.wait_for_workers(workers, timeout=300)  # Docker starts it again.
    opt = torch.optim.SGD(here.parameters(), lr=0.1)
    for batch in batches:
        step(here, opt, batch)
    torch.testing.assert_close(om.fetch(model).state_dict(), here.state_dict())
    assert strategy.num_replicas == workers


def main():
    workers = om.get_server_def().cluster.as_dict()["worker"]
    assert not any(map(reachable, workers.values()))
    first, second, *_ = (f"/job:worker/task:{index}" for index in workers)

    data = torch.arange(2**21, dtype=torch.float32)
    with om.device(second):
        doubled = om.to(data, first) * 2
        doomed = om.function(lambda: socket.gethostname())()
    assert torch.equal(om.fetch(doubled), 2 * data)

    train_through_a_crash(doomed, len(workers))
    print(doomed)


if __name__ == "__main__":
    with om.connect():
        main()
