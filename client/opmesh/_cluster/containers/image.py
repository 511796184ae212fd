"""Finds a cluster's image, and makes sure that it can run this process's functions."""

from __future__ import annotations

import contextlib
import logging
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from docker.errors import APIError, NotFound

from opmesh._cluster.containers import sweep
from opmesh._cluster.containers.engine import Engine, ask
from opmesh_runtime.base.errors import FailedPreconditionError, NotFoundError

_log = logging.getLogger("opmesh")

# The user of opmesh's own image.
_UNPRIVILEGED = "10001:10001"
_PROBE = "import os, platform; print(platform.python_version(), len(os.sched_getaffinity(0)))"
_ANSWER = re.compile(r"^((\d+\.\d+)\S*) (\d+)$", re.MULTILINE)
_PROBE_SECONDS = 60


@dataclass(frozen=True)
class Image:
    name: str
    #: Whom its containers run as, which is never root.
    user: str
    #: How many a container can use. The engine's machine may be a virtual one.
    cores: int


def examine(engine: Engine, name: str) -> Image:
    details = ask(lambda: _find(engine, name), f"find the image {name}").result()
    user = details["Config"].get("User") or "root"
    if user.partition(":")[0] in ("root", "0"):
        user = _UNPRIVILEGED
    output = engine.change(lambda: _probe(engine, name, user), f"run the image {name}").result()
    if (answer := _ANSWER.search(output)) is None:
        raise FailedPreconditionError(
            f"The image {name} cannot run `python`: {output.strip() or 'it printed nothing'}. "
            f"Use one that is built from opmesh's Dockerfile."
        )
    ours = platform.python_version()
    minor = ".".join(ours.split(".")[:2])
    if answer[2] != minor:
        raise FailedPreconditionError(
            f"The image {name} has Python {answer[1]} and this process has Python {ours}, but "
            f"functions cannot travel between minor versions. Use Python {answer[2]} here, or "
            f"build the image with `--build-arg BASE_IMAGE=python:{minor}-slim-bookworm`."
        )
    return Image(name, user, int(answer[3]))


def _find(engine: Engine, name: str) -> dict[str, Any]:
    inspect: Callable[[str], dict[str, Any]] = engine.api.inspect_image
    with contextlib.suppress(NotFound):
        return inspect(name)
    if "/" not in name:  # On a public registry it could be anybody's.
        why = "a name with no registry or namespace is never pulled"
    elif failure := _pull(engine, name):
        why = f"pulling it failed: {failure}"
    else:
        return inspect(name)
    raise NotFoundError(
        f"The Docker engine has no image {name}, and {why}. To build it, run "
        f"`docker build --tag {name} .` in a clone of opmesh."
    )


def _pull(engine: Engine, name: str) -> str | None:
    """Gives the reason if it fails."""
    _log.warning("The Docker engine has no image %s, so pulling it, which may take minutes.", name)
    try:
        steps = list(engine.api.pull(name, stream=True, decode=True))
    except APIError as refusal:
        return str(refusal.explanation)
    return next((step["error"] for step in steps if "error" in step), None)


def _probe(engine: Engine, name: str, user: str) -> str:
    api = engine.api
    container = api.create_container(
        name,
        entrypoint=["python", "-c", _PROBE],
        user=user,
        labels=engine.labels,
        host_config=api.create_host_config(network_mode="none", **confinement()),
    )["Id"]
    api.start(container)
    api.wait(container, timeout=_PROBE_SECONDS)
    output = api.logs(container).decode(errors="replace")
    sweep.remove_container(api, container)
    return output


def confinement() -> dict[str, Any]:
    """The host settings that every container has."""
    return {
        # A namespace's first process ignores the signals that it sends itself, even SIGKILL, and
        # would have to collect every orphan.
        "init": True,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges"],
        # The engine's default driver may be one that cannot be read back.
        "log_config": {"type": "json-file", "config": {"max-size": "10m", "max-file": "2"}},
    }
