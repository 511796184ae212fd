"""The errors that opmesh raises, one for each gRPC status code."""

from __future__ import annotations

from typing import ClassVar

from grpc import StatusCode

from opmesh_runtime.base.device_spec import short_task


class OpmeshError(RuntimeError):
    """The base of every opmesh error.

    Attributes:
        message: What failed, where, and what to do next.
        code: The matching `grpc.StatusCode`.
    """

    code: ClassVar[StatusCode] = StatusCode.UNKNOWN

    def __init__(self, message: str = "") -> None:
        super().__init__(message)
        self.message = message


class CancelledError(OpmeshError):
    """The work was cancelled."""

    code = StatusCode.CANCELLED


class InvalidArgumentError(OpmeshError):
    """An argument was wrong: a bad shape, an unknown device, members that disagree."""

    code = StatusCode.INVALID_ARGUMENT


class DeadlineExceededError(OpmeshError):
    """A timeout ran out."""

    code = StatusCode.DEADLINE_EXCEEDED


class NotFoundError(OpmeshError):
    """Something that was named does not exist."""

    code = StatusCode.NOT_FOUND


class AlreadyExistsError(OpmeshError):
    """A name is already taken."""

    code = StatusCode.ALREADY_EXISTS


class UnauthenticatedError(OpmeshError):
    """The cluster's token was missing or wrong."""

    code = StatusCode.UNAUTHENTICATED


class ResourceExhaustedError(OpmeshError):
    """Memory ran out, or a limit was passed."""

    code = StatusCode.RESOURCE_EXHAUSTED


class FailedPreconditionError(OpmeshError):
    """The call does not fit the present state, such as a handle whose context has closed."""

    code = StatusCode.FAILED_PRECONDITION


class AbortedError(OpmeshError):
    """A change lost to a concurrent one, and may be tried again."""

    code = StatusCode.ABORTED


class OutOfRangeError(OpmeshError):
    """The end was reached, as in a closed queue that is empty."""

    code = StatusCode.OUT_OF_RANGE


class UnimplementedError(OpmeshError):
    """opmesh, or the worker's PyTorch, does not support this."""

    code = StatusCode.UNIMPLEMENTED


class InternalError(OpmeshError):
    """An invariant was broken."""

    code = StatusCode.INTERNAL


class DataLossError(OpmeshError):
    """Stored data is damaged."""

    code = StatusCode.DATA_LOSS


class UnavailableError(OpmeshError):
    """A process was lost or cannot be reached.

    Attributes:
        task: Its name, such as `"/job:worker/task:1"`, or None if it is not known.
    """

    code = StatusCode.UNAVAILABLE

    def __init__(self, message: str = "", task: str | None = None) -> None:
        super().__init__(message)
        self.task = task and short_task(task)
