"""Replaces the checkpoint in a folder atomically. It runs in the client, or on the `io_device`.

A save has an id, which is in the names of its files. It first makes an empty *pending* file, then
its shards. Last it writes the index into the pending file, and renames that into place. Renaming
the pending file to *abandoned* instead keeps the save from ever finishing, so its shards can go.
Either file also shows that shards with no index are a save that never finished, and no damage.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from typing import Any

import torch

from opmesh._checkpoint import index, shards
from opmesh_runtime.base.errors import (
    AbortedError,
    FailedPreconditionError,
    NotFoundError,
    OpmeshError,
)
from opmesh_runtime.base.limits import MAX_CHECKPOINT_INDEX_BYTES

_MARK = re.compile(r"opmesh-([0-9a-f]{16})\.(pending|abandoned)")
_NOT_A_FOLDER = " That is a file, and om.save makes folders. If torch.save made it, use torch.load."


def begin(folder: str, save: str) -> None:
    with shards.writing(folder):
        _make(folder)
        shards.sync_folder(folder)  # The index's own save may not have lived to do that.
        _sweep(folder)  # What killed saves have left may be what fills the disk.
        with open(_mark(folder, save), "xb"):
            shards.sync_folder(folder)


def add_shard(folder: str, save: str, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """On any task. Returns what the index is to say of the file."""
    path = os.path.join(folder, name)
    if not os.path.exists(_mark(folder, save)):
        raise FailedPreconditionError(
            f"{shards.own_task()} does not see the client's folder {folder}. Save to a disk that "
            "they share, or pass io_device to have one task write everything."
        )
    try:
        return shards.write(path, tensors)
    finally:
        if not os.path.exists(_mark(folder, save)):  # Whoever gave it up may have missed this file.
            _remove(path)


def commit(folder: str, save: str, text: bytes) -> None:
    path, pending = os.path.join(folder, index.NAME), _mark(folder, save)
    with shards.writing(path):
        try:
            with open(pending, "r+b") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            os.replace(pending, path)
        except FileNotFoundError:
            raise overtaken(folder) from None
        shards.sync_folder(folder)
    with contextlib.suppress(OSError):
        _sweep(folder, others=False)


def abandon(folder: str, save: str) -> bool:
    """Removes what a save has written, unless it has finished. False if it was not pending."""
    try:
        os.rename(_mark(folder, save), _mark(folder, save, "abandoned"))
    except OSError:
        return False
    with contextlib.suppress(OSError):
        _sweep(folder, others=False)
    return True


def overtaken(folder: str) -> AbortedError:
    return AbortedError(
        f"Another save to {folder} has begun, or the folder was removed, so this save was given "
        "up. Give each writer a folder of its own."
    )


def read_index(folder: str) -> bytes:
    path = os.path.join(folder, index.NAME)
    with shards.reading(path):
        try:
            found = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            written, marked = _list(folder) if os.path.isdir(folder) else ({}, {})
            if set(written.values()) <= set(marked.values()):
                hint = _NOT_A_FOLDER if os.path.isfile(folder) else ""
                raise NotFoundError(
                    f"{shards.own_task()} finds no checkpoint at {folder}.{hint}"
                ) from None
            found = os.stat(path)  # A first save may have finished just now.
        if not stat.S_ISREG(found.st_mode) or found.st_size > MAX_CHECKPOINT_INDEX_BYTES:
            raise shards.damaged(
                path, f"it is not a file of at most {MAX_CHECKPOINT_INDEX_BYTES >> 20} MiB"
            )
        with open(path, "rb") as file:
            return file.read()


def _sweep(folder: str, others: bool = True) -> None:
    """Removes the shards that no index has or will have. `others` gives up all pending saves."""
    written, marked = _list(folder)
    spared = set()
    for name, save in marked.items():
        if name.endswith(".pending"):
            if others:
                with contextlib.suppress(FileNotFoundError):
                    os.rename(_mark(folder, save), _mark(folder, save, "abandoned"))
            else:
                spared.add(save)
    # Any save that has not been spared has by now finished, or never will.
    try:
        in_use = set(index.parse(read_index(folder), folder)["shards"])
    except OpmeshError:
        in_use = None
    for name, save in written.items():
        given_up = os.path.exists(_mark(folder, save, "abandoned"))
        if given_up or not (in_use is None or name in in_use or save in spared):
            _remove(os.path.join(folder, name))
    for save in set(marked.values()) - spared:
        _remove(_mark(folder, save, "abandoned"))


def _list(folder: str) -> tuple[dict[str, str], dict[str, str]]:
    """The shards and then the marks, each with its save. A shard's mark is older than it."""
    written, marked = (
        {name: match[1] for name in os.listdir(folder) if (match := pattern.fullmatch(name))}
        for pattern in (index.SHARD, _MARK)
    )
    return written, marked


def _make(folder: str) -> None:
    if not os.path.isdir(folder):
        _make(parent := os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        shards.sync_folder(parent)


def _mark(folder: str, save: str, state: str = "pending") -> str:
    return os.path.join(folder, f"opmesh-{save}.{state}")


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
