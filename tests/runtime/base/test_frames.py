"""Looking at a thread's stack, as a cancellation does."""

import subprocess
import sys

# A collection begins at each allocation in turn, with a thread-local among the garbage.
SCRIPT = """
import gc, threading
from opmesh_runtime.base.threads import frame_of

for allocations in range(1, 20):
    gc.collect()
    gc.set_threshold(allocations)
    garbage = [threading.local()]
    garbage.append(garbage)
    del garbage
    name = frame_of(threading.get_ident()).f_code.co_name
print(name, gc.isenabled())
"""


def test_a_collection_at_that_moment_does_not_deadlock_the_process():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=60, check=True
    )
    assert done.stdout == "all_frames True\n"
