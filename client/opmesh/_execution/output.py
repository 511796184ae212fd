"""Takes what a function prints on a worker to the client, marked with the worker's task."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TextIO

from opmesh._execution.body import BodyContext, current_body
from opmesh._session import process
from opmesh._session.call_context import leaves_no_trace
from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.base.device_spec import short_task

_LONGEST_LINE = 1 << 16


class _Redirected:
    """A replacement for stdout or stderr. Outside a body it is the real stream."""

    def __init__(self, stream: TextIO, stderr: bool, note: Callable[[str], None]) -> None:
        self._stream, self._stderr, self._note = stream, stderr, note

    def write(self, text: str) -> int:
        body = current_body.get()
        if body is None or body.link is None:
            return self._stream.write(text)
        if leaves_no_trace():
            return len(text)
        self._note(text)
        pending = body.unfinished_lines[self._stderr] + text
        end = len(pending) if len(pending) > _LONGEST_LINE else pending.rfind("\n") + 1
        body.unfinished_lines[self._stderr] = pending[end:]
        for start in range(0, end, _LONGEST_LINE * 16):
            body.link.outbox.wait_for_room()
            _send(body, pending[start : min(end, start + _LONGEST_LINE * 16)], self._stderr)
        return len(text)

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def capture(note: Callable[[str], None]) -> None:
    """Redirects a context's process. `note` sees each text at once, since a crash may follow."""
    sys.stdout = _Redirected(sys.stdout, False, note)
    sys.stderr = _Redirected(sys.stderr, True, note)


def finish(body: BodyContext) -> None:
    for stderr, text in enumerate(body.unfinished_lines):
        if text:
            _send(body, text, bool(stderr))


def show(caller: BodyContext | None, output: worker_pb2.Output) -> None:
    """Takes a callee's output. On a worker, it goes on to the caller's own caller."""
    if caller is not None and caller.link is not None and process.is_worker:
        output.request = caller.request
        caller.link.send(worker_pb2.Item(output=output))
        return
    stream = sys.stderr if output.stderr else sys.stdout
    mark = f"[{short_task(output.task)}] "
    try:
        stream.write("".join(f"{mark}{line}\n" for line in output.text.splitlines()))
        stream.flush()
    except (OSError, ValueError, AttributeError):
        pass  # A closed stream must not end the link.


def _send(body: BodyContext, text: str, stderr: bool) -> None:
    assert body.link is not None
    output = worker_pb2.Output(
        request=body.request,
        task=body.client.engine.endpoint.task,
        text=text.encode(errors="backslashreplace").decode(),
        stderr=stderr,
    )
    body.link.send(worker_pb2.Item(output=output))
