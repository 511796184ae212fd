"""Removes all that a Docker engine holds for one cluster.

Usage: python sweep.py CLUSTER. That is how the reaper runs it, so it imports nothing of opmesh.
"""

from __future__ import annotations

import contextlib
import sys
import time

import docker
from docker.errors import APIError, DockerException, NotFound

#: Everything that is made for a cluster has this label, with the cluster's name as its value.
LABEL = "opmesh.cluster"

_CONFLICT = 409
_TIMEOUT_SECONDS = 60.0
_RETRY_SECONDS = 0.1
# How long nothing must turn up, since the engine finishes the requests of a caller that has died.
_QUIET_SECONDS = 3.0


def sweep(api: docker.APIClient, cluster: str) -> bool:
    """Says whether there was anything."""
    ours = f"{LABEL}={cluster}"
    for container in (containers := api.containers(all=True, filters={"label": ours})):
        remove_container(api, container["Id"])
    for volume in (volumes := api.volumes(filters={"label": ours})["Volumes"] or []):
        with contextlib.suppress(NotFound):
            api.remove_volume(volume["Name"])
    for network in (networks := api.networks(filters={"label": ours})):
        with contextlib.suppress(NotFound):
            # A container of the user's own that has joined it would keep it in place.
            for guest in api.inspect_network(network["Id"])["Containers"] or ():
                api.disconnect_container_from_network(guest, network["Id"], force=True)
            api.remove_network(network["Id"])
    return bool(containers or volumes or networks)


def remove_container(api: docker.APIClient, container: str) -> None:
    """Sends SIGKILL if it runs, and returns once it is gone."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        try:
            api.remove_container(container, v=True, force=True)
            return
        except NotFound:
            return
        except APIError as error:  # A conflict means that somebody else is removing it.
            if error.status_code != _CONFLICT or time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_SECONDS)


def left_behind(cluster: str, cause: Exception) -> str:
    return (
        f"Could not remove the cluster {cluster} from the Docker engine: {cause}. Its containers, "
        f"network and volume have the label {LABEL}={cluster}."
    )


def main(cluster: str) -> None:
    api = docker.from_env().api
    begun = last_seen = time.monotonic()
    while time.monotonic() < last_seen + _QUIET_SECONDS:
        try:
            if sweep(api, cluster):
                last_seen = time.monotonic()
        except APIError:  # Such as for a volume that a late container has taken.
            if (last_seen := time.monotonic()) > begun + _TIMEOUT_SECONDS:
                raise
        time.sleep(5 * _RETRY_SECONDS)


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except (DockerException, OSError) as failure:
        sys.exit(f"opmesh: {left_behind(sys.argv[1], failure)}")
