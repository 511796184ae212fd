"""`om.pack` and `om.PackedVariable`."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch

from opmesh._execution.body import current_body
from opmesh._serialization.pickling import PayloadPickler
from opmesh._session.ambient import ambient, home_name
from opmesh._state.variable import Variable
from opmesh._tensor import remote, scope
from opmesh._tensor.transfer import device_of, fetch
from opmesh_runtime.base.device_spec import LOCAL_TASK, DeviceSpec
from opmesh_runtime.base.errors import InvalidArgumentError, UnimplementedError
from opmesh_runtime.compat.dispatch import no_subclass_torch_function
from opmesh_runtime.compat.tensor import make_wrapper_subclass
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
