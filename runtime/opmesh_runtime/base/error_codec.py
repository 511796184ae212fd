"""Carries errors between processes, as `Error` messages and as gRPC statuses."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import grpc

from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base.errors import OpmeshError, UnavailableError

_CLASSES: dict[int, type[OpmeshError]] = {
    cls.code.value[0]: cls for cls in OpmeshError.__subclasses__()
}
_ERROR_TRAILER = "opmesh-error-bin"
# gRPC drops a status whose trailers pass 8 KiB, and text may triple when it is percent-encoded.
_MAX_STATUS_BYTES = 1800


class RemoteTraceback(Exception):
    """Shows another process's traceback as the cause of an exception."""


def to_proto(error: OpmeshError, traceback: str = "") -> common_pb2.Error:
    if not traceback and isinstance(error.__cause__, RemoteTraceback):
        traceback = str(error.__cause__).lstrip("\n")
    return common_pb2.Error(
        code=error.code.value[0],
        message=_encodable(error.message),
        task=getattr(error, "task", None) or "",
        traceback=_encodable(traceback),
        python_class=getattr(error, "_python_class", ""),
        pickled_exception=getattr(error, "_pickled_exception", b""),
    )


def from_proto(message: common_pb2.Error) -> OpmeshError:
    """Makes a new exception, so that each raise has a traceback of its own."""
    cls = _CLASSES.get(message.code, OpmeshError)
    error = _make(cls, message.python_class, message.message)
    if isinstance(error, UnavailableError):
        error.task = message.task or None
    if message.pickled_exception:
        vars(error)["_pickled_exception"] = message.pickled_exception
    if message.traceback:
        error.__cause__ = RemoteTraceback("\n" + message.traceback)
    return error


def fresh(error: OpmeshError) -> OpmeshError:
    """Copies a stored error for raising: one that is raised keeps its callers' frames alive."""
    return from_proto(to_proto(error))


def abort(
    context: grpc.ServicerContext, error: OpmeshError, *trailers: tuple[str, str]
) -> NoReturn:
    """Ends an RPC with the error's status, in a form that `from_rpc` reads back."""
    message = to_proto(error)
    message.message = message.message.encode()[:_MAX_STATUS_BYTES].decode(errors="ignore")
    message.ClearField("traceback")
    if message.ByteSize() > _MAX_STATUS_BYTES:
        message.ClearField("pickled_exception")
    context.set_trailing_metadata(((_ERROR_TRAILER, message.SerializeToString()), *trailers))
    context.abort(error.code, message.message)


@contextlib.contextmanager
def from_errors(context: grpc.ServicerContext) -> Iterator[None]:
    """Aborts the RPC with any opmesh error that is raised inside."""
    try:
        yield
    except OpmeshError as error:
        abort(context, error)


def sent_by_peer(failure: grpc.RpcError) -> OpmeshError | None:
    """The error that the other end passed to `abort`, or None if gRPC itself failed."""
    call: Any = failure
    for key, value in call.trailing_metadata() or ():
        if key == _ERROR_TRAILER:
            return from_proto(common_pb2.Error.FromString(value))
    return None


def from_rpc(failure: grpc.RpcError, peer: str, task: str | None = None) -> OpmeshError:
    """Translates a failed RPC. `peer` is like "the coordinator at localhost:7470"."""
    if (sent := sent_by_peer(failure)) is not None:
        return sent
    code, details = failure.code(), failure.details()
    if code == grpc.StatusCode.UNAVAILABLE:
        return UnavailableError(
            f"Cannot reach {peer} ({details}). Check the address, and that it is running.", task
        )
    return _CLASSES.get(code.value[0], OpmeshError)(f"A call to {peer} failed: {details}")


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _make(cls: type[OpmeshError], python_class: str, message: str) -> OpmeshError:
    return (_also(cls.code.value[0], python_class) if python_class else cls)(message)


@functools.lru_cache(maxsize=64)
def _also(code: int, python_class: str) -> type[OpmeshError]:
    """A subclass that `except IndexError`, written for local tensors, still catches."""
    cls = _CLASSES.get(code, OpmeshError)
    other: type[Exception] | None = {
        "IndexError": IndexError,
        "ModuleNotFoundError": ModuleNotFoundError,
        "NotImplementedError": NotImplementedError,
        "TypeError": TypeError,
        "ValueError": ValueError,
    }.get(python_class)
    linalg_error = getattr(sys.modules.get("torch.linalg"), "LinAlgError", None)
    if linalg_error is not None and python_class == linalg_error.__name__:
        other = linalg_error
    if other is None:
        return cls

    def reduce(self: OpmeshError) -> tuple[Any, ...]:
        return _make, (cls, python_class, self.message), self.__dict__

    members = {"__module__": cls.__module__, "_python_class": python_class, "__reduce__": reduce}
    return type(cls.__name__, (cls, other), members)
