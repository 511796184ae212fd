"""The file by which a script or its subprocess tells `opmesh run` that it has used a worker."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

#: Has the file's path. It is private to opmesh.
VARIABLE = "_OPMESH_USE_MARKER"


def touch() -> None:
    if path := os.environ.get(VARIABLE):
        with contextlib.suppress(OSError):  # This process may have outlived the command.
            Path(path).touch()
