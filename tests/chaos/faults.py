"""The kinds of fault, and the draw of a round's. Each is over when its function returns."""

import contextlib
import itertools
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from tests.coordinator.harness import gone, until
from tests.outages import frozen, frozen_whole

_turns = itertools.count()

# Some end before anyone notices, and some after the liveness timeout. A few outlast gRPC's
# connections, which are given up after 9 s of silence, or even the retries that follow.
_SPELLS, _SPELL_WEIGHTS = [(0.05, 2), (2, 6), (9, 15), (20, 35)], [30, 24, 3, 1]


class Fault(NamedTuple):
    kind: str
    nodes: list
    #: How many seconds into its round it comes, and how many it lasts.
    delay: float
    spell: float

    def __str__(self):
        names = " and ".join(node.name for node in self.nodes)
        spell = f" for {self.spell:.1f} s" if self.spell else ""
        return f"{self.kind} {names}".strip() + spell

    def strike(self, site):
        KINDS[self.kind].strike(site, self.spell, *self.nodes)


def _kill(site, spell, worker):
    worker.end()


def _terminate(site, spell, worker):
    code = worker.end(signal.SIGTERM)
    assert code == 0, f"{worker.name} answered SIGTERM with exit code {code}"


def _crash(site, spell, worker):
    """One client's process, if it has any."""
    if pids := site.client_processes().get(worker, []):
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pids[next(_turns) % len(pids)])
            process.kill()
            until(lambda: gone(process))


def _join(site, spell, worker):
    worker.launch()


def _restart(number):
    def restart(site, spell, node):
        node.end(number)
        time.sleep(spell)
        node.launch()

    return restart


def _lasting(outage):
    def strike(site, spell, *nodes):
        with outage(*nodes):
            time.sleep(spell)

    return strike


def _reapply(site, spell):
    site.clients[0].ask("rearrange", dict)


def _swap(site, spell, first, second):
    names = {first.address: second.address, second.address: first.address}
    site.clients[0].ask("rearrange", lambda old: {i: names.get(a, a) for i, a in old.items()})


def _leave_out(site, spell, worker):
    address = worker.address

    def without(workers):
        return {index: other for index, other in workers.items() if other != address}

    def with_it(workers):
        others = without(workers)
        return {**others, min(set(range(len(others) + 1)) - set(others)): address}

    site.clients[0].ask("rearrange", without)
    time.sleep(spell)
    site.clients[0].ask("rearrange", with_it)


class Kind(NamedTuple):
    strike: Callable
    weight: int
    #: For each node that it acts on, the part that this must be able to play.
    parts: tuple[str, ...]
    lasts: bool = True
    cuts: bool = False


_freeze = _lasting(lambda node: frozen_whole(node.pid))
_freeze_supervisor = _lasting(lambda node: frozen(node.pid))
_cut_off = _lasting(lambda node: node.host.cut_off())
_cut = _lasting(lambda first, second: first.host.cut_from(second.host))

KINDS = {
    "SIGKILL": Kind(_kill, 10, ("mortal worker",), lasts=False),
    "SIGTERM": Kind(_terminate, 6, ("mortal worker",), lasts=False),
    "crash a client's process on": Kind(_crash, 8, ("worker",), lasts=False),
    "freeze the supervisor of": Kind(_freeze_supervisor, 3, ("worker",)),
    "join": Kind(_join, 30, ("vacancy",), lasts=False),
    "freeze": Kind(_freeze, 10, ("any",)),
    "cut off": Kind(_cut_off, 8, ("any",), cuts=True),
    "cut between": Kind(_cut, 8, ("any", "service"), cuts=True),
    "reapply the server_def": Kind(_reapply, 2, (), lasts=False),
    "swap the tasks of": Kind(_swap, 3, ("worker", "worker"), lasts=False),
    "leave out": Kind(_leave_out, 3, ("worker",)),
    "kill and restart": Kind(_restart(signal.SIGKILL), 6, ("coordinator",)),
    "stop and restart": Kind(_restart(signal.SIGTERM), 2, ("coordinator",)),
    "replace": Kind(_restart(signal.SIGKILL), 1, ("second client",), lasts=False),
}


def draw(chance, site, spared, most):
    """Up to three faults that overlap. None touches `spared`, since some replica must survive."""
    workers = [worker for worker in site.workers if worker.pid and worker is not spared]
    able = {
        "worker": workers,
        # One worker lives through the whole run, so that a slow leak would show in it.
        "mortal worker": [worker for worker in workers if worker is not site.workers[0]],
        "vacancy": [worker for worker in site.workers if not worker.pid],
        "coordinator": [site.coordinator],
        "second client": site.clients[1:],
        "service": [*workers, *workers, site.coordinator],
        "any": [*workers, *workers, site.coordinator, *site.clients],
    }
    names = [name for name, kind in KINDS.items() if site.network or not kind.cuts]
    faults, taken, count = [], [], min(most, chance.randint(1, 3))
    while len(faults) < count:
        (name,) = chance.choices(names, [KINDS[name].weight for name in names])
        kind, nodes = KINDS[name], []
        with contextlib.suppress(IndexError):  # Nobody is left for a part.
            for part in kind.parts:
                nodes.append(chance.choice([n for n in able[part] if n not in taken + nodes]))
            (span,) = chance.choices(_SPELLS, _SPELL_WEIGHTS)
            spell = chance.uniform(*span) if kind.lasts else 0
            # Some come just as the cluster recovers from another, and some as a worker joins.
            delay = chance.uniform(0, chance.choice([0.1, 1, 4]))
            faults.append(Fault(name, nodes, delay, spell))
            taken += nodes
    return faults
