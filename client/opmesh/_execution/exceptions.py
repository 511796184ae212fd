"""Packs the exception of a user's function, to be raised again in its caller."""

from __future__ import annotations

import os
import traceback
from typing import Any

import torch

from opmesh._execution import modules
from opmesh._session import process, user_code
from opmesh._session.client import INHERITED
from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.base.errors import FailedPreconditionError, OpmeshError
from opmesh_runtime.engine.invocation import Invocation, users_code
from opmesh_runtime.tensors import faults
from opmesh_runtime.tensors.raw import to_host
from opmesh_runtime.transport import versions

_MAX_PICKLE = 1 << 20
_INSTALL = "Name its package in `pip=[...]` of om.connect, or install it on the workers."


def describe(exception: BaseException, call: Invocation) -> common_pb2.Error:
    where = f"{call.call.name} on {call.device.name}"
    if isinstance(exception, torch.OutOfMemoryError):
        exception = faults.classify(exception, where).with_traceback(exception.__traceback__)
    if isinstance(exception, ImportError) and (advice := _advice(exception, call)):
        exception.msg = f"{exception.msg}. {advice}"
        exception.args = (exception.msg,)
    missing_file = isinstance(exception, FileNotFoundError) and process.is_worker
    hint = _suggest_working_dir(exception, call) if missing_file else []
    summary = "".join(traceback.format_exception_only(exception)).strip()
    lines = traceback.format_exception(type(exception), exception, _from_body(exception)) + hint
    error = exception if isinstance(exception, OpmeshError) else None
    message = error_codec.to_proto(
        error or OpmeshError(f"{where} raised {summary}"), f"In {where}:\n{''.join(lines).rstrip()}"
    )
    message.failure, message.lane = vars(exception).pop(INHERITED, (0, 0))
    message.pickled_exception = pickle_exception(exception)
    return message


def cannot_load(exception: Exception, call: Invocation) -> OpmeshError:
    """For a function or an argument that could not be unpickled."""
    if isinstance(exception, torch.OutOfMemoryError):
        return faults.classify(exception, f"Loading {call.call.name} on {call.device.name}")
    advice = f"{_versions(call)} Install the same packages on both."
    if isinstance(exception, ImportError):
        advice = _advice(exception, call)
    error = FailedPreconditionError(
        f"{call.call.name} could not be loaded on {call.device.name}: "
        f"{type(exception).__name__}: {exception}. {advice}".rstrip()
    )
    message = error_codec.to_proto(error, "".join(traceback.format_exception(exception)))
    message.python_class = type(exception).__name__ if isinstance(exception, ImportError) else ""
    return error_codec.from_proto(message)


def check_python(call: Invocation) -> None:
    if not versions.same_python(call.link.peer_versions):
        raise FailedPreconditionError(
            f"{call.call.name} cannot run on {call.device.name}, because code does not travel "
            f"between minor versions of Python. {_versions(call)} Use the same on both."
        )


def _advice(error: ImportError, call: Invocation) -> str:
    """What to add to its message, if the worker may be to blame and nothing has said so yet."""
    if not (process.is_worker and isinstance(error.msg, str) and error.name):
        return ""
    task = short_task(call.context.engine.endpoint.task)
    if error.name in modules.compiled:
        cause = f"The program has it only in compiled form, which is not sent to {task}."
    elif error.name.partition(".")[0] in user_code.from_client or _INSTALL in error.msg:
        return ""
    elif isinstance(error, ModuleNotFoundError):
        cause = f"It is not installed on {task}, and is not in the program's own folders."
    else:
        return _versions(call)
    return f"{cause} {_INSTALL}"


def _suggest_working_dir(exception: Any, call: Invocation) -> list[str]:
    """Says so in the system's own error. For one that a program wrote, gives a line to show."""
    advice = "To send it the client's files, pass working_dir= to om.connect and use relative paths"
    if user_code.working_dir is not None:
        advice = (
            "Its copy of working_dir has what was there on connecting, but not .env or what git "
            f"ignores. Its current directory is {os.getcwd()}"
        )
    where = short_task(call.context.engine.endpoint.task)
    if exception.filename is None or not isinstance(exception.strerror, str):
        return [f"This ran on {where}. {advice}."]
    if advice not in exception.strerror:  # A nested call's has it already.
        exception.strerror = f"{exception.strerror} on {where} ({advice})"
        exception.args = (exception.errno, exception.strerror)
    return []


def _versions(call: Invocation) -> str:
    return versions.comparison(call.context.engine.endpoint.task, call.link.peer_versions)


def _from_body(exception: BaseException) -> Any:
    """A strategy's step is the user's code inside a body of opmesh's own, which is left out too."""
    frames = start = exception.__traceback__
    entered = False
    while frames is not None:
        if frames.tb_frame.f_code is users_code.__code__:
            start, entered = frames.tb_next, True
        elif entered and not frames.tb_frame.f_globals.get("__name__", "").startswith("opmesh."):
            break
        frames = frames.tb_next
    return start


def pickle_exception(exception: BaseException) -> bytes:
    """Keeps as much as will travel: a class with its own `__init__` often does not unpickle."""
    cls = type(exception)
    if user_code.travels_by_value(cls.__module__):
        user_code.note_sent(cls)
    forms = (
        exception,
        _Rebuilt(cls, exception.args, vars(exception)),
        _Rebuilt(cls, exception.args, {}),
        _Rebuilt(cls, (str(exception)[:10_000],), {}),
    )
    for form in forms:
        try:
            data = _HostPickler().dumps(form)
            again = user_code.BaseUnpickler(data).load()
            faithful = form is not exception or str(again) == str(exception)
            if len(data) <= _MAX_PICKLE and type(again) is cls and faithful:
                return data
        except Exception:
            continue
    return b""


class _HostPickler(user_code.BasePickler):
    """A pickler that takes tensors to the CPU, since the caller may have no accelerator."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor) and not obj.is_cpu and not obj.is_meta:
            return to_host(obj).__reduce_ex__(self.proto)
        return super().reducer_override(obj)


class _Rebuilt:
    """A value that unpickles as an exception, without a call of that one's `__init__`."""

    def __init__(self, cls: type[BaseException], args: Any, state: dict[str, Any]) -> None:
        self._parts = (cls, args, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(cls: type[BaseException], args: Any, state: dict[str, Any]) -> BaseException:
    exception = cls.__new__(cls)
    exception.args = args
    vars(exception).update(state)
    return exception
