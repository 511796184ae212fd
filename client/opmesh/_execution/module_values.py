"""Pickles the values of a module's globals one by one, for a worker's copy of that module.

So a change to one leaves the worker's others alone, and one that cannot be pickled spoils no other.
What several share stays shared, if it is a global itself, or a tensor.
"""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import PosixPath
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from opmesh._execution.captures import CaptureGuard
from opmesh._execution.import_statements import imports_of
from opmesh._serialization.pickling import PayloadPickler, PayloadUnpickler, content_of
from opmesh._session import user_code
from opmesh_runtime.compat.pickling import (
    code_globals,
    find_or_make_class,
    make_class,
    make_function,
    with_globals,
)

# Sharing these makes no difference, or is seen to by other means.
_NOT_SHARED = (type(None), int, float, str, bytes, tuple, type, ModuleType)

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_CACHED = type(functools.cache(len))

_versions = itertools.count()
# Threads may race to add to these, which at worst sends or loads a value needlessly.
#: In the client: the latest of each object, by the object's id.
_pickled: weakref.WeakValueDictionary[int, GlobalValue] = weakref.WeakValueDictionary()
#: In a worker: those that have come, by version.
_arrived: weakref.WeakValueDictionary[int, GlobalValue] = weakref.WeakValueDictionary()
#: In a worker: what each class had when it came as a global in its own right.
_members: dict[type, dict[str, Any]] = {}


class GlobalValue:
    """One object of the client's, as it was at one moment. It compares by identity."""

    def __init__(
        self,
        version: int,
        serial: int,
        data: bytes | None,
        contents: list[Any],
        imports: frozenset[str],
    ) -> None:
        #: All the versions of one object have the same serial.
        self.version, self.serial = version, serial
        #: None if it cannot be pickled. The contents are tensors, handles and other such values.
        self.data, self.contents = data, contents
        #: The modules that loading or using it may import.
        self.imports = imports
        #: The object, once this process has it. The first to be added counts.
        self.objects: list[Any] = []
        self._guard: CaptureGuard | None = None
        self._classes: list[type] = []

    def __reduce__(self) -> Any:
        return _arrive, (self.version, self.serial, self.data, self.contents, self.imports)

    @staticmethod
    def of(value: Any, shared: dict[int, GlobalValue]) -> GlobalValue:
        """Its present version. `shared` has the module's earlier globals, and gains this one."""
        known = _pickled.get(id(value))
        if known is None or not known.unchanged():
            known = _pickled[id(value)] = _pickle(value, known, shared)
        if known.data is not None and not isinstance(value, _NOT_SHARED):
            shared[id(value)] = known
        return known

    def unchanged(self) -> bool:
        return self._guard is None or self._guard.unchanged()

    def load(self, move: Callable[[str], str] = str) -> Any:
        """`move` gives the worker's counterpart of an absolute path."""
        if not self.objects:
            assert self.data is not None
            unpickler = _ValueUnpickler(self.data, self.contents, move)
            value = unpickler.unpack()
            self._classes = unpickler.classes
            for cls in self._classes:
                if cls is value or not user_code.travels_by_name(cls) or "." in cls.__qualname__:
                    _members[cls] = dict(vars(cls))
            self.restore_classes()
            self.objects.append(value)
        return self.objects[0]

    def restore_classes(self) -> None:
        """One that has since come inside another value has methods that miss the module's."""
        for cls in filter(_members.__contains__, self._classes):
            user_code.set_members(cls, _members[cls])


def _pickle(value: Any, older: GlobalValue | None, shared: dict[int, GlobalValue]) -> GlobalValue:
    version, guard, pickler = next(_versions), _ValueGuard(value), _ValuePickler(value, shared)
    serial = version if older is None else older.serial
    try:
        data = pickler.pack(value, "A module's global")
    except Exception:  # The worker runs the source, and so makes its own.
        made = GlobalValue(version, serial, None, [], frozenset())
    else:
        imports = frozenset(pickler.modules)
        made = GlobalValue(version, serial, data, list(map(content_of, pickler.items)), imports)
        # One whose pickle is never the same twice would be sent anew for every call.
        made._guard = guard if guard.unchanged() else None
    made.objects.append(value)
    return made


def _arrive(version: int, *fields: Any) -> GlobalValue:
    return _arrived.setdefault(version, GlobalValue(version, *fields))


def import_module(name: str) -> ModuleType:
    """Unlike importlib's, it accepts two threads that import a cycle from different ends."""
    __import__(name)
    return sys.modules[name]


def users_module(name: Any) -> ModuleType | None:
    """The client's module of that name, if it has been imported and is the user's own."""
    module = sys.modules.get(name)
    if type(module) is not ModuleType or module.__name__ != name or name == "__main__":
        return None
    return module if user_code.travels_by_value(name) and module.__spec__ else None


def _home(function: FunctionType) -> ModuleType | None:
    module = users_module(function.__globals__.get("__name__"))
    return module if module is not None and vars(module) is function.__globals__ else None


class _GlobalsOf(NamedTuple):
    """A value that unpickles as the very dict of a module."""

    module: ModuleType

    def __reduce__(self) -> Any:
        return vars, (self.module,)


class _ValuePickler(PayloadPickler):
    """Refers to the user's modules by name, and leaves their functions' globals in them."""

    def __init__(self, value: Any, shared: dict[int, GlobalValue]) -> None:
        self._value, self._shared = value, shared
        self.modules: set[str] = set()
        super().__init__()

    def persistent_id(self, obj: Any) -> int | str | None:
        if (type(obj) is str and obj.startswith("/")) or type(obj) is PosixPath:
            return f"{'s' if type(obj) is str else 'p'}{obj}"
        if obj is self._value:
            return None
        other = self._shared.get(id(obj))
        plain = type(obj) in (torch.Tensor, torch.nn.Parameter)
        if other is None and plain and not isinstance(self._value, torch.Tensor):
            other = GlobalValue.of(obj, self._shared)
        return None if other is None or other.data is None else self.slot(other)

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is ModuleType and users_module(obj.__name__) is obj:
            self.modules.add(obj.__name__)
            return import_module, (obj.__name__,)
        if isinstance(obj, type) and users_module(obj.__module__):
            self.modules.add(obj.__module__)
        if type(obj) in _LOCKS:
            return _LOCKS[type(obj)], ()
        if type(obj) is _CACHED and users_module(obj.__module__):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        reduction = super().reducer_override(obj)
        if reduction is NotImplemented or reduction[0] is not make_function:
            return reduction
        self.modules |= imports_of(obj).names
        home = _home(obj)
        return reduction if home is None else with_globals(reduction, _GlobalsOf(home))


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _ValueUnpickler(PayloadUnpickler):
    def __init__(self, data: bytes, contents: list[Any], move: Callable[[str], str]) -> None:
        super().__init__(data, contents)
        self._move = move
        self.classes: list[type] = []

    def persistent_load(self, key: int | str) -> Any:
        if isinstance(key, int):
            return self.contents[key].load(self._move)
        return (str if key[0] == "s" else PosixPath)(self._move(key[1:]))

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._make_class if found is make_class else found

    def _make_class(self, *arguments: Any) -> type:
        self.classes.append(find_or_make_class(*arguments))
        return self.classes[-1]


class _ValueGuard(CaptureGuard):
    """Watches what `_ValuePickler` writes, and so stops at the user's modules."""

    def _meet(self, obj: Any) -> None:
        if type(obj) is not ModuleType or users_module(obj.__name__) is not obj:
            super()._meet(obj)

    def _follow(self, function: FunctionType) -> Iterable[str]:
        return () if _home(function) else code_globals(function.__code__)
