"""Kills a worker, by SIGKILL, at a named point of mirrored training."""

import socket
from pathlib import Path

import torch

import opmesh as om
from opmesh._training.replica import mirrored_state, replica
from opmesh_runtime.collectives.backends.shared_memory import SharedMemoryBackend
from opmesh_runtime.collectives.backends.sockets import SocketBackend
from opmesh_runtime.collectives.control import member
from tests.client.training.oracle import (
    assert_in_step,
    assert_same_model,
    batches,
    loss_of,
    network,
)
from tests.stopping import kill_own_worker, worker_pid


def whoami():
    """A process id alone would not do: every container has the same ones."""
    return f"{socket.gethostname()}-{worker_pid()}"


class Fault:
    """It fires once, in the process of one task, and leaves a file to show that it has."""

    def __init__(self, task, folder, where, at=None):
        self.where, self.at, self.victim = where, at, om.remote_call(whoami, target=task)
        self._marker = Path(folder, f"{self.victim} {where}")
        patched = {
            "recovery": (replica.Replica, "reconfigure"),
            "copy": (mirrored_state, "_batched"),
        }
        if where in patched:
            om.remote_call(self._patch, *patched[where], target=task)

    @property
    def fired(self):
        return self._marker.exists()

    def reach(self, where, number):
        if whoami() != self.victim or number != self.at:
            return
        if where == self.where:
            self._die()
        elif (where, self.where) == ("before the reduction", "during the reduction"):
            # The members have agreed by the time of any of these.
            for backend in (SocketBackend, SharedMemoryBackend):
                self._patch(backend, "all_reduce")
            self._patch(member._OnFastPath, "combine")

    def _patch(self, owner, name):
        setattr(owner, name, lambda *_: self._die())

    def _die(self):
        self._marker.touch()
        kill_own_worker()


def faulty_step(model, opt, applied, batch, number, faults=(), accumulate=1):
    """`applied` is a replicated list, which shows how often each run took effect."""

    def reach(where):
        for fault in faults:
            fault.reach(where, number)

    applied.append(number)
    last = (number + 1) % accumulate == 0
    loss = loss_of(model, batch)
    reach("before the reduction")
    if last:
        loss.backward()
        reach("after the reduction")
        hook = opt.register_step_post_hook(lambda *_: reach("in the optimizer's step"))
        opt.step()
        hook.remove()
        opt.zero_grad()
        reach("after the step")
    else:
        with om.replica_context().no_sync():
            loss.backward()
    return loss.detach()


def check_training_through_kills(cluster, folder):
    """Three of the cluster's four workers die around a reduction, and one more joins."""
    data = batches(*[7, 5, 2, 6] * 4)
    model = network()
    objects = (model, torch.optim.AdamW(model.parameters(), lr=0.01), [])
    strategy = om.MirroredStrategy()
    handles = strategy.replicate(*objects)
    places = [(0, "before the reduction", 2), (3, "during the reduction", 5)]
    places += [(1, "after the reduction", 12)]
    faults = [Fault(f"/job:worker/task:{i}", folder, *rest) for i, *rest in places]
    results, counts = [], []
    for number, batch in enumerate(strategy.distribute(data)):
        results.append(strategy.run(faulty_step, *handles, batch, number, faults))
        if number == 8:
            strategy.barrier()
            counts.append(strategy.num_replicas)
            cluster.add_worker()
            counts.append(strategy.num_replicas)
    trained = om.fetch(handles)
    assert all(fault.fired for fault in faults)
    assert [*counts, strategy.num_replicas] == [2, 3, 2]
    assert_in_step(strategy, handles[0])
    ours = [strategy.reduce(result, "mean") for result in results]

    losses = [faulty_step(*objects, batch, number) for number, batch in enumerate(data)]
    assert_same_model(trained[0], model)
    assert trained[2] == list(range(len(data)))
    # A replica that dies after giving its gradients takes its result with it. On a fast path,
    # the members give theirs as they agree.
    whole = [n for n in range(len(data)) if n not in (5, 12)]
    torch.testing.assert_close([ours[n] for n in whole], [losses[n] for n in whole])
