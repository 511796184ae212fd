"""A script that runs a module, and kills its process group when a pipe ends.

The worker holds the pipe's other end. So however the worker dies, pip and its compilers die too.

    python run_pip.py PIPE MODULE [ARGUMENT...]
"""

import os
import runpy
import signal
import sys
import threading


def _die_with(pipe: int) -> None:
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _, descriptor, *sys.argv = sys.argv
    threading.Thread(target=_die_with, args=(int(descriptor),), daemon=True).start()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
