"""Takes the levels of a caller's loggers to a worker."""

from __future__ import annotations

import json
import logging
import threading
from typing import Any

# No logger can have these names. The second is for `logging.disable`.
_ROOT, _DISABLED = "", "."

_IN_FORCE = f"{__name__} in force"

_lock = threading.Lock()  # Guards the field below.
#: The worker's own levels, of the loggers that have another now.
_replaced: dict[str, int] = {}


def describe() -> str:
    """The levels that make a difference, as JSON, or "" if there are none."""
    cache: dict[Any, Any] = logging.root._cache  # type: ignore[attr-defined]
    if (description := cache.get(__name__)) is None:  # Any change of a level empties that cache.
        levels = _levels()
        description = cache[__name__] = json.dumps(levels) if levels else ""
    return description


def take_on(description: str) -> None:
    """They stay until another call brings others, since each change visits every logger."""
    cache: dict[Any, Any] = logging.root._cache  # type: ignore[attr-defined]
    if cache.get(_IN_FORCE) != description:
        with _lock:
            _apply(description or "{}")
            cache[_IN_FORCE] = description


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
    # Not by `logging.disable`, which would silence the worker's own log too.
    floor = levels.pop(_DISABLED, -1) + 1
    if floor:
        levels.setdefault(_ROOT, logging.WARNING)
        levels = {name: max(level, floor) for name, level in levels.items()}
    for name in _replaced.keys() - levels.keys():
        _exchange(name, _replaced.pop(name))
    for name, level in levels.items():
        _replaced.setdefault(name, _exchange(name, level))
    if logging.lastResort is not None:  # It stands in for the caller's handlers.
        logging.lastResort.setLevel(logging.NOTSET if levels else logging.WARNING)


def _exchange(name: str, level: int) -> int:
    logger = logging.getLogger(name)
    if (old := logger.level) != level:
        logger.setLevel(level)
    return old
