"""The C++ callable behind an operator."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

#: Calling the result is the same as calling the `OpOverload`, with one Python frame fewer.
kernel_of: Callable[[Any], Callable[..., Any]] = attrgetter("_op")
