"""Counts the bytecode instructions that all the threads of this process execute.

Virtual machines often have no hardware counters, and these need none. Native code is not counted.
"""

from __future__ import annotations

import atexit
import ctypes
import sys
import threading
from types import FrameType

_executed = 0  # Guarded by the GIL, which CPython does not give up inside a `+=` on an int.


def executed() -> int:
    """How many since `start`."""
    return _executed


if sys.version_info >= (3, 12):

    def _count(code: object, offset: int) -> None:
        global _executed
        _executed += 1

    def start() -> None:
        """The process is many times slower from now on."""
        tool, event = sys.monitoring.PROFILER_ID, sys.monitoring.events.INSTRUCTION
        sys.monitoring.use_tool_id(tool, "benchmarks")
        sys.monitoring.register_callback(tool, event, _count)
        sys.monitoring.set_events(tool, event)

else:
    _TRACE_OPCODE = 7
    _POINTER = ctypes.c_void_p

    def _count(_: int | None, frame: FrameType, event: int, argument: int | None) -> int:
        global _executed
        if event == _TRACE_OPCODE:
            _executed += 1
        else:
            frame.f_trace_opcodes = True
        return 0

    _tracer = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.py_object, ctypes.c_int, _POINTER)(
        _count
    )

    def _call(name: str, *arguments: object) -> int | None:
        prototype = ctypes.PYFUNCTYPE(_POINTER, *[_POINTER] * len(arguments))
        result: int | None = prototype((name, ctypes.pythonapi))(*arguments)
        return result

    def _trace_new_thread(frame: FrameType, event: str, argument: object) -> None:
        _call("PyEval_SetTrace", _tracer, None)

    def _trace_running_threads(tracer: object) -> None:
        # Only the C API of Python 3.11 can trace a thread that is already running. This thread
        # keeps the GIL meanwhile, so that none of the others ends.
        interval = sys.getswitchinterval()
        sys.setswitchinterval(60)
        thread = _call("PyInterpreterState_ThreadHead", _call("PyInterpreterState_Get"))
        while thread:
            _call("_PyEval_SetTrace", thread, tracer, None)
            thread = _call("PyThreadState_Next", thread)
        sys.setswitchinterval(interval)

    def start() -> None:
        """The process is many times slower from now on."""
        threading.settrace(_trace_new_thread)
        _trace_running_threads(_tracer)
        # Python frees the tracer before its last code runs.
        atexit.register(_trace_running_threads, None)
