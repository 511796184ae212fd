"""Ids that processes pick without asking each other."""

from __future__ import annotations

import os
import random

# Ids need only differ. Asking the system for each would give up the GIL on hot paths.
_random = random.Random()
os.register_at_fork(after_in_child=_random.seed)


def random_id() -> int:
    """Never 0, and far enough below 2**63 to count up from without meeting another."""
    return _random.getrandbits(62) + 1
