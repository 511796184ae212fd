"""Applies an update of the server_def, for which it dials workers outside the cluster's lock."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from opmesh_coordinator.cluster import Cluster
from opmesh_coordinator.membership import UNCHANGED, ServerDefUpdate, foreign_process
from opmesh_protos.v1 import coordinator_pb2
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import (
    DeadlineExceededError,
    OpmeshError,
    UnauthenticatedError,
    UnavailableError,
)
from opmesh_runtime.base.retry import Backoff
from opmesh_runtime.membership.view import TaskInfo
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.probe import identify, tls_mismatch

T = TypeVar("T")
U = TypeVar("U")

_log = logging.getLogger(__name__)

# How long a worker has to answer, and one that is known to come back to the coordinator.
_ANSWER_SECONDS = 5.0
_RETURN_PAUSE = 0.05
_MOST_AT_ONCE = 512


def apply_update(
    cluster: Cluster, update: ServerDefUpdate, credentials: Credentials
) -> coordinator_pb2.ServerDef:
    found: dict[str, int] = {}
    # Other changes may come in between, and make more of the addresses new.
    while isinstance(outcome := cluster.update(update, found), dict):
        asked = _at_once(lambda pair: _process_at(*pair, credentials), list(outcome.items()))
        found.update(zip(outcome.values(), (answer.result() for answer in asked), strict=True))
        backoff = Backoff(_RETURN_PAUSE, timeout=_ANSWER_SECONDS)
        while cluster.expects(found.values()) and backoff.wait():
            pass

    def confirm(task: TaskInfo) -> None:
        # The update stands either way, and a worker holds a link's start until it has heard.
        with contextlib.suppress(OpmeshError):
            identify(task.address, credentials, _ANSWER_SECONDS, task.incarnation)

    _at_once(confirm, outcome.assigned)
    _log.info("The server_def was updated to version %d", outcome.server_def.version)
    return outcome.server_def


def _process_at(name: str, address: str, credentials: Credentials) -> int:
    try:
        return identify(address, credentials, _ANSWER_SECONDS)
    except DeadlineExceededError:
        raise _unreachable(name, address, f"no answer in {_ANSWER_SECONDS:g} s") from None
    except UnavailableError as error:
        _log.info("%s", error)
        mismatch = tls_mismatch(Address.parse(address), credentials, address, _ANSWER_SECONDS)
        if mismatch is not None:
            _log.info("%s", mismatch)
            problem = "has another token than this cluster's, or other settings for TLS"
            raise foreign_process(name, address, problem) from None
        raise _unreachable(name, address, "the connection failed") from None
    except UnauthenticatedError:
        raise foreign_process(name, address, "refuses this cluster's token") from None
    except OpmeshError:
        raise foreign_process(name, address, "is not a worker") from None


def _unreachable(name: str, address: str, reason: str) -> UnavailableError:
    return UnavailableError(
        f"The coordinator cannot reach {address}, the new address of {short_task(name)} "
        f"({reason}). {UNCHANGED} Check the address, and that opmesh-worker is running there.",
        name,
    )


def _at_once(work: Callable[[T], U], items: Sequence[T]) -> list[Future[U]]:
    """Returns when all have ended."""
    with ThreadPoolExecutor(_MOST_AT_ONCE, "opmesh-probe") as pool:
        return [pool.submit(work, item) for item in items]
