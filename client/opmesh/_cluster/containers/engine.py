"""One cluster's dealings with a Docker engine, which leave nothing there."""

from __future__ import annotations

import contextlib
import logging
import platform
import re
import secrets
import sys
import threading
import urllib.parse
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import docker
from docker.errors import APIError, DockerException, NotFound

from opmesh._cluster.containers import sweep
from opmesh._cluster.processes import ReapedProcesses
from opmesh_runtime.base.errors import (
    FailedPreconditionError,
    InternalError,
    NotFoundError,
    OpmeshError,
    UnavailableError,
)
from opmesh_runtime.base.promise import Promise

T = TypeVar("T")

_log = logging.getLogger("opmesh")

# The package gives a Unix socket the first of these as its host.
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
# The user of opmesh's own image.
_UNPRIVILEGED = "10001:10001"
_PROBE = "import os, platform; print(platform.python_version(), len(os.sched_getaffinity(0)))"
_ANSWER = re.compile(r"^((\d+\.\d+)\S*) (\d+)$", re.MULTILINE)
_PROBE_SECONDS = 60


class DockerEngine:
    """One cluster's connection to a Docker engine.

    Whatever is made with its `labels` is removed by `close`, or else when this process dies.

    Attributes:
        name: The cluster's, which is random.
    """

    def __init__(self) -> None:
        self.name = f"opmesh-{secrets.token_hex(4)}"
        self.labels = {sweep.LABEL: self.name}
        self.api = in_background(_connect, "connect").result()
        self._changed = threading.Condition()  # Guards the two fields below.
        self._running = Counter[str]()  # Requests, by kind.
        self._closed = False
        self._reaper = ReapedProcesses([sys.executable, "-P", sweep.__file__, self.name])

    def change(self, request: Callable[[], T], purpose: str) -> Promise[T]:
        """Like `in_background`, for a request that makes something, so `close` must wait for it."""
        return in_background(lambda: self._counted("change", request), purpose)

    def watch(self, request: Callable[[], T], purpose: str) -> Promise[T]:
        """Like `in_background`, for a request that ends with its container at the latest."""
        return in_background(lambda: self._counted("watch", request), purpose)

    def close(self) -> None:
        """No cancel token ends it. If it fails or is interrupted, the reaper stays to try again."""
        try:
            self._outlast("change")
            sweep.sweep(self.api, self.name)
            self._reaper.close()
            self._outlast("watch")
        except (DockerException, OSError) as failure:
            _log.warning("%s", sweep.left_behind(self.name, failure))
        finally:
            self.api.close()

    def _counted(self, kind: str, request: Callable[[], T]) -> T:
        """On the request's own thread, since Ctrl-C could stop its caller half-way."""
        with self._changed:
            if self._closed:
                raise FailedPreconditionError("This cluster has been closed. Start a new one.")
            self._running[kind] += 1
        try:
            return request()
        finally:
            with self._changed:
                self._running[kind] -= 1
                self._changed.notify_all()

    def _outlast(self, kind: str) -> None:
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._running[kind])


def in_background(request: Callable[[], T], purpose: str) -> Promise[T]:
    """Runs it on another thread, so that a wait for it can end while the request stays whole."""
    promise = Promise[T]()

    def run() -> None:
        try:
            with explained(purpose):
                promise.resolve(request())
        except OpmeshError as error:
            promise.fail(error)
        except Exception as error:
            promise.fail(InternalError(f"Could not have Docker {purpose}: {error!r}"))

    # Not on the pool, whose threads `om.reset` waits for: a watch outlasts any connection.
    threading.Thread(target=run, name="opmesh-docker", daemon=True).start()
    return promise


@contextlib.contextmanager
def explained(purpose: str) -> Iterator[None]:
    """Turns the package's errors into opmesh's. `purpose` is such as "start the worker"."""
    try:
        yield
    except APIError as refusal:
        reason = str(refusal.explanation or refusal).rstrip(".")
        raise FailedPreconditionError(f"Docker could not {purpose}: {reason}.") from None
    except (DockerException, OSError) as failure:
        raise UnavailableError(
            f"Cannot reach a Docker engine to {purpose}: {_root_cause(failure)}. Check that "
            f"`docker info` works for this user, and that DOCKER_HOST is right if it is set."
        ) from None


def _connect() -> docker.APIClient:
    api = docker.from_env().api
    if urllib.parse.urlsplit(api.base_url).hostname not in _THIS_MACHINE:
        api.close()
        raise FailedPreconditionError(
            f"The Docker engine ({api.base_url}) is on another machine, whose loopback ports "
            f"cannot be reached from here. Run `opmesh up --docker` there, and use a tunnel."
        )
    return api


def _root_cause(error: Exception) -> str:
    """The package wraps a socket's error three times over."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.strerror:
            return cause.strerror
        cause = cause.__cause__ or cause.__context__
    return str(error)


@dataclass(frozen=True)
class Image:
    """An image that has been checked."""

    name: str
    #: Whom its containers run as, which is never root.
    user: str
    #: How many a container can use. The engine's machine may be a virtual one.
    cores: int


def check_runnable(engine: DockerEngine, name: str) -> Image:
    """Finds the image, and makes sure that it can run this process's functions."""
    details = in_background(lambda: _find(engine, name), f"find the image {name}").result()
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


def _find(engine: DockerEngine, name: str) -> dict[str, Any]:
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


def _pull(engine: DockerEngine, name: str) -> str | None:
    """Gives the reason if it fails."""
    _log.warning("The Docker engine has no image %s, so pulling it, which may take minutes.", name)
    try:
        steps = list(engine.api.pull(name, stream=True, decode=True))
    except APIError as refusal:
        return str(refusal.explanation)
    return next((step["error"] for step in steps if "error" in step), None)


def _probe(engine: DockerEngine, name: str, user: str) -> str:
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
