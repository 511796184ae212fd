"""Words how a context's process has died."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping

from opmesh_runtime.base.proc import describe_exit
from opmesh_runtime.membership.view import CRASHED
from opmesh_worker.projects import hide_values
from opmesh_worker.supervisor.child import Child

# With the rest of the message, these fit in a gRPC status.
_MOST_LINES, _LINE_BYTES, _OUTPUT_BYTES = 12, 200, 600
# What `faulthandler` writes that says nothing of the user's code.
_NOISE = re.compile(
    r'\s*$|Extension modules:|(Current thread|Stack) .*first\):|  File ".*/('
    r"opmesh(_runtime|_worker)?/(_?[a-z_]+/)+[a-z_]+|threading|contextlib)\.py\", line \d+ in "
)


def describe(child: Child, cause: str | None, env: Mapping[str, str]) -> str:
    """A clause, and then its last output. `cause` says why the supervisor killed it, if it did."""
    assert child.exited.value is not None
    code, peak_bytes = child.exited.value
    how = cause or ("has ended" if code is None else describe_exit(code))
    clause = f"{CRASHED} {how}"
    if child.last_calls:
        clause += f" while running {' '.join(child.last_calls[0].name.split())}"
    if peak_bytes:
        clause += f", having held up to {peak_bytes >> 20} MiB of memory"
    if code == -signal.SIGKILL and cause is None:
        clause += "; that is how the system ends a process when memory runs out"
    printed, written = child.printed, child.written.decode(errors="replace")
    printed, written = (hide_values(text, env) for text in (printed, written))
    lines = _last(printed.splitlines())
    lines += _last([line for line in written.splitlines() if not _NOISE.match(line)])
    return "\n".join([clause, "Its last output:", *lines] if lines else [clause])


def _last(lines: list[str]) -> list[str]:
    """Indented, and with nothing that could control a terminal."""
    kept, room = list[str](), _OUTPUT_BYTES
    for line in reversed(lines[-_MOST_LINES:]):
        data = "".join(c if c.isprintable() else " " for c in line).encode()[-_LINE_BYTES:]
        if (room := room - len(data) - 3) < 0:
            break
        kept.insert(0, f"  {data.decode(errors='ignore')}")
    return kept
