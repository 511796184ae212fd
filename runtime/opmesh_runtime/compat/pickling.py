"""The private parts of cloudpickle."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from cloudpickle import cloudpickle

#: The names of the globals that a code object, or one nested in it, uses.
code_globals: Callable[[CodeType], Iterable[str]] = cloudpickle._extract_code_globals
#: Whether cloudpickle would write only the name of a function, a class or a module.
is_pickled_by_reference: Callable[[Any], bool] = cloudpickle._should_pickle_by_reference
#: A pickle calls these, with the object and its state, to fill what it has made by value.
set_function_state: Callable[[Any, Any], None] = cloudpickle._function_setstate
set_class_state: Callable[[type, Any], Any] = cloudpickle._class_setstate
#: A pickle calls this to make a function that travels by value.
make_function: Callable[..., Any] = cloudpickle._make_function
#: And this, to make a class.
make_class: Callable[..., type] = cloudpickle._make_skeleton_class


def find_or_make_class(*arguments: Any) -> type:
    """`make_class` makes even a class that it knows, which the base's `__init_subclass__` sees."""
    return cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(arguments[4]) or make_class(*arguments)


def with_globals(reduction: Any, variables: object) -> Any:
    """Has a function's reduction leave out its globals, and use what `variables` unpickles as."""
    make, (code, _, *arguments), (attributes, slots), *rest = reduction
    return make, (code, variables, *arguments), (attributes, slots | {"__globals__": {}}), *rest


def add_prerequisite(reduction: Any, value: object) -> None:
    """Has a function's reduction include a value, which is unpickled only for its effect."""
    reduction[2][1]["_cloudpickle_submodules"].append(value)


def reduce_untracked_class(cls: type) -> Any:
    """A reduction by value of which each unpickling makes a new class, even in this process."""
    make, arguments, *rest = cloudpickle._dynamic_class_reduce(cls)
    return make, (*arguments[:4], None, *arguments[5:]), *rest


def track_class(cls: type, new_id: Callable[[], str]) -> None:
    """Chooses the id by which all processes know a class, unless it has one already."""
    with cloudpickle._DYNAMIC_CLASS_TRACKER_LOCK:
        if cls not in cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS:
            identity = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS[cls] = new_id()
            cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.setdefault(identity, cls)
