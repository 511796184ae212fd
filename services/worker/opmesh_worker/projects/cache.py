"""The folder in which workers keep projects. Any number of them may share it, and die at any time.

files/DIGEST          Contents. A reader needs no lock, and checks the digest.
environments/KEY/     Each is built under an exclusive lock, and used under a shared one.
contexts/NAME/        Locked by the worker that uses it. One with no lock is a dead worker's.
outputs/NAME/         What functions wrote. Nothing here is ever removed.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

_PRIVATE = 0o700
_LOCK = "lock"
#: In an environment's folder, once it is whole. It holds the size, and has the time of last use.
COMPLETE = "complete"


class LockedFolder:
    """A folder, with a lock between processes that lasts until `unlock` or this one's death."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self.descriptor = descriptor

    @staticmethod
    def take(path: Path, *, shared: bool = False) -> LockedFolder | None:
        """Makes the folder if need be. Gives None if another has it, or is just removing it."""
        with contextlib.suppress(FileExistsError):
            path.mkdir(_PRIVATE)
        with (
            contextlib.ExitStack() as undo,
            contextlib.suppress(FileNotFoundError, BlockingIOError),
        ):
            descriptor = os.open(path / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
            undo.callback(os.close, descriptor)
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), os.stat(path / _LOCK)):
                undo.pop_all()
                return LockedFolder(path, descriptor)
        return None

    def unlock(self) -> None:
        os.close(self.descriptor)

    def empty(self) -> None:
        """Needs the exclusive lock. What is left if it is interrupted is not marked as whole."""
        (self.path / COMPLETE).unlink(missing_ok=True)
        for child in self.path.iterdir():
            if child.name != _LOCK:
                remove(child)

    def delete(self) -> None:
        """Needs the exclusive lock, and gives it up."""
        try:
            with contextlib.suppress(OSError):  # A later sweep tries again.
                self.empty()
                (self.path / _LOCK).unlink()
                self.path.rmdir()
        finally:
            self.unlock()


class _Cached(NamedTuple):
    used: int
    size: int
    #: Says whether it is gone.
    evict: Callable[[], bool]


class Cache:
    """The cache's folders, and the bound on its files and environments together."""

    def __init__(self, root: Path, limit: int) -> None:
        self.root = root = root.absolute()
        self._limit = limit
        self.files, self.environments = root / "files", root / "environments"
        self.contexts, self.outputs = root / "contexts", root / "outputs"

    def create(self) -> None:
        """A root that exists keeps its mode, since it may be a volume that others use too."""
        self.root.mkdir(_PRIVATE, parents=True, exist_ok=True)
        for folder in (self.files, self.environments, self.contexts, self.outputs):
            folder.mkdir(_PRIVATE, exist_ok=True)
            if folder.lstat().st_uid != os.geteuid():
                raise PermissionError(f"{folder} belongs to another user")
            folder.chmod(_PRIVATE)

    def trim(self) -> None:
        """Evicts what was used longest ago and is not in use, until the rest fits."""
        entries = sorted((*self._files(), *self._environments()), key=lambda entry: entry.used)
        excess = sum(entry.size for entry in entries) - self._limit
        for entry in entries:
            if excess > 0 and entry.evict():
                excess -= entry.size

    def _files(self) -> Iterator[_Cached]:
        for entry in list(os.scandir(self.files)):
            with contextlib.suppress(FileNotFoundError):
                status = entry.stat()
                evict = functools.partial(_evict_file, entry.path)
                yield _Cached(status.st_mtime_ns, _on_disk(status), evict)

    def _environments(self) -> Iterator[_Cached]:
        for path in filter(Path.is_dir, self.environments.iterdir()):
            evict, mark = functools.partial(_evict_folder, path), path / COMPLETE
            try:
                yield _Cached(mark.stat().st_mtime_ns, int(mark.read_text()), evict)
            except (FileNotFoundError, ValueError):
                if (abandoned := LockedFolder.take(path)) is None:
                    continue
                if mark.exists():  # Its builder has finished meanwhile.
                    abandoned.unlock()
                else:
                    abandoned.delete()


def _evict_file(path: str) -> bool:
    Path(path).unlink(missing_ok=True)
    return True


def _evict_folder(path: Path) -> bool:
    if (folder := LockedFolder.take(path)) is not None:
        folder.delete()
    return folder is not None


def _on_disk(status: os.stat_result) -> int:
    """Even an empty file takes room, so that their number is bounded too."""
    return max(status.st_size, status.st_blocks * 512, 512)


def size_of(folder: Path) -> int:
    return sum(_on_disk(path.lstat()) for path in folder.rglob("*"))


def remove(path: Path) -> None:
    """Removes a file or a tree, even one with folders that were made read-only."""
    if not stat.S_ISDIR(path.lstat().st_mode):
        path.unlink()
        return
    path.chmod(_PRIVATE)
    for parent, folders, _ in os.walk(path):
        for folder in (Path(parent, name) for name in folders):
            if not folder.is_symlink():
                folder.chmod(_PRIVATE)
    shutil.rmtree(path)
