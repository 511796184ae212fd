"""Reads the client's standard input in a way that can be given up.

A thread that stayed blocked in `input()` would take the program's next line, and at exit Python
would abort on the lock that it holds.
"""

from __future__ import annotations

import builtins
import contextlib
import os
import select
import sys
from collections.abc import Callable
from types import BuiltinFunctionType

from opmesh_runtime.base import threads
from opmesh_runtime.base.promise import WAIT_SLICE, Promise


def show(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):  # It may have been closed.
        sys.stdout.write(text)
        sys.stdout.flush()


class LineReader:
    """Asks for lines. One thread at a time may use it."""

    def __init__(self) -> None:
        # The `input()` that a notebook is still showing, although its reader has given up.
        self._unanswered: Promise[str | None] | None = None
        self._ended: list[object] = []

    @property
    def ended(self) -> bool:
        """Whether the present standard input has nothing more to give."""
        return any(stream is sys.stdin for stream in self._ended)

    def read(self, prompt: str, check: Callable[[], None]) -> str | None:
        """A line, or "" for Ctrl-D at a terminal, or None if there is no more input.

        `check` raises to end the wait.
        """
        stream = sys.stdin
        if not isinstance(builtins.input, BuiltinFunctionType):  # As in a notebook.
            return self._from_input(prompt, check)
        try:
            descriptor = stream.fileno()
        except (OSError, ValueError, AttributeError):
            descriptor = None
        if descriptor is None:
            line = self._from_input(prompt, check)
        else:
            show(prompt)
            line = _from_file(descriptor, stream.readline, check)
        if line is None:
            self._ended = [stream]
        return line

    def _from_input(self, prompt: str, check: Callable[[], None]) -> str | None:
        answer = self._unanswered
        if answer is None or answer.done:
            answer = self._unanswered = Promise()
            threads.spawn(lambda: _input(prompt, answer), "opmesh-input")
        else:
            show(prompt)
        while not answer.wait(WAIT_SLICE):
            check()
        return answer.value


def _input(prompt: str, answer: Promise[str | None]) -> None:
    try:
        with contextlib.suppress(Exception):  # Each kind of notebook has its own for "no input".
            answer.resolve(input(prompt) + "\n")
    finally:
        answer.resolve(None)


def _from_file(
    descriptor: int, readline: Callable[[], str], check: Callable[[], None]
) -> str | None:
    """It reads through `sys.stdin`, whose buffer may have lines that `select` cannot see."""
    poll, line, first = select.poll(), "", True
    poll.register(descriptor, select.POLLIN)
    while not line.endswith("\n"):
        ready = poll.poll(0 if first else WAIT_SLICE * 1000)
        check()
        if ready or first:
            try:
                text = _without_blocking(descriptor, readline)
            except UnicodeDecodeError as error:
                show(f"*** {error}\n")
                continue
            except (OSError, ValueError):
                return None
            if ready and not text:
                return f"{line}\n" if line else "" if os.isatty(descriptor) else None
            line, first = line + text, False
    return line


def _without_blocking(descriptor: int, readline: Callable[[], str]) -> str:
    blocking = os.get_blocking(descriptor)
    os.set_blocking(descriptor, False)
    try:
        return readline()
    except BlockingIOError:
        return ""
    finally:
        os.set_blocking(descriptor, blocking)
