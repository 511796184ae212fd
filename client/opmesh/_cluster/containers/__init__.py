"""Clusters of Docker containers. This module alone can be imported without the `docker` package."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from opmesh._cluster.launcher import LOOPBACK, ClusterLauncher
from opmesh_runtime.base.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from opmesh_runtime.rpc.address import Address

DEFAULT_IMAGE = "opmesh"

# Only enough to keep it one part of a URL. The engine knows the whole grammar.
_IMAGE = re.compile(r"\w[\w.:@-]*(/\w[\w.:@-]*)*", re.ASCII)


def start(
    workers: int,
    ps: int,
    devices: str,
    *,
    image: str,
    mounts: Iterable[str | os.PathLike[str]] = (),
    listen: Address = LOOPBACK,
    token: str | None = None,
    metrics: bool = True,
) -> ClusterLauncher:
    check_image(image)
    paths = _existing_paths(mounts)
    if listen.host not in (LOOPBACK.host, "localhost"):
        raise InvalidArgumentError(
            f"A cluster of containers is published on {LOOPBACK.host} only, not on {listen.host}. "
            f"Use {LOOPBACK.host}:{listen.port}, and a tunnel to reach it from another machine."
        )
    try:
        import docker.errors  # noqa: F401 - Any folder named docker would pass for the bare name.
    except ImportError as missing:
        raise FailedPreconditionError(
            "A cluster of containers needs the `docker` package, which is in opmesh's extra of "
            "that name: pip install 'opmesh[docker]'."
        ) from missing
    from opmesh._cluster.containers.launcher import ContainerLauncher

    listen = Address(LOOPBACK.host, listen.port)
    return ContainerLauncher(
        image, paths, workers, ps, devices, listen=listen, token=token, metrics=metrics
    )


def check_image(image: str) -> str:
    if not isinstance(image, str):
        raise TypeError(f"`image` must be a name such as 'opmesh', not {type(image).__name__}.")
    if not _IMAGE.fullmatch(image):
        raise ValueError(f"{image!r} is not an image's name, like opmesh or team/opmesh:1.")
    return image


def _existing_paths(mounts: Iterable[str | os.PathLike[str]]) -> list[str]:
    if isinstance(mounts, str | os.PathLike):
        raise TypeError(f"`mounts` must be a list of paths, such as [{os.fspath(mounts)!r}].")
    paths = list(dict.fromkeys(os.path.abspath(path) for path in mounts))
    for path in paths:
        if not os.path.exists(path):
            raise NotFoundError(f"Cannot mount {path}: there is no such file or folder.")
    return paths
