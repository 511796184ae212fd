"""`om.to`, `om.fetch` and `om.device_of`: for tensors, modules and nested structures."""

from __future__ import annotations

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, TypeVar

import torch
from torch import nn

from opmesh._session import copies
from opmesh._session.ambient import current_body, current_client, home_name
from opmesh._session.peer import Device
from opmesh._tensor import holders, moving, remote, scope
from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.base.errors import FailedPreconditionError

T = TypeVar("T")


def to(x: T, device: str | DeviceSpec) -> T:
    """Copies a tensor, or those in a nested structure, to a device. Gradients flow back.

    A module is moved in place and returned, and an optimizer that was made for it goes on working.
    A copy on this process's `CPU:0` or, in a function, on the function's device is a plain tensor.
    """
    found = scope.resolve(device)
    target = None if found.name == home_name() else found
    seen: dict[int, Any] = {}

    def move(value: Any) -> Any:
        if isinstance(value, nn.Module):
            _move_module(value, target)
        elif isinstance(value, torch.Tensor):
            if id(value) not in seen:
                seen[id(value)] = moving.move(remote.component(value, found.name), target)
            return seen[id(value)]
        return value

    with scope.entered(None):
        return map_structure(x, move)  # type: ignore[no-any-return]


def fetch(x: Any) -> Any:
    """A local copy of a tensor, variable, future, reference, module, or what holds any of them.

    A tensor comes without its history. Use `.cpu()` for a copy that gradients flow through.
    """
    if type(x) is remote.RemoteTensor and current_body.get() is None:
        return copies.fetch(x._handle)
    memo: dict[int, Any] = {remote.FETCH: True}
    together: dict[int, Any] = {}

    def local(value: Any) -> Any:
        if value is not x and hasattr(value, "_opmesh_fetch_with"):
            if id(value) not in together:
                together.update(value._opmesh_fetch_with(leaves_of(x)))
            return together[id(value)]
        if hasattr(value, "_opmesh_fetch"):
            return value._opmesh_fetch()
        if isinstance(value, nn.Module | torch.optim.Optimizer):
            twin = copy.deepcopy(value, memo)
            for parameter in value.parameters() if isinstance(value, nn.Module) else ():
                _copy_hooks(parameter, memo.get(id(parameter), parameter))
            return twin
        if not isinstance(value, torch.Tensor):
            return holders.replaced(value, _is_elsewhere, each_held)
        result = moving.copy_value(value, None)
        if type(result) is type(value) and not moving.is_wrapper(value):
            vars(result).update(vars(value))
        return result

    def each_held(values: list[Any]) -> list[Any]:
        """An object's parameters stay parameters, and its replicated objects stay linked."""
        others = iter(fetch([v for v in values if not remote.is_parameter(v)]))
        return [copy.deepcopy(v, memo) if remote.is_parameter(v) else next(others) for v in values]

    with scope.entered(None):
        return map_structure(x, local)


def _copy_hooks(tensor: torch.Tensor, twin: torch.Tensor) -> None:
    for name in moving.HOOK_TABLES if twin is not tensor else ():
        table = getattr(tensor, name) or {}
        if hooks := {key: hook for key, hook in table.items() if not moving.is_own_hook(hook)}:
            setattr(twin, name, collections.OrderedDict(hooks))


def _is_elsewhere(value: Any) -> bool:
    return isinstance(value, remote.RemoteTensor) or hasattr(type(value), "_opmesh_fetch")


def device_of(x: Any) -> str:
    """The full name of the device that holds a tensor, a variable, a reference or a module."""
    if isinstance(x, nn.Module):
        names = {device_of(tensor) for tensor in (*x.parameters(), *x.buffers())}
        if len(names) > 1:
            raise ValueError(f"The module is on several devices: {', '.join(sorted(names))}.")
        return names.pop() if names else home_name()
    if hasattr(x, "_opmesh_device"):
        return str(x._opmesh_device)
    if hasattr(x, "_handle"):
        return str(x._handle.device.name)
    if isinstance(x, torch.Tensor):
        return home_name() if x.is_cpu else _holder_of(x)
    raise TypeError(f"A {type(x).__name__} is on no device. Pass a tensor, or an opmesh handle.")


def _holder_of(tensor: torch.Tensor) -> str:
    """For a plain tensor on an accelerator: the first of this task's devices on its hardware."""
    body = current_body.get()
    own = [*([body.device] if body else ()), *current_client().engine.devices.values()]
    return next((d.name for d in own if d.torch_device == tensor.device), home_name())


def current_device() -> torch.device:
    """Inside a function, its `torch.device`, where its factory ops land. Otherwise `cpu`."""
    body = current_body.get()
    return torch.device("cpu") if body is None else (body.core or body.device).torch_device


def map_structure(value: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuilds lists, tuples, deques, mappings and dataclasses, with their leaves changed."""
    if isinstance(value, torch.Size | torch.Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        items = [map_structure(item, change) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)) and isinstance(
            value, tuple
        ):
            return value
        return type(value)(*items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, MutableMapping):
        result = copy.copy(value) if isinstance(value, dict) else _apart_from(value)
        for key, item in value.items():
            result[key] = map_structure(item, change)
        return result
    if type(value) is collections.deque:
        return collections.deque([map_structure(item, change) for item in value], value.maxlen)
    if dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                item = map_structure(getattr(value, field.name), change)
                object.__setattr__(record, field.name, item)
        return record
    return change(value)


def leaves_of(value: Any) -> list[Any]:
    """Those that `map_structure` would change, in its order. It builds and writes nothing."""
    leaves: list[Any] = []
    _collect(value, leaves, ())
    return leaves


def _collect(value: Any, leaves: list[Any], within: tuple[int, ...]) -> None:
    if (items := _items_of(value)) is None:
        leaves.append(value)
    elif id(value) not in within:
        within = (*within, id(value))
        for item in items:
            _collect(item, leaves, within)


def _items_of(value: Any) -> Iterable[Any] | None:
    if isinstance(value, torch.Size | torch.Tensor):
        return None
    if isinstance(value, list | tuple) or type(value) is collections.deque:
        return value
    if isinstance(value, MutableMapping):
        return (item for _, item in value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        names = (field.name for field in dataclasses.fields(value))
        return (getattr(value, name) for name in names if hasattr(value, name))
    return None


def _apart_from(mapping: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
    """A shallow copy alone would share the dict in which such a class keeps its entries."""
    twin = copy.copy(mapping)
    attributes = getattr(twin, "__dict__", {})
    attributes.update({k: copy.copy(v) for k, v in attributes.items() if isinstance(v, dict)})
    return twin


def _move_module(module: nn.Module, target: Device | None) -> None:
    # Everything is copied before anything is changed, so a failure leaves the module as it was.
    with torch.no_grad():
        held = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
        moved = {
            key: _moved_copy(tensor, target)
            for key, tensor in held.items()
            if moving.location(tensor) is not target
        }
    recurrent = [part for part in module.modules() if isinstance(part, nn.RNNBase)]
    for part in recurrent:
        part._flat_weight_refs = []  # swap_tensors refuses a tensor that has weak references.
    swapped: list[tuple[str, nn.Parameter]] = []
    try:
        for name, parameter in module.named_parameters():
            if id(parameter) in moved:
                _swap(name, parameter, moved[id(parameter)])
                swapped.append((name, parameter))
    except FailedPreconditionError:
        for name, parameter in swapped:
            _swap(name, parameter, moved[id(parameter)])
        raise
    finally:
        for part in recurrent:
            part._init_flat_weights()
    for owner in module.modules():
        for name, buffer in owner._buffers.items():
            owner._buffers[name] = moved.get(id(buffer), buffer)


def _moved_copy(tensor: torch.Tensor, target: Device | None) -> torch.Tensor:
    data = moving.copy_value(tensor, target)
    extras = remote.attributes(tensor)
    data = remote.dress(data, tensor.requires_grad, remote.is_parameter(tensor), extras)
    if tensor.is_leaf and tensor.grad is not None:
        data.grad = moving.copy_value(tensor.grad, target)
    return data


def _swap(name: str, parameter: torch.Tensor, moved: torch.Tensor) -> None:
    """Keeps the Python object, which optimizers and tied layers hold, and the user's hooks."""
    hooks, after = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    try:
        torch.utils.swap_tensors(parameter, moved)
    except RuntimeError as error:
        raise FailedPreconditionError(
            f"The parameter {name!r} cannot be moved while something else holds its data, such as "
            f"a view or a loss that has not been through backward(). Drop that first. ({error})"
        ) from None
    if hooks is not None:
        parameter._backward_hooks = hooks
        moving.rehome(parameter)
    if after is not None:
        parameter._post_accumulate_grad_hooks = after
