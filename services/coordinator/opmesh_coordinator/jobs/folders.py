"""Each job's files at the coordinator: its project, and the copies of its workers' folders.

JOB/project        A `ProjectManifest`. It holds the job's variables, which may be secrets.
JOB/script         The `FileTree` of the folder in which the script runs.
JOB/worker-NAME    That of another worker's folder, once something has changed in it.
JOB/start-A        In a job of ranks: the folder with which each node has begun attempt A.
JOB/node-A-N       That of node N in attempt A, once something has changed in it.
JOB/files/DIGEST   Contents. Jobs share them through hard links.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError

from opmesh_coordinator.jobs import trees
from opmesh_protos.v1 import project_pb2 as pb
from opmesh_runtime.base.collective_errors import listing
from opmesh_runtime.base.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError
from opmesh_runtime.jobs import manifest, transfer

SCRIPT = "script"
# The state file and the logs must never find the disk full.
_RESERVE_BYTES = 128 << 20
# A new job's files are looked for in so many of the latest jobs.
_RECENT = 16
# A sweep reads the tree of each of a job's workers. It skips a turn for each so many of them.
_TREES_FOR_A_TURN = 16


class JobFolders:
    """Any thread may use it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._lock = threading.Lock()  # Guards the next two, and the removal of files.
        self._in_use: Counter[str] = Counter()
        self._turns_to_skip: Counter[str] = Counter()
        self._gathering = threading.Lock()  # Guards the step from one attempt's trees to the next.

    @contextlib.contextmanager
    def in_use(self, job: str) -> Iterator[None]:
        """A scope in which no content of the job is removed. Those that no tree names go after."""
        with self._lock:
            self._in_use[job] += 1
        failed = True  # A failure may leave files, or come from a lack of room.
        try:
            yield
            failed = False
        except OSError as cause:
            raise ResourceExhaustedError(
                f"The coordinator cannot keep files in {self._root}: {cause.strerror}. Check its "
                "disk, or remove jobs with `opmesh delete`."
            ) from None
        finally:
            with self._lock:
                self._in_use -= Counter([job])
                if self._turns_to_skip[job] and not failed:
                    self._turns_to_skip[job] -= 1
                elif job not in self._in_use:
                    with contextlib.suppress(OSError, DataLossError):
                        self._sweep(job)

    def missing(
        self, job: str, entries: Iterable[pb.FileEntry], others: list[str]
    ) -> list[pb.FileEntry]:
        """One for each content that neither it nor the latest `others` have. There is room."""
        (files := self._root / job / "files").mkdir(0o700, parents=True, exist_ok=True)
        there, lacking = set(os.listdir(files)), []
        for entry in entries:
            if entry.HasField("digest") and (name := entry.digest.hex()) not in there:
                there.add(name)
                if not any(self._borrow(other, files / name) for other in others[-_RECENT:][::-1]):
                    lacking.append(entry)
        size = sum(entry.size for entry in lacking)
        if size and size > (room := shutil.disk_usage(files).free - _RESERVE_BYTES):
            raise ResourceExhaustedError(
                f"The coordinator has room for {max(room, 0) >> 20:,} MiB in {self._root}, and "
                f"these files take {size >> 20:,} MiB. Remove jobs with `opmesh delete`, give it a "
                "larger disk, or keep large files in object storage."
            )
        return lacking

    def receive(self, job: str, entries: list[pb.FileEntry], parts: Iterable[bytes]) -> None:
        incoming = transfer.Incoming(parts)
        for entry in entries:
            with self._new(self._root / job / "files" / entry.digest.hex(), sync=False) as file:
                incoming.copy(entry, file)
        incoming.finish()
        for entry in entries:  # Afterwards, since most have then been written out together.
            _sync(self._root / job / "files" / entry.digest.hex())
        _sync(self._root / job / "files")

    def store(self, job: str, name: str, message: pb.FileTree | pb.ProjectManifest) -> None:
        with self._new(self._root / job / name, sync=True) as file:
            file.write(message.SerializeToString())
        for folder in (self._root / job, self._root):
            _sync(folder)

    def project(self, job: str, for_the_script: bool = False) -> pb.ProjectManifest:
        try:
            with _naming_damage(path := self._root / job / "project"):
                manifest.check_project(project := pb.ProjectManifest.FromString(path.read_bytes()))
        except FileNotFoundError:
            raise self._lost(job) from None
        if for_the_script and (tree := self._trees(job).get(SCRIPT)) is not None:
            project.working_dir.CopyFrom(tree)
        return project

    def project_of_ranks(
        self, job: str, attempt: int, say: Callable[[str], object]
    ) -> pb.ProjectManifest:
        """Any rank may need what any other has saved, so each node gets what all have left."""
        project, start = self.project(job), self._root / job / f"start-{attempt}"
        with self.in_use(job), self._gathering:
            project.working_dir.CopyFrom(self._gathered(job) or project.working_dir)
            if attempt > (last := self._last_start(job)):
                if clashes := trees.conflicts(project.working_dir, f"-attempt-{last}"):
                    say(
                        f"Several nodes wrote {listing(list(map(repr, clashes)))}. All now get the "
                        f"first node's, and the others are in {trees.CONFLICTS.decode()}/."
                    )
                earlier = [*start.parent.glob("start-*"), *start.parent.glob("node-*")]
                self.store(job, start.name, project.working_dir)
                for path in earlier:
                    path.unlink()
        return project

    def outputs(self, job: str) -> pb.FileTree:
        """What is new or changed in any of its folders, as one tree. The script's comes first."""
        with self._gathering:
            gathered = self._gathered(job)
        copies = self._trees(job) if gathered is None else {SCRIPT: gathered, **self._trees(job)}
        return trees.changes(self.project(job).working_dir, copies)

    def read(self, job: str, digests: Iterable[bytes]) -> Iterator[bytes]:
        """The contents end to end."""
        part = b""
        for digest in digests:
            try:
                with (self._root / job / "files" / digest.hex()).open("rb") as file:
                    while block := file.read(transfer.PART_BYTES):
                        if len(part := part + block) >= transfer.PART_BYTES // 4:
                            yield part
                            part = b""
            except FileNotFoundError:
                raise self._lost(job) from None
        if part:
            yield part

    def remove(self, job: str) -> None:
        self._turns_to_skip.pop(job, None)
        shutil.rmtree(self._root / job, ignore_errors=True)

    def _trees(self, job: str) -> dict[str, pb.FileTree]:
        """The script's first, and then the newest."""
        others = sorted((self._root / job).glob("worker-*"), key=lambda p: -p.stat().st_mtime_ns)
        paths = [*(self._root / job).glob(SCRIPT), *others]
        return {path.name: _read_tree(path) for path in paths}

    def _last_start(self, job: str) -> int:
        return max(map(_number, (self._root / job).glob("start-*")), default=0)

    def _gathered(self, job: str) -> pb.FileTree | None:
        """The folder of a job of ranks, with what each node has done to it."""
        if not (attempt := self._last_start(job)):
            return None
        paths = sorted((self._root / job).glob(f"node-{attempt}-*"), key=_number)
        copies = {f"node-{_number(path)}-attempt-{attempt}": _read_tree(path) for path in paths}
        return trees.merged(_read_tree(self._root / job / f"start-{attempt}"), copies)

    def _sweep(self, job: str) -> None:
        if not (self._root / job / "project").exists():  # Its submission was given up.
            self.remove(job)
            return
        project = self.project(job)
        of_ranks = (*(self._root / job).glob("start-*"), *(self._root / job).glob("node-*"))
        copies = (*self._trees(job).values(), *map(_read_tree, of_ranks))
        self._turns_to_skip[job] = len(copies) // _TREES_FOR_A_TURN
        every = (project.working_dir, project.pip_files, *copies)
        named = {entry.digest.hex() for tree in every for entry in tree.entries}
        for path in (self._root / job / "files").iterdir():
            if path.name not in named:
                path.unlink()

    def _borrow(self, job: str, path: Path) -> bool:
        with contextlib.suppress(OSError):
            path.hardlink_to(self._root / job / "files" / path.name)
            return True
        return False

    @contextlib.contextmanager
    def _new(self, path: Path, sync: bool) -> Iterator[BinaryIO]:
        """The file appears whole or not at all. The next sweep removes what a failure leaves."""
        job = path.relative_to(self._root).parts[0]
        descriptor, temporary = tempfile.mkstemp(dir=self._root / job / "files")
        with open(descriptor, "wb") as file:
            yield file
        if sync:
            _sync(Path(temporary))
        os.replace(temporary, path)

    def _lost(self, job: str) -> DataLossError:
        return DataLossError(f"A file of job {job} is missing from {self._root / job}.")


def _read_tree(path: Path) -> pb.FileTree:
    with _naming_damage(path):
        manifest.check_tree(tree := pb.FileTree.FromString(path.read_bytes()))
    return tree


@contextlib.contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (DecodeError, InvalidArgumentError, ResourceExhaustedError):
        raise DataLossError(
            f"{path}, which lists a job's files, is damaged. Restore it, or remove the job with "
            "`opmesh delete`."
        ) from None


def _number(path: Path) -> int:
    return int(path.name.rpartition("-")[2])


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
