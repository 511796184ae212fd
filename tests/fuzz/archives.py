"""A container's archive changes nothing outside its own folder. No bad entry costs a good one.

Three bytes make an entry: its kind, its name and its link's target. What is left over cuts the
archive short. Every name stays within the temporary folder.
"""

import contextlib
import io
import os
import struct
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from opmesh._cluster.containers.outputs import copy_out
from opmesh_runtime.base.errors import DataLossError

ROUNDS = 4
SEEDS = [b"\1\0\0\0\1\0\2\2\1", b"\2\1\6\3\2\1\0\3\0", b"\4\1\0\0\7\0\x09"]
_KINDS = (tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE)
_NAMES = ("run", "run/a", "run/b", "run/a/b", "run/a/kept", "run/../other/kept", "other/kept")
_NAMES += ("run/\udcff", "run/" + "a" * 300, "run/a\0é")
_TARGETS = ("a", "run/a", "b", "run/b", ".", "..", "../other", "other/kept", "../..", "a/..", "")
_MOST_ENTRIES = 6
_TIMES = (0, 1e9, -1, 1e30)


def mutate(data, chance):
    at = chance.randint(0, len(data))
    new = chance.randbytes(chance.choice([1, 3]))
    return data[:at] + new + data[at + chance.choice([0, len(new)]) :]


def check(data):
    entries = data[: min(len(data) // 3, _MOST_ENTRIES) * 3]
    archive = _archive(entries)
    if cut := len(data) % 3:
        archive = archive[: data[-1] * 16]
    api = SimpleNamespace(get_archive=lambda container, path: ([archive], {}))
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder, *"abcdefghijklmn")
        (other := cache / "opmesh/outputs/other").mkdir(parents=True)
        (other / "kept").write_text("old")
        before, run = _outside(folder), other.with_name("run")
        with (
            mock.patch.dict(os.environ, XDG_CACHE_HOME=str(cache)),
            contextlib.suppress(DataLossError),
        ):
            assert copy_out(SimpleNamespace(api=api), "worker", "/outputs/run") == run
        assert _outside(folder) == before
        assert ((other / "kept").read_text(), (other / "kept").stat().st_nlink) == ("old", 1)
        assert cut or (run / "last").read_text() == "new"


def _archive(entries):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for kind, name, target in struct.iter_unpack("3B", entries):
            entry = tarfile.TarInfo(_NAMES[name % len(_NAMES)])
            entry.type, entry.linkname = (
                _KINDS[kind % len(_KINDS)],
                _TARGETS[target % len(_TARGETS)],
            )
            entry.size, entry.mtime = 3 * entry.isreg(), _TIMES[kind // 64]
            tar.addfile(entry, io.BytesIO(b"new"))
        (last := tarfile.TarInfo("run/last")).size = 3
        tar.addfile(last, io.BytesIO(b"new"))
    return archive.getvalue()


def _outside(folder):
    found = {os.path.join(at, name) for at, *kinds in os.walk(folder) for k in kinds for name in k}
    return {path for path in found if "/outputs/run" not in path}
