"""With damage to a job's logs or to the lists of its files, each read works or names the place.

An input is a byte that picks the file, and then a series of changes to single bytes.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

from opmesh_coordinator.jobs.folders import JobFolders
from opmesh_coordinator.jobs.history import History
from opmesh_protos.v1 import jobs_pb2 as pb
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.jobs import manifest
from tests.fuzz import mutation

ROUNDS = 10
SEEDS = [b"\0", b"\1", b"\2"]
mutate = mutation.of_damage
_FOLDER, _JOB = Path(__file__).parents[1] / "coordinator/jobs/format_1", "0123456789ab"
_FILES = ("history.db", f"{_JOB}/project", f"{_JOB}/script")
_MORE = pb.Progress(series=[pb.Series(name="loss", times=[1], values=[2])], events=[{}])


def check(data):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(shutil.copytree(_FOLDER, folder, dirs_exist_ok=True))
        path = root / _FILES[sum(data[:1]) % len(_FILES)]
        path.write_bytes(mutation.damaged(path.read_bytes(), data[1:]))
        with _named(root):
            (_use_history if path.parent == root else _use_folder)(root)


def _use_history(root):
    with contextlib.closing(History(root / "history.db")) as history:
        for use in (
            lambda: history.read(_JOB, 0),
            lambda: history.read(_JOB, -9),
            lambda: history.progress(_JOB),
            lambda: history.latest(_JOB),
            lambda: history.add(_JOB, _MORE),
            lambda: history.say(_JOB, "Hello."),
            lambda: history.append(_JOB, 1, 0, b"more"),
            lambda: history.remove(_JOB),
        ):
            with _named(root):
                use()


def _use_folder(root):
    with (folders := JobFolders(root)).in_use(_JOB):
        manifest.check_tree(folders.project(_JOB, for_the_script=True).working_dir)
        manifest.check_tree(tree := folders.outputs(_JOB))
        list(folders.read(_JOB, [entry.digest for entry in tree.entries if entry.digest]))


@contextlib.contextmanager
def _named(root):
    try:
        yield
    except OpmeshError as error:
        assert str(root) in error.message
