"""The user's modules as they travel: found and copied in the client, and held in a worker.

One that the client has not imported travels as its source. One that it has imported travels with
the values of its globals, and goes along with each function that may import it.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

from opmesh._execution.import_statements import imports_of
from opmesh._execution.module_values import GlobalValue, users_module
from opmesh._serialization import pickling
from opmesh._session import process, user_code
from opmesh_runtime.compat.imports import is_being_imported

# The globals that say where a module is. A worker's copy has its own.
_LOCAL = frozenset(
    {"__name__", "__file__", "__path__", "__spec__", "__loader__", "__package__", "__cached__"}
    | {"__builtins__", "__warningregistry__"}
)
_REGISTERS = re.compile(r"register|torch\.library|safe_globals", re.IGNORECASE)


@dataclass(eq=False)
class ModuleCopy:
    """One of the client's modules at one moment. Immutable."""

    name: str
    #: The client's file. A namespace package has none.
    origin: str | None
    #: None if there is only a compiled file.
    source: bytes | None
    #: A package's folders, and the names of what is in them, each with whether it is a package.
    folders: list[str] | None
    members: dict[str, bool]
    class_prefix: str
    #: None if the client has not imported it.
    values: dict[str, GlobalValue] | None = None
    #: Whether the client's import of it is what has made the call.
    unfinished: bool = False
    #: Whether its source must run on a worker too, since it registers something with a library.
    registers: bool = False
    #: The modules that its values may import.
    needs: frozenset[str] = frozenset()
    version: bytes = field(default_factory=lambda: os.urandom(8))


class ModuleCopies(tuple[ModuleCopy, ...]):
    """What a function takes along. Unpickling it brings a worker's modules up to date."""

    def __reduce__(self) -> Any:
        return _receive, (tuple(self),)


# In a worker, any thread may add to these, and the last to do so counts.
#: The latest copy of each module.
held: dict[str, ModuleCopy] = {}
#: The modules that were asked for, and that the client has only in compiled form.
compiled: set[str] = set()

# The same goes for these, in the client.
#: The modules that workers have asked for. Any function that imports may come to them.
asked_for: set[str] = set()
#: The latest copy of each module, with the names and the objects that the module had then.
_copies: dict[str, tuple[ModuleCopy, dict[str, Any]]] = {}
_finding = threading.Lock()  # Python's caches of folders may be emptied by one thread at a time.


def modules_for(function: FunctionType) -> ModuleCopies | None:
    """The present copies of the imported modules that the function may import in its turn."""
    imports = imports_of(function)
    if not (imports.names or imports.computed) or user_code.for_another_client.get():
        return None
    get, others = (held.get, held.keys()) if process.is_worker else (_copy, asked_for)
    found = _with_needs(imports.names, get, {})
    if imports.computed or any(found.values()) or not others.isdisjoint(imports.names):
        _with_needs(list(others), get, found)
    copies = (found[name] for name in sorted(found))
    return ModuleCopies(copy for copy in copies if copy and copy.values is not None) or None


def _with_needs(
    names: Iterable[str], get: Callable[[str], ModuleCopy | None], found: dict[str, Any]
) -> dict[str, ModuleCopy | None]:
    pending = list(names)
    while pending:
        if (name := pending.pop()) not in found:
            copy = found[name] = get(name)
            pending += (name.rpartition(".")[0], *copy.needs) if copy else ()
    return found


def _receive(copies: tuple[ModuleCopy, ...]) -> None:
    if not process.is_worker:
        return
    for copy in copies:
        if copy.name not in held or held[copy.name].version != copy.version:
            held[copy.name] = copy
    for copy in copies:
        if copy.name in user_code.from_client and copy.name in sys.modules:
            __import__(copy.name)  # Another thread may be half-way through it.
            module = sys.modules[copy.name]
            if update := getattr(getattr(module, "__loader__", None), "update", None):
                update(module, held[copy.name])


# The rest runs in the client.


def look_up(name: str) -> ModuleCopy | None:
    """What `import name` would give, if that is the user's own. It imports nothing."""
    with _finding:
        importlib.invalidate_caches()  # The program may have only just written the file.
        spec = _find(name)
    if spec is None:
        return None
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
    if all(user_code.is_installed(str(place)) for place in places):
        return None
    if user_code.must_be_installed(name):
        return ModuleCopy(name, spec.origin, None, None, {}, "")
    asked_for.add(name)
    return _copy(name) or _read(name, spec)


def top_level_names() -> frozenset[str]:
    """The names that may be modules in the user's folders."""
    folders = [entry for entry in sys.path if not user_code.is_installed(entry)]
    return frozenset(_members(folders))


def _find(name: str) -> ModuleSpec | None:
    package, _, last = name.rpartition(".")
    if name in sys.modules or not package:
        with contextlib.suppress(ValueError):  # It has no spec, or no name.
            return importlib.util.find_spec(name)
        return None
    if (module := sys.modules.get(package)) is not None:
        folders = getattr(module, "__path__", None)
    else:
        folders = (spec := _find(package)) and spec.submodule_search_locations
    # By its full name, a namespace package would need its parent to have been imported.
    return PathFinder.find_spec(last, list(folders)) if folders else None


def _members(folders: Iterable[str]) -> dict[str, bool]:
    members = {}
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder or ".") as entries:
            for entry in entries:
                if entry.name.endswith((".py", ".so")):
                    members[entry.name.partition(".")[0]] = False
                elif "." not in entry.name and entry.is_dir():
                    members[entry.name] = True
    return members


def _read(name: str, spec: ModuleSpec) -> ModuleCopy:
    origin, folders = spec.origin if spec.has_location else None, spec.submodule_search_locations
    folders = None if folders is None else list(folders)
    source: bytes | None = None if origin else b""
    if origin and origin.endswith(".py") and hasattr(spec.loader, "get_data"):
        with contextlib.suppress(OSError):
            source = spec.loader.get_data(origin)  # type: ignore[union-attr]
    members = {
        member: is_folder
        for member, is_folder in _members(folders or ()).items()
        if member != "__init__"
        if not is_folder or any(os.path.isfile(f"{f}/{member}/__init__.py") for f in folders or ())
    }
    return ModuleCopy(name, origin, source, folders, members, user_code.class_prefix)


def _copy(name: str) -> ModuleCopy | None:
    """The module with its values, or None if it has not been imported or is not the user's."""
    if (module := users_module(name)) is None:
        return None
    if (unfinished := is_being_imported(module)) and not _is_imported_here(module):
        return None  # One process would wait for all of it. The source gives as much.
    variables = vars(module).copy()
    old, seen = _copies.get(name, (None, {}))
    same = len(seen) == len(variables) and all(map(is_, seen.values(), variables.values()))
    same = same and old is not None and old.unfinished == unfinished
    if old and same and all(value.unchanged() for value in (old.values or {}).values()):
        return old
    assert module.__spec__ is not None
    copy = _read(name, module.__spec__)
    if old and not old.unfinished and seen["__spec__"] is module.__spec__:  # It was not reloaded.
        copy.source, copy.registers = old.source, old.registers
    else:
        copy.registers = _registers(copy.source or b"", variables)
    shared: dict[int, GlobalValue] = {}
    copy.source, copy.unfinished = copy.source or b"", unfinished
    copy.values = {k: GlobalValue.of(v, shared) for k, v in variables.items() if k not in _LOCAL}
    copy.needs = frozenset().union(*(value.imports for value in copy.values.values()))
    _copies[name] = copy, variables
    return copy


def _registers(source: bytes, variables: dict[str, Any]) -> bool:
    """Whether its top level calls the likes of `gym.register`, whose effect no value carries."""
    called: list[ast.expr] = []
    with contextlib.suppress(SyntaxError, ValueError):  # It has been edited since.
        pending: list[Any] = [ast.parse(source)]
        while pending:
            node = pending.pop()
            called += [node.func] if isinstance(node, ast.Call) else []
            called += getattr(node, "decorator_list", ())
            if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
                pending += ast.iter_child_nodes(node)
    for text in filter(_REGISTERS.search, map(ast.unparse, called)):
        root = variables.get(re.split(r"\W", text)[0])
        home = root.__name__ if isinstance(root, ModuleType) else getattr(root, "__module__", None)
        if not user_code.travels_by_value(home):
            return True
    return False


def _is_imported_here(module: ModuleType) -> bool:
    return any(
        frame.f_code.co_name == "<module>" and frame.f_globals is vars(module)
        for frame, _ in traceback.walk_stack(None)
    )


pickling.modules_for = modules_for
