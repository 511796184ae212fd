"""Whatever the store holds, a rank meets the others or raises an opmesh error.

An input has the rank's number, and the values of the other rank's keys. No socket is opened.
"""

import contextlib
import json
import os
from unittest import mock

from opmesh._distributed.standalone import rendezvous
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.transport import versions
from opmesh_runtime.transport.rank_sockets import Location
from tests.fuzz import mutation

ROUNDS = 20
_NONCE, _SETTINGS = (
    "ab" * 16,
    f"opmesh {versions.own_versions().opmesh}, OPMESH_TOKEN unset, TLS on",
)
_OWN, _OTHER = [_NONCE, "here", True, _SETTINGS], ["cd" * 16, "there", False, _SETTINGS]
_LOCATION = ["here", "opmesh-1", "127.0.0.1:1"]
_SAMPLES = [
    {"own": 0, "card": _OTHER, "location": _LOCATION},
    {"own": 1, "job": "ef" * 16, "cards": [_OTHER, _OWN], "location": _LOCATION},
    {"own": 0, "card": _OWN, "location": ["here", "opmesh-1", ""], "failure": [True, "it failed"]},
]
SEEDS = [json.dumps(sample).encode() for sample in _SAMPLES]
mutate = mutation.of_json(_SAMPLES)


class _Store(dict):
    """It has what the rank has set, and answers for any other rank from the input."""

    set = dict.__setitem__

    def __init__(self, others):
        self._others = {"told": True, **others}

    def check(self, keys):
        return all(key in self or self._kind(key) in self._others for key in keys)

    def get(self, key):
        if key in self:
            return self[key].encode()
        value = self._others[self._kind(key)]
        text = value if isinstance(value, str) else json.dumps(value)
        return text.encode(errors="surrogatepass")

    def _kind(self, key):
        return key.rstrip("/01").rpartition("/")[2]


class _Sockets:
    """It reads a location as dialling would."""

    location = Location("here", "opmesh-0", "127.0.0.1:2")

    def __init__(self, job, own, credentials, host, ip):
        job.encode()
        self.connected = Promise()

    def connect(self, purpose, rank):
        host, unix_name, address = self.locations[rank]
        if host == self.location.host:
            assert len(unix_name.encode()) < 100
        else:
            Address.parse(address)
        return self.connected

    def close(self):
        pass


def check(data):
    try:
        others = dict(json.loads(data))
    except (ValueError, TypeError, RecursionError):
        others = dict.fromkeys(("job", "card", "cards"), data.decode(errors="replace"))
    with (
        mock.patch.dict(os.environ, clear=True),
        mock.patch.object(rendezvous.secrets, "token_hex", lambda size: _NONCE),
        mock.patch.multiple(
            rendezvous,
            RankSockets=_Sockets,
            sharing_is_on=lambda: True,
            _host=lambda: "here",
            _loopback=lambda: "127.0.0.1",
            outward_ip=lambda allow_ipv6: "127.0.0.1",
        ),
        contextlib.suppress(OpmeshError),
    ):
        rendezvous.meet(_Store(others), [0, 1], int(others.get("own") == 1), timeout=0)
