"""A cluster's private network, whose addresses it hands out itself.

Left to the engine, a new container takes the address of the last that died. A worker would then
pass for another's replacement, and a restarted coordinator might not be where it is looked for.
"""

from __future__ import annotations

import contextlib
import ipaddress
import itertools
from collections.abc import Collection

from docker.errors import APIError
from docker.types import IPAMConfig, IPAMPool

from opmesh._cluster.containers.engine import Engine
from opmesh_runtime.base.errors import ResourceExhaustedError

_TRIES = 8
# Places in the subnet.
_GATEWAY, _COORDINATOR, _FIRST_WORKER = 1, 2, 3


class Network:
    """It has the cluster's name. Its caller lets in one thread at a time."""

    def __init__(self, engine: Engine) -> None:
        self._subnet = engine.change(lambda: _create(engine), "make a network").result()
        self.coordinator = str(self._subnet[_COORDINATOR])
        self._places = range(_FIRST_WORKER, self._subnet.num_addresses - 1)
        self._turns = itertools.cycle(self._places)

    def next_worker(self, taken: Collection[str]) -> str:
        for place in itertools.islice(self._turns, len(self._places)):
            if (address := str(self._subnet[place])) not in taken:
                return address
        raise ResourceExhaustedError(
            f"The network {self._subnet} has no address for another worker. Give the Docker engine "
            f"larger subnets with its `default-address-pools` setting."
        )


def _create(engine: Engine) -> ipaddress.IPv4Network:
    for _ in range(_TRIES - 1):
        with contextlib.suppress(APIError):  # Somebody else may take the subnet in between.
            return _claim_a_subnet(engine)
    return _claim_a_subnet(engine)


def _claim_a_subnet(engine: Engine) -> ipaddress.IPv4Network:
    """Only the engine knows a free subnet, but it lets us pick addresses only in one we named."""
    api = engine.api
    trial = api.create_network(engine.name, labels=engine.labels)["Id"]
    pools = api.inspect_network(trial)["IPAM"]["Config"]
    api.remove_network(trial)
    subnet = ipaddress.IPv4Network(next(p["Subnet"] for p in pools if ":" not in p["Subnet"]))
    pool = IPAMPool(subnet=str(subnet), gateway=str(subnet[_GATEWAY]))
    api.create_network(engine.name, ipam=IPAMConfig(pool_configs=[pool]), labels=engine.labels)
    return subnet
