"""One child process, as its supervisor holds it."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import OpmeshError, UnavailableError
from opmesh_runtime.base.promise import Promise
from opmesh_worker.ipc.activity import ActiveCall, ActivityReader
from opmesh_worker.ipc.control import (
    ControlSocket,
    Request,
    datagram_pair,
    receive_datagram,
    send_datagram,
)
from opmesh_worker.ipc.messages import Descriptors, Exit, Start

_KEPT_BYTES = 16 << 10
_PIECE_BYTES = 64 << 10


class Child:
    """A process that the template has been asked for. It takes requests before it exists.

    A thread of its own copies its output to the supervisor's, accepts its requests, and waits for
    its end. That thread owns the attributes.

    Attributes:
        pid: 0 until it has been forked.
        exited: By then the three attributes below are final.
        written: The end of what it wrote to its own stdout and stderr.
        printed: The end of what its functions printed, which went to their callers.
        last_calls: What it was running as it ended.
    """

    def __init__(self, template: socket.socket) -> None:
        self.pid = 0
        self.forked: Promise[None] = Promise()
        self.exited: Promise[Exit] = Promise()
        self.written, self.printed, self.last_calls = b"", "", list[ActiveCall]()
        #: Answers its requests. Whoever gives it a context sets this first.
        self.on_request: Callable[[Any], object] = lambda message: None
        self._started: Promise[None] = Promise()
        self._lock = threading.Lock()  # Guards `_questions`, and the closing of `_lifeline`.
        self._questions: dict[type, Promise[Any]] = {}
        with contextlib.ExitStack() as undo, contextlib.ExitStack() as theirs:

            def pipe(reading: contextlib.ExitStack, writing: contextlib.ExitStack) -> Any:
                ends = zip((reading, writing), os.pipe(), ("rb", "wb"), strict=True)
                return [stack.enter_context(open(fd, mode, 0)) for stack, fd, mode in ends]

            def pair() -> Any:
                return list(
                    map(contextlib.ExitStack.enter_context, (undo, theirs), datagram_pair())
                )

            (self._status, status), (control, their_control) = pair(), pair()
            (out, stdout), (err, stderr) = pipe(undo, theirs), pipe(undo, theirs)
            lifeline, self._lifeline = pipe(theirs, undo)
            self.control, self.activity = ControlSocket(control), ActivityReader()
            undo.callback(self.activity.close)
            self._outputs = {out.fileno(): 1, err.fileno(): 2}
            ends = (status, stdout, stderr, their_control, lifeline)
            given = Descriptors(*[end.fileno() for end in ends], self.activity.fd)  # type: ignore[call-arg]
            send_datagram(template, None, given)
            self._cleanup = undo.pop_all()
        threading.Thread(target=self._follow, name="opmesh-child", daemon=True).start()

    def start(self, start: Start) -> None:
        """Gives it its context. That must be its first request, so questions wait until then."""
        try:
            self.control.tell(start)
        except OSError:  # It has died, or this process has no descriptor to spare.
            self.kill()
        self._started.resolve(None)

    def question(self, message: object) -> Promise[Any]:
        """Asks without waiting. A child that holds the GIL gets one of each kind, however long."""
        with self._lock:
            if (answer := self._questions.get(type(message))) is not None and not answer.done:
                return answer
            answer = self._questions[type(message)] = Promise()

        def ask() -> None:
            self._started.wait()
            try:
                answer.resolve(self.control.ask(message))
            except OpmeshError as error:
                answer.fail(error)
            except OSError:
                answer.fail(UnavailableError("The process has ended."))

        threads.spawn(ask, "opmesh-question", may_wait=True)
        return answer

    def kill(self) -> None:
        """And the processes that it has started. It does not wait."""
        with self._lock:
            if self.pid and not self._lifeline.closed:
                with contextlib.suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
            self._lifeline.close()

    def _follow(self) -> None:
        ended = self._serve_until_exit()
        for fd in self._outputs:
            os.set_blocking(fd, False)
            with contextlib.suppress(BlockingIOError):
                self._copy(fd)
        self.printed, self.last_calls = self.activity.printed(), self.activity.calls()
        if ended.code is None:
            self.kill()
        with self._lock:
            self._cleanup.close()
        self.on_request = lambda message: None  # It refers back to this child.
        self.exited.resolve(ended)

    def _serve_until_exit(self) -> Exit:
        """The template tells of the end. Should that die first, the control socket does."""
        status, control = self._status.fileno(), self.control.channel.fileno()
        poller, witnesses = select.poll(), {status, control}
        for fd in (*witnesses, *self._outputs):
            poller.register(fd, select.POLLIN)
        while witnesses:
            for fd, _ in poller.poll():
                try:
                    if fd in self._outputs:
                        self._copy(fd)
                    elif fd == control:
                        self._accept()
                    elif isinstance(news := receive_datagram(self._status)[0], Exit):
                        return news
                    else:
                        self.pid = news
                        self.forked.resolve(None)
                except OSError:
                    poller.unregister(fd)
                    witnesses.discard(fd)
        return Exit(None, 0)

    def _copy(self, fd: int) -> None:
        if not (data := os.read(fd, _PIECE_BYTES)):
            raise BlockingIOError("Nothing more will come.")
        self.written = (self.written + data)[-_KEPT_BYTES:]
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(self._outputs[fd], data) :]

    def _accept(self) -> None:
        def serve(request: Request) -> None:
            with contextlib.suppress(OSError), request as message:
                request.answer(lambda: self.on_request(message))

        if (request := self.control.accept()) is not None:
            threads.spawn(lambda: serve(request), "opmesh-question", may_wait=True)
