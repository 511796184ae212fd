"""One cluster's dealings with a Docker engine, which leave nothing there."""

from __future__ import annotations

import contextlib
import logging
import secrets
import sys
import threading
import urllib.parse
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

import docker
from docker.errors import APIError, DockerException

from opmesh._cluster.containers import sweep
from opmesh._cluster.process_group import ProcessGroup
from opmesh_runtime.base.errors import (
    FailedPreconditionError,
    InternalError,
    OpmeshError,
    UnavailableError,
)
from opmesh_runtime.base.promise import Promise

T = TypeVar("T")

_log = logging.getLogger("opmesh")

# The package gives a Unix socket the first of these as its host.
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


class Engine:
    """Whatever is made with its `labels` is removed by `close`, or else when this process dies.

    Attributes:
        name: The cluster's, which is random.
    """

    def __init__(self) -> None:
        self.name = f"opmesh-{secrets.token_hex(4)}"
        self.labels = {sweep.LABEL: self.name}
        self.api = ask(_connect, "connect").result()
        self._changed = threading.Condition()  # Guards the two fields below.
        self._running = Counter[str]()  # Requests, by kind.
        self._closed = False
        self._reaper = ProcessGroup([sys.executable, "-P", sweep.__file__, self.name])

    def change(self, request: Callable[[], T], purpose: str) -> Promise[T]:
        """Like `ask`, for a request that makes something, which `close` must not overtake."""
        return ask(lambda: self._counted("change", request), purpose)

    def watch(self, request: Callable[[], T], purpose: str) -> Promise[T]:
        """Like `ask`, for a request that ends with its container at the latest."""
        return ask(lambda: self._counted("watch", request), purpose)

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


def ask(request: Callable[[], T], purpose: str) -> Promise[T]:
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
