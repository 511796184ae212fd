import subprocess
import sys

SCRIPT = """
import os, sys
from opmesh_runtime.compat import grpc_channels

grpc_channels.preload()
threads, modules = len(os.listdir("/proc/self/task")), set(sys.modules)
sys.modules["grpc"].insecure_channel("127.0.0.1:1").close()
print(threads, set(sys.modules) - modules)
"""


def test_it_starts_no_thread_and_leaves_nothing_for_the_first_channel_to_import():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.stdout == "1 set()\n", done.stderr
