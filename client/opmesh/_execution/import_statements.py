"""Reads from a function's code which modules it may import when it runs."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from types import CodeType, FunctionType
from typing import NamedTuple

from opmesh._session import user_code
from opmesh_runtime.compat.imports import is_being_imported


class Imports(NamedTuple):
    """Absolute names, with those of their packages. Some may not be modules at all."""

    names: frozenset[str] = frozenset()
    #: Whether it may also import by a name that it works out.
    computed: bool = False

    def may_be_users(self) -> bool:
        """False if it only imports from packages that are installed."""
        packages = (name for name in self.names if "." not in name)
        return self.computed or any(
            name in user_code.from_client or user_code.travels_by_value(name) for name in packages
        )


def imports_of(function: FunctionType) -> Imports:
    variables = function.__globals__
    found = _read(function.__code__, variables.get("__package__") or "")
    own = sys.modules.get(variables.get("__name__", "")) if found.computed else None
    if own is not None and is_being_imported(own):  # Its source would make this call again.
        return Imports(found.names | {own.__name__}, True)
    return found


@functools.lru_cache(maxsize=4096)
def _read(code: CodeType, package: str) -> Imports:
    computed = not {"import_module", "__import__"}.isdisjoint(code.co_names)
    names = {each for each in code.co_consts if computed and isinstance(each, str)}
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            base = package.rsplit(".", level.argval - 1)[0] if level.argval else ""
            name = f"{base}.{step.argval}".strip(".")
            names |= {name, *(f"{name}.{member}" for member in members.argval or ())}
    for name in list(names):
        names.update(itertools.accumulate(name.split("."), "{}.{}".format))
    inner = [_read(each, package) for each in code.co_consts if isinstance(each, CodeType)]
    names.update(*(each.names for each in inner))
    return Imports(frozenset(names - {"__main__"}), computed or any(i.computed for i in inner))
