"""Takes the levels of a caller's loggers to a worker."""

from __future__ import annotations

import contextlib
import json
import logging
import threading
from collections.abc import Iterator
from typing import Any

# No logger can have these names. The second is for `logging.disable`.
_ROOT, _DISABLED = "", "."

_lock = threading.Lock()  # Guards the two below.
#: The description of each call that is running, oldest first. The latest is in force.
_calls: list[str] = []
#: The worker's own levels, of the loggers that have another now.
_replaced: dict[str, int] = {}


def describe() -> str:
    """The levels that make a difference, as JSON, or "" if there are none."""
    cache: dict[Any, Any] = logging.root._cache  # type: ignore[attr-defined]
    if (description := cache.get(__name__)) is None:  # Any change of a level empties that cache.
        levels = _levels()
        description = cache[__name__] = json.dumps(levels) if levels else ""
    return description


@contextlib.contextmanager
def in_force(description: str) -> Iterator[None]:
    with _lock:
        if _calls[-1:] != [description]:
            _apply(description)
        _calls.append(description)
    try:
        yield
    finally:
        with _lock:
            latest = _calls[-1]
            _calls.remove(description)
            if _calls[-1:] != [latest]:
                _apply(_calls[-1] if _calls else "{}")


def _levels() -> dict[str, int]:
    root = logging.root
    levels = {} if root.level == logging.WARNING else {_ROOT: root.level}
    if root.manager.disable:
        levels[_DISABLED] = root.manager.disable
    for name, logger in list(root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger) and logger.level and not name.startswith("opmesh"):
            inherited = (logger.parent or root).getEffectiveLevel()
            # PyTorch gives dozens of its loggers that level, on a worker too.
            usual = logging.WARNING if name.startswith("torch.") else inherited
            if logger.level != usual:
                levels[name] = logger.level
    return levels


def _apply(description: str) -> None:
    levels: dict[str, int] = json.loads(description)
    for name in _replaced.keys() - levels.keys():
        _exchange(name, _replaced.pop(name))
    for name, level in levels.items():
        _replaced.setdefault(name, _exchange(name, level))
    if logging.lastResort is not None:  # It stands in for the caller's handlers.
        logging.lastResort.setLevel(logging.NOTSET if levels else logging.WARNING)


def _exchange(name: str, level: int) -> int:
    if name == _DISABLED:
        old = logging.root.manager.disable
        logging.disable(level)
    else:
        old = logging.getLogger(name).level
        logging.getLogger(name).setLevel(level)
    return old
