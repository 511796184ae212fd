"""Turns a failure's message into the exception that the user sees."""

from __future__ import annotations

import contextlib
import io
import linecache
import re
from collections.abc import Sequence

from opmesh._session.classes import ClassKeepingUnpickler
from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base import error_codec

#: The attribute under which an exception in a function keeps the failure that it stands for.
INHERITED = "_opmesh_failure"

_BARE_FRAME = re.compile(r'^  File "(.+)", line (\d+), in .+\n(?!    )', re.MULTILINE)


def exception_for(errors: Sequence[common_pb2.Error]) -> BaseException:
    """The first error, with a note for each other one that says something else."""
    first = errors[0]
    exception: BaseException = error_codec.from_proto(first)
    if first.traceback:
        exception.__cause__ = error_codec.RemoteTraceback(
            f"\n{_BARE_FRAME.sub(_quote, first.traceback)}"
        )
    if first.pickled_exception:
        # If its class does not exist here, the message names it.
        with contextlib.suppress(Exception):
            cause = exception.__cause__
            exception = ClassKeepingUnpickler(io.BytesIO(first.pickled_exception)).load()
            exception.__cause__ = cause
    for message in dict.fromkeys(error.message for error in errors):
        if message != first.message:
            exception.add_note(f"Also: {message}")
    return exception


def _quote(frame: re.Match[str]) -> str:
    """Adds the source line, which a worker lacks for a notebook's cell or another host's file."""
    line = linecache.getline(frame[1], int(frame[2])).strip()
    return f"{frame[0]}    {line}\n" if line else frame[0]
