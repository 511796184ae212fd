"""A context's process that has started afresh, because a fork cannot change what is imported.

It runs as `python -m opmesh_worker.context FD`, and reads its orders from that descriptor.
"""

import atexit
import gc
import os
import pickle
import sys

from opmesh_runtime.tensors import allocator

if __name__ == "__main__":
    with open(int(sys.argv[1]), "rb") as orders:
        setup, descriptors, start = pickle.load(orders)
    allocator.tune()
    from opmesh_worker.context import main

    gc.freeze()
    atexit.register(os._exit, 0)  # As in the template.
    main.run(setup, descriptors, start)
