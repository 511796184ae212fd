"""Drives simulated replicas with a real strategy, beside a real coordinator."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import math
import socket
import time
import types
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch

import opmesh as om
from benchmarks.measuring import check
from benchmarks.scale.channels import Network
from benchmarks.scale.metering import Cost, Loop, cpu_seconds
from benchmarks.scale.replicas import Replica, World
from opmesh._functions import internal
from opmesh._session.ambient import current_client
from opmesh._training.controller import watchdog
from opmesh_protos.v1.worker_pb2 import Hello
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.collectives.control import joining, relay, rendezvous
from opmesh_runtime.collectives.protocol.formation import numerically
from opmesh_runtime.engine import links
from opmesh_runtime.membership import directory, registration
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.transport import bundling, outbox
from opmesh_runtime.transport.link import Link

#: Each replica's share has so many float32 rows and columns.
STEPS, ROWS, COLUMNS = 10, 4, 16
_IDLE_SECONDS = 5.0

#: By whom it is borne.
Costs = dict[str, Cost]


class Figures(NamedTuple):
    step: Costs
    #: From a loss in the middle of a step until that step is done.
    recovery: Costs
    #: The share of a core that the coordinator takes while nothing happens.
    idle: float


@dataclasses.dataclass
class _Client:
    cost: Cost = dataclasses.field(default_factory=Cost)
    alive: bool = True


def step(batch: torch.Tensor) -> None:
    """The replicas have their own."""


def simulate(count: int, idle_seconds: float = _IDLE_SECONDS) -> Figures:
    loop, client, batch = Loop(), _Client(), torch.zeros(ROWS * count, COLUMNS)
    with om.local_cluster(workers=0) as cluster, contextlib.ExitStack() as stack:
        context, coordinator = current_client().context.description, cluster.pid("coordinator")
        world = World(loop, cluster.address, Credentials(cluster.token), context)
        stack.enter_context(_patched(world, client))
        # First, or it would tell each worker that every other has gone.
        stack.callback(cluster.kill, "coordinator")
        stack.callback(_disconnect)
        replicas = [_start(world, stack) for _ in range(count)]
        loop.run_until(lambda: len(world.replicas) == count)
        loop.run_until(lambda: all(replica.directory.tasks for replica in replicas))
        replicas.sort(key=lambda replica: numerically(replica.name))
        strategy = loop.await_thread(client.cost, om.MirroredStrategy)

        def measure(work: Callable[[], object], repeats: int = 1) -> Costs:
            def read() -> list[Cost]:
                return [
                    dataclasses.replace(client.cost),
                    dataclasses.replace(loop.coordinator, seconds=cpu_seconds(coordinator)),
                    *(dataclasses.replace(replica.cost) for replica in replicas),
                ]

            before = read()
            for _ in range(repeats):
                work()
            spent = [now.since(then, repeats) for now, then in zip(read(), before, strict=True)]
            busiest = max(spent[3:], key=lambda cost: cost.messages)
            return {
                "client": spent[0],
                "coordinator": spent[1],
                "rank 0": spent[2],
                "other": busiest,
            }

        def run() -> int:
            (shares,) = strategy.distribute([batch], prefetch=0)
            return len(strategy.run(step, shares).values)

        def train() -> None:
            check(loop.await_thread(client.cost, run), sum(replica.alive for replica in replicas))

        def recover() -> None:
            victim = replicas[count // 2]
            victim.doomed = True
            train()
            lost = victim.endpoint.supervisor
            views = [view for r in replicas for view in (r.supervisor, r.directory)]
            loop.run_until(lambda: all(view.is_lost(lost) for view in views))

        train()
        gc.freeze()  # Or each process would pay for looking through all the others' objects.
        stack.callback(gc.unfreeze)
        until = time.monotonic() + idle_seconds
        idle = measure(lambda: loop.run_until(lambda: time.monotonic() > until))["coordinator"]
        figures = Figures(measure(train, STEPS), measure(recover), idle.seconds / idle_seconds)
        check({replica.history.finished for replica in replicas if replica.alive}, {STEPS + 2})
    return figures


def _disconnect() -> None:
    """Or the client would wait for the replicas as it closes."""
    for link in current_client().context.links.to_engines():
        link.end(UnavailableError("The simulation is over."))


def _start(world: World, stack: contextlib.ExitStack) -> Replica:
    port = stack.enter_context(socket.socket())  # It is ours, so it leads to no other program.
    port.bind(("127.0.0.1", 0))
    return Replica(world, f"127.0.0.1:{port.getsockname()[1]}")


@contextlib.contextmanager
def _patched(world: World, client: _Client) -> Iterator[None]:
    """The replicas take turns on one thread, so nobody gets timers, for which most are late."""
    loop, own_links = world.loop, current_client().context.links
    no_timers = types.SimpleNamespace(spawn=lambda *args, **options: None)
    metered = types.SimpleNamespace(spawn=lambda work, name: loop.spawn(client.cost, work))

    def as_client(function: Callable[..., object]) -> Callable[..., None]:
        return lambda *args: loop.post(client.cost, functools.partial(function, *args))

    def dial(link: Link, hello: Hello, *_: object) -> None:
        world.replicas[link.peer.incarnation].serve(client, hello.sender, link)

    with (
        contextlib.closing(Network(loop)) as network,
        mock.patch.object(directory, "open_channel", network.open_channel),
        mock.patch.object(rendezvous, "open_channel", network.open_channel),
        mock.patch.object(directory, "ReconnectingStream", network.stream),
        mock.patch.object(registration, "ReconnectingStream", network.stream),
        mock.patch.object(links, "dial", as_client(dial)),
        mock.patch.object(own_links, "lose", as_client(own_links.lose)),
        mock.patch.object(internal, "threads", metered),
        # No thread would write what is too much to write at once.
        mock.patch.multiple(outbox, _ITEMS_AT_ONCE=math.inf, _BYTES_AT_ONCE=math.inf),
        contextlib.ExitStack() as stack,
    ):
        for module in (relay, joining, bundling, watchdog):
            stack.enter_context(mock.patch.object(module, "threads", no_timers))
        yield
