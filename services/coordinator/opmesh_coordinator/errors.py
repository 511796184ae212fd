"""Why a registration or an update is refused."""

from __future__ import annotations

from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)
from opmesh_runtime.membership.view import TaskInfo

UNCHANGED = "The server_def was not changed."


def fenced() -> AbortedError:
    return AbortedError(
        "The coordinator has declared this worker lost, so it must drop its tensors and join again "
        "as a new incarnation. If it was only slow, raise the coordinator's --liveness-timeout."
    )


def address_taken(holder: str, address: str) -> AlreadyExistsError:
    return AlreadyExistsError(
        f"{holder} already has the address {address}. "
        f"Give each worker an address of its own, with --listen or --advertise."
    )


def task_taken(task: TaskInfo) -> AlreadyExistsError:
    return AlreadyExistsError(
        f"{task.name} is held by a live worker, at {task.address}. Stop that worker, "
        f"choose another --task, or leave --task out to take the lowest free index."
    )


def holder_awaited(name: str) -> UnavailableError:
    return UnavailableError(
        f"The coordinator has been away, and does not know yet whether {name} is alive. Try again."
    )


def stale(expected: int | None, version: int) -> AbortedError:
    return AbortedError(
        f"The server_def has version {version}, but the update was meant for version {expected}. "
        f"{UNCHANGED} Read it again, and make the change to that."
    )


def same_process(name: str, address: str, other: str, its_address: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{address}, for {short_task(name)}, leads to the same worker as {its_address}, for "
        f"{short_task(other)}. {UNCHANGED} Give each task a worker of its own."
    )


def unreachable(name: str, address: str, reason: str) -> UnavailableError:
    return UnavailableError(
        f"The coordinator cannot reach {address}, the new address of {short_task(name)} "
        f"({reason}). {UNCHANGED} Check the address, and that opmesh-worker is running there.",
        name,
    )


def not_connected(name: str, address: str) -> UnavailableError:
    return UnavailableError(
        f"The worker at {address}, the new address of {short_task(name)}, is not connected to the "
        f"coordinator now. {UNCHANGED} Check its log, and try again.",
        name,
    )


def foreign_process(name: str, address: str, problem: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"What answers at {address}, the new address of {short_task(name)}, {problem}. {UNCHANGED} "
        f"Use the address of an opmesh-worker whose --coordinator is this cluster's."
    )
