"""What the sockets between real processes are, and that they need no port but the workers' own."""

import gc
import socket
import ssl

import psutil
import pytest
import torch

import opmesh as om
from opmesh_runtime.collectives.backends.mesh import Mesh
from opmesh_runtime.transport.frame_socket import FrameSocket
from tests.support import W0, W1, W2

pytestmark = pytest.mark.slow


def kinds_of_socket():
    """For links and collectives: each one's family, and whether it is encrypted."""
    found = set()
    for owner in gc.get_objects():
        if type(owner) is Mesh:
            found |= {(s.family, isinstance(s, ssl.SSLSocket)) for s in owner._sockets.values()}
        elif type(owner) is FrameSocket and owner.fileno() >= 0:
            found.add((owner._socket.family, owner._tls is not None))
    listening = [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    return found, listening


@pytest.mark.parametrize(
    ("variables", "kind"),
    [
        ({}, (socket.AF_UNIX, False)),
        ({"OPMESH_SHARED_MEMORY": "0"}, (socket.AF_INET, True)),
        ({"OPMESH_SHARED_MEMORY": "0", "OPMESH_TLS": "off"}, (socket.AF_INET, False)),
    ],
    ids=["one host", "between hosts", "encryption off"],
)
def test_tcp_is_encrypted_unless_that_is_turned_off(fresh, monkeypatch, variables, kind):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with om.local_cluster(workers=3):
        for length in (1, 1, 1000, 5 << 20):
            parts = [torch.arange(length) * n for n in range(4)]
            totals = []
            for task, part in zip((W0, W1, W2, "/job:localhost"), parts, strict=True):
                with om.device(task):
                    totals.append(om.collective.all_reduce(part, 4, 1, 1, implementation="ring"))
            assert all(torch.equal(om.fetch(total), sum(parts)) for total in totals)
        for task in (W0, W1, W2):
            assert om.remote_call(kinds_of_socket, target=task) == ({kind}, [])
