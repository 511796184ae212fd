"""The client's half of debugging: whose turn it is at the prompt, and the pause of all timeouts.

Bodies call the functions at the end of this file, as they call an `om.py_function`.
"""

from __future__ import annotations

import itertools
import linecache
import os
import sys
import threading
import time
from dataclasses import dataclass, field
from types import ModuleType
from typing import Literal, NamedTuple

from opmesh._execution.body import present_body
from opmesh._functions.debugging import stdin
from opmesh._session.call_context import RunId
from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import CancelledError
from opmesh_runtime.base.promise import Promise, check_cancelled
from opmesh_runtime.engine.context import Context
from opmesh_runtime.transport.link import Link

# All in seconds. A pause lapses by itself, in case its client dies, and so has to be renewed.
_PAUSE, _RENEWAL = 60, 10.0
# A session that is running a command keeps the terminal for this long if it waits inside opmesh,
# where it may well wait for the next in the queue, and for that long in any case.
_WHILE_WAITING, _WHILE_RUNNING = 0.5, 10.0
_POLL = 0.01

#: What a session is to do instead of prompting.
Ending = Literal["continue", "quit", "cancel"]


class PromptAnswer(NamedTuple):
    line: str = ""
    ending: Ending | None = None


@dataclass(eq=False)
class _DebugSession:
    """One thread of one body, from when it stops until it continues."""

    label: str
    run: RunId | None
    context: Context
    link: Link
    over: Promise[Ending] = field(default_factory=Promise)
    #: Whether it wants a line.
    asking: bool = False
    #: When it last said that it waits inside opmesh.
    waited_at: float = 0.0
    #: Whether others have been let past it, since its last prompt.
    passed: bool = False


class _SessionEnded(Exception):
    pass


class _Terminal:
    """The queue of sessions for this process's standard input. The first has the turn."""

    def __init__(self) -> None:
        self._reader = stdin.LineReader()  # It belongs to the session that is `_reading`.
        self._lock = threading.Lock()  # Guards the fields below, and those of the sessions.
        self._sessions: dict[int, _DebugSession] = {}
        self._queue: list[_DebugSession] = []
        self._reading: _DebugSession | None = None
        # When a session was last given a line, or ended. That may be what the others wait for.
        self._active_at = 0.0
        # For each strategy, the runs that were last quit or interrupted, for late replicas.
        self._ended_runs: dict[int, tuple[set[RunId], Ending]] = {}
        self._serials = itertools.count(1)

    def open(self, id: int, session: _DebugSession) -> Ending | None:
        with self._lock:
            check_cancelled()  # Its `close` may have overtaken it.
            if (run := session.run) is not None and run.controller in self._ended_runs:
                runs, ending = self._ended_runs[run.controller]
                if run in runs:
                    return ending
            if self._reader.ended:
                return "continue"
            if not self._queue:
                self._active_at = time.monotonic()
            self._sessions[id] = session
            self._queue.append(session)
        threads.spawn(lambda: self._attend(id, session), "opmesh-debugger", may_wait=True)
        self._announce(session.context)
        return None

    def ask(self, id: int, text: str) -> PromptAnswer:
        """Waits for the session's turn, shows the text, and reads a line."""
        if (session := self._sessions.get(id)) is None:
            return PromptAnswer(ending="cancel")

        def check() -> None:
            # After Ctrl-C the next line is the program's, but the news comes by way of the worker.
            present_body().client.wait_for_notices()
            check_cancelled()
            if session.over.done:
                raise _SessionEnded

        line = None
        try:
            while not self._take_turn(session):
                session.over.wait(_POLL)
                check()
            if not self._reader.ended:
                before, newline, prompt = text.rpartition("\n")
                stdin.show(before + newline)
                if (line := self._reader.read(prompt, check)) is None:
                    stdin.show(
                        "\nThere is no more input for the debugger, so the program goes on.\n"
                    )
        except (_SessionEnded, CancelledError):
            if self._reading is session:
                stdin.show(f"\nThe debugger has left {session.label}, whose call has ended.\n")
            return PromptAnswer(ending=session.over.value or "cancel")
        finally:
            with self._lock:
                session.asking = session.passed = False
                if self._reading is session:
                    self._reading, self._active_at = None, time.monotonic()
        return PromptAnswer(ending="continue") if line is None else PromptAnswer(line)

    def note_waiting(self, id: int) -> None:
        with self._lock:
            if (session := self._sessions.get(id)) is not None:
                session.waited_at = time.monotonic()

    def close(self, id: int, quit: bool) -> None:
        with self._lock:
            if (session := self._sessions.pop(id, None)) is not None:
                self._end(session, "cancel")
                if quit and session.run is not None:
                    self._end_runs(session.run, "quit")

    def interrupt(self, controller: int) -> bool:
        """For Ctrl-C: ends the sessions of that strategy's runs, and says whether it had any."""
        with self._lock:
            runs = [s.run for s in self._queue if s.run and s.run.controller == controller]
            if runs:
                self._end_runs(min(runs), "cancel")
            return bool(runs)

    def _end_runs(self, run: RunId, ending: Ending) -> None:
        """Every run has a collective, so no replica can be further ahead than in the next."""
        runs = {run, run._replace(number=run.number + 1)}
        self._ended_runs[run.controller] = runs, ending
        for session in [each for each in self._queue if each.run in runs]:
            self._end(session, ending)

    def _end(self, session: _DebugSession, ending: Ending) -> None:
        if session.over.resolve(ending):
            self._queue.remove(session)
            self._active_at = time.monotonic()

    def _take_turn(self, session: _DebugSession) -> bool:
        with self._lock:
            session.asking = True
            if self._reading is not None or session.over.done:
                return False
            ahead = self._queue[: self._queue.index(session)]
            if not all(map(self._gives_way, ahead)):
                return False
            busy = [other.label for other in ahead if not other.passed]
            for other in ahead:
                other.passed = True
            self._queue.remove(session)
            self._queue.insert(0, session)
            self._reading = session
        for label in busy:
            stdin.show(
                f"\n{label} has not finished its command, and will get its prompt back later.\n"
            )
        return True

    def _gives_way(self, session: _DebugSession) -> bool:
        waits = session.waited_at > self._active_at + _WHILE_WAITING
        slow = time.monotonic() > self._active_at + _WHILE_RUNNING
        return not session.asking and (waits or slow)

    def _attend(self, id: int, session: _DebugSession) -> None:
        """Keeps time still for as long as the session lasts, which is no longer than its link."""

        def lost(_: object) -> None:
            self.close(id, quit=False)

        session.link.ended.on_done(lost)
        while not session.over.wait(_RENEWAL):
            self._announce(session.context)
        session.link.ended.discard(lost)
        self._announce(session.context)

    def _announce(self, context: Context) -> None:
        with self._lock:
            seconds = _PAUSE * any(session.context is context for session in self._queue)
            news = worker_pb2.Pause(client=context.id, serial=next(self._serials), seconds=seconds)
        news.namespace = context.namespace
        context.learn_pause(news)


_terminal = _Terminal()
interrupt = _terminal.interrupt


def open_session(id: int, label: str, run: RunId | None, by_breakpoint: bool) -> Ending | None:
    """Joins the queue, or says what to do instead. Only `breakpoint()` can be turned off."""
    if by_breakpoint and os.environ.get("PYTHONBREAKPOINT") == "0":
        return "continue"
    body = present_body()
    assert body.link is not None
    return _terminal.open(id, _DebugSession(label, run, body.client.context, body.link))


def ask(id: int, text: str) -> PromptAnswer:
    return _terminal.ask(id, text)


def show(text: str) -> None:
    stdin.show(text)


def note_waiting(id: int) -> None:
    _terminal.note_waiting(id)


def close_session(id: int, quit: bool) -> None:
    _terminal.close(id, quit)


def source_of(filename: str) -> list[str]:
    return linecache.getlines(filename)


def find_file(name: str) -> str | None:
    """The file of the module that pdb's `break` calls by that name, or by the end of its path."""
    ending = os.sep + name.removeprefix(os.sep).removesuffix(".py") + ".py"
    modules = [each for each in list(sys.modules.values()) if isinstance(each, ModuleType)]
    files = [str(vars(module).get("__file__")) for module in modules]
    return min((file for file in files if file.endswith(ending)), key=len, default=None)


def imports_of(module: str) -> dict[str, str]:
    """The modules among that one's globals, by the names that it has for them."""
    names = list(getattr(sys.modules.get(module), "__dict__", {}).items())
    return {name: value.__name__ for name, value in names if isinstance(value, ModuleType)}
