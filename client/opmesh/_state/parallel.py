"""`om.ParallelDevice`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import torch
from torch.overrides import TorchFunctionMode

from opmesh._functions.function import Function
from opmesh._functions.future import wait
from opmesh._session.ambient import ambient, current_executor, executor_scope
from opmesh._session.executor import Executor
from opmesh._state import packed
from opmesh._tensor import moves, remote, scope
from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.tensors.raw import to_tensor
from opmesh_runtime.tensors.schema import leaves
from opmesh_runtime.tensors.trees import tree_map


class ParallelDevice:
    """A scope that runs each op, function and collective on all of its component devices.

    Results are packed tensors. Any other input is copied to every component.

    Example:
        >>> both = om.ParallelDevice(["/job:worker/task:0", "/job:worker/task:1"])
        >>> with both:
        ...     x = both.device_ids + 1
        >>> [part.item() for part in both.unpack(x)]
        [1, 2]
    """

    def __init__(self, components: Iterable[str | DeviceSpec]) -> None:
        if isinstance(components, str):
            raise TypeError("A ParallelDevice takes a list of device names, not one string.")
        self._names = tuple(scope.resolve(name).name for name in components)
        if not self._names or len(set(self._names)) < len(self._names):
            raise ValueError(f"A ParallelDevice needs different devices, not {list(self._names)}.")

    def __repr__(self) -> str:
        return f"ParallelDevice({self.components})"

    def __enter__(self) -> Self:
        scope.push(self._entered())
        return self

    def __exit__(self, *exception: object) -> None:
        scope.pop()

    @property
    def components(self) -> list[str]:
        """The devices' full names."""
        return list(self._names)

    @property
    def device_ids(self) -> packed.PackedTensor:
        """Each component's index, on that component."""
        return self.pack(range(len(self._names)))  # type: ignore[no-any-return]

    def pack(self, values: Iterable[Any]) -> Any:
        """Takes a tensor, a number or a dict of them for each component, and puts it there."""
        values = list(values)
        if len(values) != len(self._names):
            raise ValueError(f"There are {len(self._names)} components, and {len(values)} values.")
        with scope.entered(None):
            placed = [_put(value, name) for value, name in zip(values, self._names, strict=True)]
            return packed.merge(self._names, placed)

    def unpack(self, x: Any) -> list[Any]:
        """Each component's own `x`, in order. A tensor that is not packed is copied to each."""
        with scope.entered(None):
            return [_put(x, name) for name in self._names]

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        with scope.entered(None), _Mode(self):
            ambient.parallel = self
            yield

    def _each(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return packed.each(self._names, func, args, kwargs)

    def _share(self, value: Any, name: str) -> Any:
        def own(leaf: Any) -> Any:
            if type(leaf) is remote.RemoteTensor:
                return moves.bring(leaf, scope.resolve(name))
            return remote.component(leaf, name)

        with scope.entered(None):
            return tree_map(own, value)

    def _call(self, function: Function[Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """All the calls are queued before any is waited for, since they may meet in collectives."""
        executor = current_executor()
        if not executor._streaming:  # It would start them one at a time.
            executor._drain()
            with executor_scope(Executor()):
                return self._call(function, args, kwargs)
        futures = []
        try:
            # Calls that shared a remote tensor would run one after another, so each gets a copy.
            shares = [self._share((args, kwargs), name) for name in self._names]
            for name, (own_args, own_kwargs) in zip(self._names, shares, strict=True):
                with scope.at(scope.resolve(name)):
                    futures.append(function.submit(*own_args, **own_kwargs))
            pending = list(futures)
            while pending:
                done, pending = wait(pending)
                for future in done:
                    future.result()
        except BaseException:
            for future in futures:
                if not future.cancel():
                    with contextlib.suppress(Exception):
                        future.result()
            raise
        with scope.entered(None):
            return packed.merge(self._names, [future.result() for future in futures])


def _put(value: Any, name: str) -> Any:
    device, value = scope.resolve(name), packed.select(value, name)
    has_tensor = any(isinstance(leaf, torch.Tensor) for leaf in leaves(value))
    if not has_tensor and not isinstance(value, dict):
        value = to_tensor(value)

    def bring(leaf: Any) -> torch.Tensor:
        tensor = leaf if isinstance(leaf, torch.Tensor) else torch.tensor(leaf, device="cpu")
        return moves.bring(tensor, device)

    return tree_map(bring, value)


class _Mode(TorchFunctionMode):
    """Catches the calls that have no packed input, such as factories."""

    def __init__(self, parallel: ParallelDevice) -> None:
        self._parallel = parallel

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if ambient.parallel is not self._parallel or packed.packed_in(args, kwargs):
            return func(*args, **kwargs)
        is_getter = getattr(func, "__name__", "") == "__get__"
        if is_getter or packed.written_by(func, args, kwargs) is not None:
            with scope.entered(None):
                return func(*args, **kwargs)
        results = []
        for name in self._parallel._names:
            device = scope.resolve(name)
            with scope.at(device):
                results.append(func(*args, **kwargs))
            first = next((x for x in leaves(results[-1]) if isinstance(x, torch.Tensor)), None)
            # A query, a view or a copy to this process: it runs where its input is, once.
            if not isinstance(first, remote.RemoteTensor) or first._handle.device is not device:
                return results[0]
        return packed.merge(self._parallel._names, results)
