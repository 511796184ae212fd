"""Tells the processes of a torchrun job which port the chief's coordinator has taken.

Any port that is worked out from MASTER_PORT may be another job's. So the coordinator takes a free
one, and the chief writes it in the store that torchrun keeps at MASTER_PORT.
"""

from __future__ import annotations

import contextlib
import time
from datetime import timedelta

from torch._C._distributed_c10d import TCPStore

from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.credentials import Credentials

_KEY = "opmesh/coordinator_port"
_STORE_TIMEOUT = timedelta(seconds=60)
_POLL_SECONDS = 0.1
_KNOCK_SECONDS = 2.0


def announce(master: Address, port: int) -> Address:
    """For the chief. Returns the coordinator's address."""
    _store(master).set(_KEY, str(port))
    return Address(master.host, port)


def find(master: Address, credentials: Credentials, patience: float) -> Address:
    """Waits for a port that answers, since the store outlives torchrun's restarts of the job."""
    store, deadline = _store(master), time.monotonic() + patience
    while time.monotonic() < deadline:
        if store.check([_KEY]):
            address = Address(master.host, int(store.get(_KEY)))
            with contextlib.closing(Directory(str(address), credentials)) as directory:
                if directory.try_connect(_KNOCK_SECONDS):
                    return address
        time.sleep(_POLL_SECONDS)
    raise UnavailableError(f"No coordinator was announced at {master} in {patience:g} s.")


def _store(master: Address) -> TCPStore:
    return TCPStore(master.host, master.port, is_master=False, timeout=_STORE_TIMEOUT)
