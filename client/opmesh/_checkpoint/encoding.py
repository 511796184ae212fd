"""Turns a state into the index's JSON, and sets its tensors aside. `decoding` is the inverse."""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from opmesh._checkpoint import calls, index, layouts, trees
from opmesh._checkpoint.protocol import Gradients, Snapshot
from opmesh._checkpoint.snapshots import identity
from opmesh._checkpoint.trees import Key
from opmesh._session.peer import Device
from opmesh._state.packed import PackedTensor
from opmesh._tensor import moving, remote
from opmesh._tensor.transfer import device_of
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.tensors.meta import dtype_name

POLICIES = ("none", "save_variable_devices", "expand_distributed_variables")

_EXACT_IN_JSON = 1 << 53
_NAME_LENGTH = 200


class Shard:
    """What one task is to write."""

    def __init__(self, name: str, writer: Device) -> None:
        self.name, self.writer = name, writer
        self.tensors: dict[str, torch.Tensor] = {}


class Encoder:
    """For one save. `writer_for` says which device's task writes a tensor."""

    def __init__(
        self, save: str, policy: str, writer_for: Callable[[torch.Tensor], Device]
    ) -> None:
        self._save, self._policy, self._writer_for = save, policy, writer_for
        #: By task.
        self.shards: dict[str, Shard] = {}
        #: Those of the objects that it has met, by each one's key.
        self._gradients: dict[Key, Gradients] = {}
        self._seen: dict[Hashable, dict[str, Any]] = {}

    def encode(self, value: Any, key: Key = ()) -> Any:
        trees.check_depth(key)
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if abs(value) <= _EXACT_IN_JSON else _node("int", value=hex(value))
        if kind is float:
            return value if math.isfinite(value) else _node("float", value=repr(value))
        if kind is complex:
            return _node("complex", items=self._each([value.real, value.imag], key))
        if kind in (bytes, bytearray):
            return _node(kind.__name__, value=base64.b64encode(value).decode())
        if kind in (torch.dtype, torch.device):
            return _node(kind.__name__, value=str(value).removeprefix("torch."))
        if kind is range:
            return _node("range", items=self._each([value.start, value.stop, value.step], key))
        if kind in (set, frozenset, torch.Size):
            return _node(kind.__name__, items=self._plain(value, key))
        if isinstance(value, Snapshot):
            return self._snapshot(value, key)
        if isinstance(value, torch.Tensor):
            return self._tensor(value, key)
        if isinstance(value, np.generic | np.dtype) or kind in (np.ndarray, np.memmap):
            return self._numpy(value, key)
        if isinstance(value, dict):
            return self._dict(value, key)
        if isinstance(value, list):
            return self._each(value, key)
        if isinstance(value, tuple):
            return _node("tuple", items=self._each(value, key))
        if isinstance(value, deque):
            return _node("deque", items=self._each(value, key), maxlen=value.maxlen)
        raise _refusal(key, f"an object of type {kind.__name__}")

    def gradients(self) -> Any:
        """Those of the objects in the state, once that has been encoded."""
        items = []
        for key, own in self._gradients.items():
            tensors = [self.encode(tensor, (*key, *inner, "grad")) for inner, tensor in own.items()]
            items.append(_node("dict", keys=self._each(own, key), items=tensors))
        return _node("dict", keys=self._each(self._gradients, ()), items=items)

    def _each(self, values: Any, key: Key) -> list[Any]:
        return [self.encode(value, (*key, number)) for number, value in enumerate(values)]

    def _plain(self, values: Any, key: Key) -> list[Any]:
        if trees.holds_live(list(values)):
            raise _refusal(key, "a set or a dict whose keys are tensors or objects")
        return self._each(values, key)

    def _snapshot(self, snapshot: Snapshot, key: Key) -> Any:
        if snapshot.gradients:
            self._gradients[key] = snapshot.gradients
        node = self.encode(snapshot.value, key)
        if snapshot.kind == "optimizer" and isinstance(snapshot.value, dict):
            node["parameter_shapes"] = [list(shape) for shape in snapshot.shapes]
        return node

    def _dict(self, value: dict[Any, Any], key: Key) -> Any:
        if self._policy == "expand_distributed_variables":
            value = _expanded(value, key)
        kind = next(k for k in (Counter, OrderedDict, dict) if isinstance(value, k))
        items = [self.encode(item, (*key, name)) for name, item in value.items()]
        node = _node(kind.__name__)
        if all(type(name) is str for name in value):
            node["entries"] = dict(zip(value, items, strict=True))
        else:
            node["keys"], node["items"] = self._plain(value, key), items
        if kind is OrderedDict and (metadata := getattr(value, "_metadata", None)) is not None:
            node["metadata"] = self.encode(metadata, (*key, "_metadata"))
        return node

    def _numpy(self, value: Any, key: Key) -> Any:
        dtype = value if isinstance(value, np.dtype) else value.dtype
        if dtype.hasobject:
            raise _refusal(key, "a numpy value that holds Python objects")
        description = self.encode(np.lib.format.dtype_to_descr(dtype), key)
        if isinstance(value, np.dtype):
            return _node("numpy.dtype", dtype=description)
        if isinstance(value, np.generic):
            data = value.tobytes()[: dtype.itemsize]
            return _node("numpy.scalar", dtype=description, value=base64.b64encode(data).decode())
        part = self._dense(torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy()), key)
        return _node("numpy.array", dtype=description, shape=list(value.shape), parts=[part])

    def _tensor(self, tensor: torch.Tensor, key: Key) -> Any:
        if isinstance(tensor, PackedTensor) or not _is_ordinary(tensor):
            raise _refusal(key, f"a tensor of type {type(tensor).__name__}")
        layout = layouts.layout_of(tensor)
        if layout == layouts.DENSE:
            node = self._dense(tensor, key)
        elif layout in layouts.PARTS:
            parts = [self._dense(part, (*key, n)) for n, part in enumerate(_parts_of(tensor))]
            node = _described(tensor, layout=layout, parts=parts)
        else:
            raise _refusal(key, f"a {layout} tensor")
        return node if self._policy == "none" else {**node, "device": device_of(tensor)}

    def _dense(self, tensor: torch.Tensor, key: Key) -> dict[str, Any]:
        if (same := identity(tensor)) not in self._seen:
            writer = self._writer_for(tensor)
            if (task := calls.task_of(writer)) not in self.shards:
                self.shards[task] = Shard(index.shard_name(self._save, len(self.shards)), writer)
            shard = self.shards[task]
            name = trees.name_of(key)[:_NAME_LENGTH].encode(errors="replace").decode()
            while name in shard.tensors or name == "__metadata__":
                name = f"{name}#{len(shard.tensors)}"
            shard.tensors[name] = tensor  # That also keeps its identity from being reused.
            self._seen[same] = _described(tensor, shard=shard.name, name=name)
        return self._seen[same]


def component_key(name: str, replica: int) -> str:
    return f"{name}/replica_{replica}" if replica else name


def _expanded(value: dict[Any, Any], key: Key) -> dict[Any, Any]:
    result = trees.rebuilt(value, [])
    result.clear()
    for name, item in value.items():
        if not (isinstance(item, Snapshot) and item.components and isinstance(name, str)):
            result[name] = item
            continue
        for replica, component in enumerate(item.components):
            if replica and component_key(name, replica) in value:
                raise InvalidArgumentError(
                    f"The key {trees.name_of((*key, component_key(name, replica)))!r} is needed "
                    f"for a component of {name!r}. Rename it, or choose another variable_policy."
                )
            own = Snapshot("tensor", component, gradients=None if replica else item.gradients)
            result[component_key(name, replica)] = own
    return result  # type: ignore[no-any-return]


def _parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    device = moving.location(tensor)
    if device is None:
        return layouts.take_apart(tensor)
    if calls.is_here(device):
        return layouts.take_apart(moving.bring(tensor, None))
    return calls.on(device, layouts.take_apart, tensor)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    """A subclass that handles ops itself may keep its data anywhere."""
    own_ops = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return isinstance(tensor, remote.RemoteTensor) or not own_ops


def _described(tensor: torch.Tensor, **fields: Any) -> dict[str, Any]:
    return _node("tensor", dtype=dtype_name(tensor.dtype), shape=list(tensor.shape), **fields)


def _node(kind: str, **fields: Any) -> dict[str, Any]:
    return {"type": kind, **fields}


def _refusal(key: Key, what: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{trees.name_of(key)!r} cannot be saved: it is {what}, and a checkpoint pickles nothing. "
        "Use plain values and tensors, or an object with state_dict() and load_state_dict()."
    )
