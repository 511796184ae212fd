"""Measures work without a clock."""

import sys


def lines_run(work):
    """How many lines of Python this thread runs for it. Each turn of a comprehension is one."""
    count, outer = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(outer)
    return count
