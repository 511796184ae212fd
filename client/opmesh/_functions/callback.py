"""`om.py_function`: code that always runs in the client's process."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opmesh._execution.body import current_body
from opmesh._functions.calls import Call
from opmesh._functions.future import Future
from opmesh._functions.serialized import SerializedFunction, name_of
from opmesh._serialization.pickling import PayloadPickler
from opmesh._session.ambient import LOCAL_HOST, current_client, executor_scope, home_name
from opmesh._session.executor import Executor
from opmesh._session.lane import WaitLimit
from opmesh._session.peer import Handle
from opmesh._tensor import moves, remote, scope
from opmesh_runtime.base.device_spec import LOCAL_TASK
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.engine.invocation import users_code
from opmesh_runtime.tensors.raw import to_tensor
from opmesh_runtime.tensors.trees import tree_map

OutDtypes = torch.dtype | Sequence[torch.dtype] | None


class PyFunction:
    """What `om.py_function` returns. Away from the client, it holds a handle to the function."""

    def __init__(self, fn: Callable[..., Any] | Handle, name: str, out_dtypes: OutDtypes) -> None:
        self._fn, self._name, self._out_dtypes = fn, name, out_dtypes

    def __repr__(self) -> str:
        return f"<om.py_function {self._name}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        active = scope.current_scope()
        device = active.device() if active else None
        with scope.entered(None):
            if current_body.get() is None and not isinstance(self._fn, Handle):
                with executor_scope(Executor()) as executor:
                    result = _run(self._fn, self._name, self._out_dtypes, args, kwargs)
                executor.wait()
            else:
                serialized = SerializedFunction(_call_back, self._name, users_code=True)
                call = Call(serialized, (self, args, kwargs), {}, scope.resolve(LOCAL_HOST))
                result = call.run_outside_lanes(math.inf)
            target = None if device is None or device.name == home_name() else device
            return tree_map(lambda value: _brought(value, target), result)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def _opmesh_reduce(self, pickler: PayloadPickler) -> Any:
        fn: Any = self._fn
        if not isinstance(fn, Handle) and current_client().engine.endpoint.task == LOCAL_TASK:
            fn = _ClientCallable(fn)
        return PyFunction, (fn, self._name, self._out_dtypes)


class _ClientCallable:
    """Keeps the function itself in the client, where its side effects belong."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn

    def _opmesh_reduce(self, pickler: PayloadPickler) -> Any:
        return pickler.handle(self if pickler.for_a_call else self._opmesh_bind(None))

    def _opmesh_bind(self, wait_limit: WaitLimit | None) -> Handle:
        return current_client().keep((self._fn, wait_limit), LOCAL_HOST)


def py_function(fn: Callable[..., Any] | None = None, *, out_dtypes: OutDtypes = None) -> Any:
    """Makes a function that always runs in the client's process, even when a worker calls it.

    It gets plain tensors, and a fresh executor. The tensors that it returns land on its caller's
    device, and gradients flow back through them to its arguments.

    Args:
        fn: It may return one tensor, a sequence, or None.
        out_dtypes: A dtype, or one for each result. Results are converted to tensors of those.
    """
    if fn is None:
        return functools.partial(py_function, out_dtypes=out_dtypes)
    if not callable(fn):
        raise TypeError(f"om.py_function takes a callable, not a {type(fn).__name__}.")
    dtypes = out_dtypes if isinstance(out_dtypes, list | tuple) else [out_dtypes or torch.float32]
    if not all(isinstance(dtype, torch.dtype) for dtype in dtypes):
        raise TypeError(f"out_dtypes must be a torch.dtype or a list of them, not {out_dtypes!r}.")
    return functools.update_wrapper(PyFunction(fn, name_of(fn), out_dtypes), fn, updated=())


def _call_back(callback: PyFunction, args: Any, kwargs: dict[str, Any]) -> Any:
    body, fn = current_body.get(), callback._fn
    assert body is not None
    if isinstance(fn, Handle):
        fn, body.executor._wait_limit = body.client.context.table.objects[fn.id].value
    return _run(fn, callback._name, callback._out_dtypes, args, kwargs)


def _run(fn: Any, name: str, out_dtypes: OutDtypes, args: Any, kwargs: dict[str, Any]) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, Future):
            return tree_map(plain, value.result())
        return moves.move(value, None) if type(value) is remote.RemoteTensor else value

    result = users_code(fn, *tree_map(plain, (args, kwargs)))
    if out_dtypes is None or (result is None and isinstance(out_dtypes, torch.dtype)):
        return result
    several = isinstance(result, list | tuple)
    if isinstance(out_dtypes, torch.dtype):
        if not (several and any(isinstance(part, torch.Tensor) for part in result)):
            return _converted(result, out_dtypes)
        out_dtypes = [out_dtypes] * len(result)
    parts = list(result) if several else [] if result is None else [result]
    if len(parts) != len(out_dtypes):
        raise InvalidArgumentError(
            f"{name} returned {len(parts)} values, but its out_dtypes has {len(out_dtypes)}."
        )
    parts = [_converted(part, dtype) for part, dtype in zip(parts, out_dtypes, strict=True)]
    if not several:
        return parts[0] if parts else None
    return parts if isinstance(result, list) else tuple(parts)


def _read_if_variable(value: Any) -> Any:
    is_variable = isinstance(value, remote.RemoteTensor) and hasattr(value, "read_value")
    return value.read_value() if is_variable else value


def _converted(value: Any, dtype: torch.dtype) -> torch.Tensor:
    value = _read_if_variable(value)
    # Given a dtype, as_tensor refuses a float that is to become an integer, if it is NumPy's.
    typed = hasattr(value, "dtype")
    return to_tensor(value, dtype=None if typed else dtype).to(dtype)


def _brought(value: Any, device: Any) -> Any:
    value = _read_if_variable(value)
    return moves.bring(value, device) if isinstance(value, torch.Tensor) else value
