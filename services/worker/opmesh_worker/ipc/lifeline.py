"""Has the kernel kill a process group when its supervisor ends, whatever the group is doing."""

from __future__ import annotations

import fcntl
import os
import select
import signal


def hold(pipe: int) -> None:
    """Takes the reading end of a pipe that nobody writes to. The caller must lead its group.

    When the other end closes, the kernel signals the pipe's owner. Unlike the signal for a parent's
    death, that reaches the processes that functions start, and need not come from the parent.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    os.set_inheritable(pipe, True)
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    if poller.poll(0):  # It has closed already.
        os.killpg(0, signal.SIGKILL)
