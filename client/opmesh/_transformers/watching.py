"""Notices the first use of a tensor, or of an optimizer's state, whose values are elsewhere."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from opmesh_runtime.compat.dispatch import no_subclass_torch_function
from opmesh_runtime.compat.tensor import get_grad
from opmesh_runtime.tensors.trees import tree_leaves

_PROPERTIES = ("shape", "dtype", "device", "layout", "ndim", "requires_grad", "is_leaf", "grad_fn")
_PLACES = ("is_cpu", "is_cuda", "is_meta", "is_sparse")
_METHODS = ("size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "__len__")
#: What needs no values. The Trainer counts the parameters at every step.
_WITHOUT_VALUES = frozenset(
    {getattr(Tensor, name).__get__ for name in (*_PROPERTIES, *_PLACES)}
    | {getattr(Tensor, name) for name in _METHODS}
    | {torch.numel, torch.empty_like, torch.zeros_like, torch.ones_like}
    | {Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones}
)
_OVERWRITING = frozenset({Tensor.copy_, Tensor.fill_, Tensor.zero_})
#: These take any data, and so do not ask a tensor's class.
_CONSTRUCTORS = frozenset({torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor})


class _Constructors(TorchFunctionMode):
    def __init__(self, use: Callable[[Any], Any]) -> None:
        super().__init__()
        self._use = use

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _CONSTRUCTORS:
            for value in (*args, *kwargs.values()):
                self._use(value)
        return func(*args, **kwargs)


class TensorWatch:
    """Calls `on_use` before anything reads or writes a watched tensor, and then watches it no more.

    The tensor stays the same object, and only has another class meanwhile. So it is noticed on any
    thread and through any reference, and other tensors pay nothing.
    """

    def __init__(
        self,
        on_use: Callable[[Tensor], None],
        has_gradients: Callable[[], bool],
        on_overwrite: Callable[[Tensor], object] | None = None,
    ) -> None:
        """`on_overwrite` stands in for `on_use` where all the values are replaced unread."""
        self._on_use, self._has_gradients = on_use, has_gradients
        self._on_overwrite = on_overwrite
        self._classes: dict[type, type] = {}
        self._originals: dict[type, type] = {}

    def watch(self, tensor: Tensor) -> None:
        if (kind := type(tensor)) not in self._originals:
            if kind not in self._classes:
                self._classes[kind] = self._subclass(kind)
                self._originals[self._classes[kind]] = kind
            tensor.__class__ = self._classes[kind]

    def release(self, tensor: Tensor) -> None:
        tensor.__class__ = self._originals.get(type(tensor), type(tensor))

    def constructors(self) -> TorchFunctionMode:
        """A scope in which `torch.tensor(watched)` and its like count as uses, on this thread."""
        return _Constructors(self._use)

    def _use(self, value: Any) -> Any:
        if type(value) in self._originals:
            self._on_use(value)
            self.release(value)
        return value

    def _subclass(self, kind: type) -> type:
        def torch_function(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if func not in _WITHOUT_VALUES and (func != get_grad or self._has_gradients()):
                found = [leaf for leaf in tree_leaves((args, kwargs)) if type(leaf) in types]
                if watched := [leaf for leaf in found if type(leaf) in self._originals]:
                    target = args[0] if func in _OVERWRITING else kwargs.get("out")
                    if self._on_overwrite and sum(each is target for each in watched) == 1:
                        self._on_overwrite(target)
                        self.release(target)
                    for tensor in watched:
                        self._use(tensor)
                    return func(*args, **kwargs)
            with no_subclass_torch_function():
                return func(*args, **kwargs)

        def detach(tensor: Tensor) -> Tensor:
            plain: Tensor = self._use(tensor).detach()
            # `nn.Parameter(tensor)` takes it for a subclass, whose `detach` must keep the class.
            frame = inspect.currentframe()
            caller = frame and frame.f_back and frame.f_back.f_code
            wraps = kind is nn.Parameter and caller is nn.Parameter.__new__.__code__
            return nn.Parameter(plain, requires_grad=False) if wraps else plain

        members = {
            "detach": detach,
            "__torch_function__": classmethod(lambda cls, *a, **k: torch_function(*a, **k)),
            # These look at the class before they look at the values.
            "__new__": lambda cls, *args, **kwargs: kind(*args, **kwargs),
            "__deepcopy__": lambda tensor, memo: copy.deepcopy(self._use(tensor), memo),
            "__reduce_ex__": lambda tensor, protocol: self._use(tensor).__reduce_ex__(protocol),
            "__slots__": (),
        }
        return type(kind)(kind.__name__, (kind,), members)


class AbsentState(MutableMapping[Any, Any]):
    """Stands for `optimizer.state`. At its first use, `fill` brings the real one up to date."""

    def __init__(self, real: Any, fill: Callable[[], None]) -> None:
        self.real, self._fill = real, fill

    def _filled(self) -> Any:
        self._fill()
        return self.real

    def __getitem__(self, key: Any) -> Any:
        return self._filled()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._filled()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._filled()[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._filled()

    def __iter__(self) -> Iterator[Any]:
        keys: Iterator[Any] = iter(self._filled())
        return keys

    def __len__(self) -> int:
        return len(self._filled())

    def get(self, key: Any, default: Any = None) -> Any:
        return self._filled().get(key, default)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._filled().__reduce_ex__(protocol)
