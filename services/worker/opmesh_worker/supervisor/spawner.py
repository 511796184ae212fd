"""Runs the template, and keeps a child in hand so that a new client need not wait for a fork."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable

from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import OpmeshError, ResourceExhaustedError, UnavailableError
from opmesh_runtime.base.proc import describe_exit
from opmesh_runtime.base.promise import Promise
from opmesh_worker.ipc import messages
from opmesh_worker.ipc.control import datagram_pair, send_datagram
from opmesh_worker.supervisor.child import Child

_log = logging.getLogger(__name__)

# The next fork waits this long, so that it does not compete with the last one's first result.
_REFILL_DELAY = 0.02


class _TemplateProcess:
    """One life of the template."""

    def __init__(self, setup: messages.Setup) -> None:
        self.requests, theirs = datagram_pair()
        lifeline, self._lifeline = os.pipe()
        fds = (lifeline, theirs.fileno())
        # -P keeps files in the current folder from shadowing what it imports.
        command = [sys.executable, "-P", "-m", "opmesh_worker.context.template", *map(str, fds)]
        with theirs, open(lifeline, "rb"):
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, pass_fds=fds, process_group=0
            )
        assert self.process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self.process.stdin as stdin:
            pickle.dump(setup, stdin)
        #: The modules that it has been asked to import.
        self.preloaded: set[str] = set()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.requests.close()
        os.close(self._lifeline)


class Spawner:
    """The source of children. The template begins to import torch when this is made."""

    def __init__(self, setup: messages.Setup) -> None:
        self._setup = setup
        self._closed: Promise[None] = Promise()
        self._lock = threading.Lock()  # Guards the fields below, and the settling of `_closed`.
        self._template = _TemplateProcess(setup)
        self._ready: list[Child] = []  # Oldest first.

    def discover(self) -> messages.Offer:
        """Has a child find the devices, since a process that has used them cannot fork."""
        with self._lock:
            child = self._fork()
        try:
            offer: messages.Offer = child.control.ask(messages.Discover())
        except OSError:
            code = child.exited.result().code
            how = describe_exit(self._template.process.wait() if code is None else code)
            raise UnavailableError(
                f"The process that loads PyTorch and finds the devices {how}. "
                "Anything that it printed is above."
            ) from None
        finally:
            child.kill()
        child.exited.wait()  # Until then it may hold hardware that has only one owner.
        self._refill()
        return offer

    def take(self) -> Child:
        """A child that has been given nothing yet. It does not wait."""
        with self._lock:
            self._forget_the_dead()
            child = self._ready.pop(0) if self._ready else self._fork()
        threads.spawn(self._refill, "opmesh-fork", may_wait=True)
        return child

    def preload(self, modules: Iterable[str]) -> None:
        """Has the template import what one client's process has, since the next may need it too."""
        with self._lock, contextlib.suppress(OSError, OpmeshError):
            if new := [name for name in modules if name not in self._template.preloaded]:
                self._template.preloaded.update(new)
                send_datagram(self._template.requests, new)
                for older in self._ready[1:]:
                    older.kill()
                self._ready[1:] = [newer := self._fork()]
                prefer = functools.partial(self._prefer, newer)
                newer.forked.on_done(lambda _: threads.spawn(prefer, "opmesh-fork", may_wait=True))

    def close(self) -> None:
        with self._lock:
            self._closed.resolve(None)
            ready, self._ready = self._ready, []
        for child in ready:
            child.kill()
        for child in ready:
            child.exited.wait(1.0)  # So that the template, and not init, reaps it.
        self._template.close()

    def _prefer(self, newer: Child) -> None:
        """It has more imported than the one that has been kept meanwhile."""
        with self._lock:
            if newer in self._ready[1:]:
                self._ready.pop(0).kill()

    def _refill(self) -> None:
        self._closed.wait(_REFILL_DELAY)
        with self._lock, contextlib.suppress(OpmeshError):
            self._forget_the_dead()
            if not self._ready:
                self._ready.append(self._fork())

    def _forget_the_dead(self) -> None:
        self._ready = [child for child in self._ready if not child.exited.done]

    def _fork(self) -> Child:
        if self._closed.done:
            raise UnavailableError("The worker is stopping.")
        try:
            with contextlib.suppress(ConnectionError):
                return Child(self._template.requests)
            _log.warning("The process that forks the others has ended, and is started again")
            self._template, ended = _TemplateProcess(self._setup), self._template
            ended.close()
            return Child(self._template.requests)
        except OSError as error:
            raise ResourceExhaustedError(
                f"The worker cannot start another process ({error}). Raise its limits on "
                "processes and open files, or wait for other clients to finish."
            ) from None
