"""Makes a worker's module from a copy of the client's, and keeps it up to date."""

from __future__ import annotations

import importlib.abc
import importlib.util
import io
import linecache
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

import cloudpickle

from opmesh._execution.module_values import GlobalValue
from opmesh._execution.modules import ModuleCopy
from opmesh._session import user_code
from opmesh_runtime.base.promise import check_cancelled


def spec_for(copy: ModuleCopy, local: ModuleSpec | None, reload: bool) -> ModuleSpec:
    """`local` is what the worker would import by itself."""
    place = (copy.folders or [copy.origin or ""])[0]
    if (moved := user_code.in_working_dir(place)) != place and "." not in copy.name:
        local = PathFinder.find_spec(copy.name, [os.path.dirname(moved)]) or local
    twin = local if local is not None and _is_twin(local, copy) else None
    origin = twin.origin if twin else copy.origin
    spec = ModuleSpec(copy.name, ClientLoader(copy, origin, reload), origin=origin)
    spec.has_location = origin is not None
    if copy.folders is not None and twin:
        spec.submodule_search_locations = list(twin.submodule_search_locations or ())
    elif copy.folders is not None:
        spec.submodule_search_locations = list(copy.folders)
        for folder in set(copy.folders) - set(sys.path):
            sys.path_importer_cache[folder] = _ClientFolder(copy.members)
    return spec


def _is_twin(local: ModuleSpec, copy: ModuleCopy) -> bool:
    """Whether it is the same module in a folder of the worker's, such as the `working_dir`."""
    if (local.submodule_search_locations is None) != (copy.folders is None):
        return False
    if copy.origin is None or local.origin is None:
        return copy.origin is local.origin
    return local.origin.endswith(".py") and not user_code.is_installed(local.origin)


class _ClientFolder(importlib.abc.PathEntryFinder):
    """Stands for a package's folder, so that `pkgutil` lists it and nothing looks for it here."""

    def __init__(self, members: dict[str, bool]) -> None:
        self._members = members

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> None:
        return None

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        return ((prefix + name, self._members[name]) for name in sorted(self._members))


class ClientLoader(importlib.abc.InspectLoader):
    """The loader of one module. Threads may race to update it, and then all set the same values."""

    def __init__(self, copy: ModuleCopy, origin: str | None, reload: bool) -> None:
        self._copy, self._origin, self._reload = copy, origin, reload
        #: The source that has been run, if any has.
        self._ran: bytes | None = None
        #: The client's values that the module has been given.
        self._given: dict[str, GlobalValue] = {}
        #: The simple values that the source gave, if it ran before the client had imported it.
        self._initial: dict[str, str] = {}

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._copy.source or b"")

    def is_package(self, fullname: str) -> bool:
        return self._copy.folders is not None

    def get_resource_reader(self, fullname: str) -> Any:
        """For `importlib.resources`. It reads the worker's own files."""
        return SourceFileLoader(fullname, self._origin or "").get_resource_reader(fullname)

    def get_data(self, path: str) -> bytes:
        """For `pkgutil.get_data`. It reads the worker's own file."""
        with open(path, "rb") as file:
            return file.read()

    def exec_module(self, module: ModuleType) -> None:
        copy = self._copy
        user_code.from_client.setdefault(copy.name, False)
        cloudpickle.register_pickle_by_value(module)  # For processes that cannot import it.
        if copy.values is None or self._reload:
            self._given = copy.values or {}
            self._run(module)
            self._initial = {k: repr(v) for k, v in vars(module).copy().items() if _is_simple(v)}
        else:
            self._fill(module, copy.values)

    def update(self, module: ModuleType, copy: ModuleCopy) -> None:
        self._copy = copy
        if copy.values is not None and copy.values is not self._given:
            self._fill(module, copy.values)
        for value in self._given.values():
            value.restore_classes()

    def _fill(self, module: ModuleType, values: dict[str, GlobalValue]) -> None:
        """The source has run in the client, and runs here too only if its values will not do."""
        copy = self._copy
        user_code.from_client[copy.name] = True
        lacking = [name for name, value in values.items() if value.data is None]
        may_run = self._ran != copy.source and not copy.unfinished
        if not (may_run and (lacking or copy.registers)):
            self._remember_lines()
            try:
                return self._set(module, values, self._given)
            except Exception:  # A value may be pickled as its name, as a `NewType` is.
                if not may_run:
                    raise
        try:
            self._run(module)
        except Exception as error:  # It may need the client's files. The values may be enough.
            check_cancelled()
            lost = ", ".join(name for name in lacking if name not in vars(module))
            effect = f"It has no {lost}, which cannot be pickled. " if lost else ""
            print(
                f"The module {copy.name} has the client's values, but its source raised {error!r} "
                f"on this worker. {effect}Move what only the client can do into a function.",
                file=sys.stderr,
            )
        self._set(module, values, {})

    def _set(
        self, module: ModuleType, values: dict[str, GlobalValue], present: dict[str, GlobalValue]
    ) -> None:
        """Sets what the client has changed. What bodies have done to the rest stays."""
        variables = vars(module)
        for name, value in values.items():
            old = present.get(name)
            if value is old or value.data is None:
                continue
            try:
                new = value.load(self._move)
            except Exception:
                # Some do not load, such as an extension's class that names no module.
                check_cancelled()
                if self._ran is None or name not in variables:
                    raise
                continue  # It has the source's value.
            if not (_is_simple(new) and self._initial.get(name) == repr(new)):
                variables[name] = new
            elif name in variables and isinstance(new, dict | list | set):
                value.objects[0] = variables[name]
            if old is not None and old.serial == value.serial and old.objects:
                _replace_everywhere(old.load(), new)
        for name in self._given.keys() - values.keys():
            variables.pop(name, None)
        self._given, self._initial = values, {}

    def _run(self, module: ModuleType) -> None:
        source = self._copy.source or b""
        code = compile(source, self._origin or "<namespace>", "exec", dont_inherit=True)
        self._remember_lines()
        self._ran = source
        exec(code, vars(module))
        user_code.note_imported(module, self._copy.class_prefix)

    def _remember_lines(self) -> None:
        """For tracebacks and `inspect`. With no time of change, nothing looks for the file."""
        lines = io.StringIO(self.get_source(self._copy.name)).readlines()
        for path in filter(None, {self._origin, self._copy.origin}):
            linecache.cache[path] = (len(self._copy.source or b""), None, lines, path)

    def _move(self, path: str) -> str:
        """A path that the client has made from `__file__` must lead into the worker's folder."""
        here, there = self._origin or "", self._copy.origin or ""
        while here != there and os.path.basename(here) == os.path.basename(there):
            here, there = os.path.dirname(here), os.path.dirname(there)
        inside = f"{path}/".startswith(f"{there}/") and b"__file__" in (self._copy.source or b"")
        return here + path.removeprefix(there) if inside else path


def _is_simple(value: Any) -> bool:
    """Whether it is like the first value of a counter or a cache."""
    kind = type(value)
    return kind in (type(None), bool, int, float, str) or (kind in (dict, list, set) and not value)


def _replace_everywhere(old: Any, new: Any) -> None:
    """The client has changed an object in place, which other modules may have imported by name."""
    for module in filter(None, map(sys.modules.get, list(user_code.from_client))):
        variables = vars(module)
        variables.update({name: new for name, value in variables.copy().items() if value is old})
