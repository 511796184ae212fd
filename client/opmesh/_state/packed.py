"""`om.pack`, `om.PackedVariable`, and `om.ParallelDevice`, whose results are packed."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torch.overrides import TorchFunctionMode

from opmesh._execution.body import current_body
from opmesh._functions.function import Function
from opmesh._functions.future import wait
from opmesh._serialization.pickling import PayloadPickler
from opmesh._session.ambient import ambient, current_executor, executor_scope, home_name
from opmesh._session.executor import Executor
from opmesh._state.variable import Variable
from opmesh._tensor import moves, remote, scope
from opmesh._tensor.transfer import device_of, fetch
from opmesh_runtime.base.device_spec import LOCAL_TASK, DeviceSpec
from opmesh_runtime.base.errors import InvalidArgumentError, UnimplementedError
from opmesh_runtime.compat.dispatch import no_subclass_torch_function
from opmesh_runtime.compat.tensor import make_wrapper_subclass
from opmesh_runtime.tensors.raw import to_tensor
from opmesh_runtime.tensors.schema import leaves
from opmesh_runtime.tensors.trees import tree_leaves, tree_map

COMPOSITE = f"{LOCAL_TASK}/device:COMPOSITE:0"

# The components agree on these, so the wrapper answers them itself.
_OWN = {"shape", "dtype", "ndim", "device", "layout", "size", "dim", "numel", "__len__", "__hash__"}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_AUGMENTED = [f"__i{name}__" for name in (*_ARITHMETIC, "and", "or", "xor")]
_WRITERS = {"__setitem__", "__set__", "backward", *_AUGMENTED}


class PackedTensor(torch.Tensor):
    """One handle over tensors on several devices, from `om.pack` or a `ParallelDevice`.

    Under a device scope, or in a function on one of its devices, it stands for that device's
    component. Anywhere else an op on it runs on every component, and gives a packed result.
    Components are put in its place above autograd, so their gradients are their own.
    """

    _parts: dict[str, torch.Tensor]
    _opmesh_device = COMPOSITE

    @property
    def components(self) -> list[torch.Tensor]:
        """The tensor of each device, in the order given."""
        return list(self._parts.values())

    def on_device(self, name: str | DeviceSpec) -> Any:
        """The component on that device."""
        return self._opmesh_component(scope.resolve(name).name)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        with scope.entered(None):
            return f"{type(self).__name__}({', '.join(map(repr, self.components))})"

    def __str__(self) -> str:
        with scope.entered(None):
            return f"{type(self).__name__}({', '.join(map(str, self.components))})"

    def __deepcopy__(self, memo: dict[int, Any]) -> PackedTensor:
        with scope.entered(None):
            return from_parts(copy.deepcopy(self._parts, memo))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function_name(func) in _OWN:
            with no_subclass_torch_function():
                return func(*args, **(kwargs or {}))
        return apply(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise UnimplementedError(f"{func} cannot take a packed tensor here. Pass a component.")

    def _opmesh_component(self, name: str) -> torch.Tensor:
        if name not in self._parts:
            raise InvalidArgumentError(
                f"The packed tensor has no component on {name}, only on {', '.join(self._parts)}."
            )
        return self._parts[name]

    def _opmesh_fetch(self) -> list[torch.Tensor]:
        return [fetch(component) for component in self.components]

    def _opmesh_reduce(self, pickler: PayloadPickler) -> Any:
        pickler.packed = True
        return _unpickle, (self._parts, vars(self).get("_name"))


class PackedVariable(PackedTensor):
    """One handle over variables on several devices. Each device sees its own.

    It takes its shape, dtype and `trainable` from the first. With no device to choose one, its
    methods act on every component.
    """

    _name: str | None = None

    @staticmethod
    def __new__(cls, variables: Iterable[Variable], name: str | None = None) -> Any:
        variables = list(variables)
        if not variables:
            raise ValueError("A PackedVariable needs a non-empty list of variables.")
        for index, variable in enumerate(variables):
            if not isinstance(variable, Variable):
                raise ValueError(
                    f"A PackedVariable takes only om.Variable, but the item at index {index} is of "
                    f"type {type(variable).__name__}."
                )
        return _unpickle(_by_device(variables), name)

    def __init__(self, variables: Iterable[Variable], name: str | None = None) -> None:
        pass

    @property
    def name(self) -> str | None:
        """The name that it was given, or else the first component's."""
        return self._name or self._first.name

    @property
    def trainable(self) -> bool:
        """Whether the first component is."""
        return self._first.trainable

    def read_value(self) -> torch.Tensor:
        """A copy of this device's component, or else of all, packed."""
        return apply(Variable.read_value, (self,), {})  # type: ignore[no-any-return]

    def assign(self, value: Any) -> Self:
        """Sets this device's component, or else each, and returns the variable."""
        apply(Variable.assign, (self, value), {})
        return self

    def assign_add(self, value: Any) -> Self:
        """Adds to this device's component, or else to each, and returns the variable."""
        apply(Variable.assign_add, (self, value), {})
        return self

    def assign_sub(self, value: Any) -> Self:
        """Subtracts from this device's component, or else from each, and returns the variable."""
        apply(Variable.assign_sub, (self, value), {})
        return self

    @property
    def _first(self) -> Variable:
        first = self.components[0]
        assert isinstance(first, Variable)
        return first


def pack(items: Iterable[torch.Tensor]) -> PackedTensor:
    """One handle over tensors or variables of one shape and dtype, each on a different device.

    Each device sees its own component. Variables give a `PackedVariable`.
    """
    items = list(items)
    if not items:
        raise ValueError("om.pack needs a non-empty list of tensors or variables.")
    for index, item in enumerate(items):
        if not isinstance(item, torch.Tensor) or isinstance(item, PackedTensor):
            raise TypeError(f"om.pack cannot take the {type(item).__name__} at index {index}.")
    return from_parts(_by_device(items))


def from_parts(parts: dict[str, torch.Tensor]) -> PackedTensor:
    first = next(iter(parts.values()))
    for index, part in enumerate(parts.values()):
        if (part.dtype, part.shape) != (first.dtype, first.shape):
            raise ValueError(
                f"Components must have one dtype and shape, but the first is {first.dtype} "
                f"{tuple(first.shape)} and number {index} is {part.dtype} {tuple(part.shape)}."
            )
    variables = all(isinstance(part, Variable) for part in parts.values())
    cls = PackedVariable if variables else PackedTensor
    packed: PackedTensor = make_wrapper_subclass(cls, first.shape, dtype=first.dtype)
    packed._parts = parts
    return packed


def apply(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `func` on the components that the calling code's device sees."""
    if ambient.parallel is not None:
        return each(ambient.parallel.components, func, args, kwargs)
    names = list(packed_in(args, kwargs)[0]._parts)
    if (active := scope.current_scope()) is not None:
        name = active.device().name
    elif current_body.get() is not None and home_name() in names:
        name = home_name()
    else:
        return each(names, func, args, kwargs)
    args, kwargs = select((args, kwargs), name)
    return _invoke(func, args, kwargs)


def each(names: Sequence[str], func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `func` under each device's scope, with its components, and packs what it returns."""
    target = written_by(func, args, kwargs)
    if target is not None and not isinstance(target, PackedTensor):
        raise InvalidArgumentError(
            f"{function_name(func)} would write one tensor from several devices. Pack it first."
        )
    results = []
    for name in names:
        own_args, own_kwargs = select((args, kwargs), name)
        with scope.entered(scope.Scope(DeviceSpec.from_string(name))):
            results.append(_invoke(func, own_args, own_kwargs))
    return merge(names, results, packed_in(args, kwargs))


def merge(names: Sequence[str], results: list[Any], inputs: Sequence[PackedTensor] = ()) -> Any:
    """Turns one result for each device into one result, of the same form, with packed tensors."""
    first = results[0]
    if isinstance(first, torch.Tensor):
        parts = dict(zip(names, results, strict=True))
        for packed in inputs:
            if all(packed._parts.get(name) is part for name, part in parts.items()):
                return packed
        return from_parts(parts)
    columns = list(map(tree_leaves, results))
    alike = len(set(map(len, columns))) == 1
    if alike and any(isinstance(leaf, torch.Tensor) for leaf in columns[0]):
        merged = iter([merge(names, list(row), inputs) for row in zip(*columns, strict=True)])
        return tree_map(lambda leaf: next(merged), first)
    with contextlib.suppress(ValueError):  # As from comparing NumPy arrays.
        if all(result == first for result in results[1:]):
            return first
    raise InvalidArgumentError(
        "The devices got different values, which are not tensors and cannot be packed. Take one "
        "component, with `.components`, `unpack` or a device scope."
    )


def select(value: Any, name: str) -> Any:
    return tree_map(lambda leaf: remote.component(leaf, name), value)


def packed_in(args: Any, kwargs: dict[str, Any]) -> list[PackedTensor]:
    return [x for x in leaves([args, list(kwargs.values())]) if isinstance(x, PackedTensor)]


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The tensor that a PyTorch function changes, going by its name, or None."""
    name = getattr(func, "__name__", "")
    writes = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
    target = kwargs.get("out", (*args, *kwargs.values(), None)[0] if writes else None)
    first = next(leaves(target), None)
    return first if isinstance(first, torch.Tensor) else None


def function_name(func: Any) -> str:
    """For a property's getter, the property's name."""
    name = str(getattr(func, "__name__", ""))
    return str(getattr(func.__self__, "__name__", name)) if name == "__get__" else name


def _invoke(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """PyTorch passes on its own version of a method, which a component's class may override."""
    name = getattr(func, "__name__", "")
    if args and isinstance(args[0], torch.Tensor) and getattr(torch.Tensor, name, None) is func:
        func = getattr(type(args[0]), name)
    return func(*args, **kwargs)


def _by_device(items: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    parts = {device_of(item): item for item in items}
    if len(parts) < len(items):
        kinds = {(item.dtype, item.shape) for item in items}
        also = "one dtype and shape, and " if len(kinds) > 1 else ""
        devices = ", ".join(map(device_of, items))
        raise ValueError(f"Components must have {also}different devices. These are on {devices}.")
    return parts


def _unpickle(parts: dict[str, torch.Tensor], name: str | None) -> PackedTensor:
    packed = from_parts(parts)
    vars(packed)["_name"] = name
    return packed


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
    def device_ids(self) -> PackedTensor:
        """Each component's index, on that component."""
        return self.pack(range(len(self._names)))  # type: ignore[no-any-return]

    def pack(self, values: Iterable[Any]) -> Any:
        """Takes a tensor, a number or a dict of them for each component, and puts it there."""
        values = list(values)
        if len(values) != len(self._names):
            raise ValueError(f"There are {len(self._names)} components, and {len(values)} values.")
        with scope.entered(None):
            placed = [_put(value, name) for value, name in zip(values, self._names, strict=True)]
            return merge(self._names, placed)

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
        return each(self._names, func, args, kwargs)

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
            return merge(self._names, [future.result() for future in futures])


def _put(value: Any, name: str) -> Any:
    device, value = scope.resolve(name), select(value, name)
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
        if ambient.parallel is not self._parallel or packed_in(args, kwargs):
            return func(*args, **kwargs)
        is_getter = getattr(func, "__name__", "") == "__get__"
        if is_getter or written_by(func, args, kwargs) is not None:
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
        return merge(self._parallel._names, results)
