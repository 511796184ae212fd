"""What the nodes of a job of ranks find in their folder when they start again."""

import hashlib
from pathlib import PurePath
from unittest import mock

import pytest

from opmesh_coordinator.jobs import folders as module
from opmesh_coordinator.jobs.folders import JobFolders
from opmesh_protos.v1.project_pb2 import FileEntry, FileTree, ProjectManifest
from opmesh_runtime.jobs.manifest import check_tree


def keep(folders, name, files):
    parents = sorted({str(parent) for path in files for parent in PurePath(path).parents} - {"."})
    contents = {hashlib.sha256(text.encode()).digest(): text.encode() for text in files.values()}
    tree = FileTree(entries=[FileEntry(path=path.encode(), folder=True) for path in parents])
    for path, text in files.items():
        digest = hashlib.sha256(text.encode()).digest()
        tree.entries.add(path=path.encode(), digest=digest, size=len(text))
    with folders.in_use("j"):
        lacking = folders.missing("j", tree.entries, [])
        folders.receive("j", lacking, [contents[entry.digest] for entry in lacking])
        folders.store("j", name, ProjectManifest(working_dir=tree) if name == "project" else tree)


def read(folders, tree):
    check_tree(tree)
    files = (entry for entry in tree.entries if entry.HasField("digest"))
    return {e.path.decode(): b"".join(folders.read("j", [e.digest])).decode() for e in files}


@pytest.fixture
def folders(tmp_path):
    keep(made := JobFolders(tmp_path), "project", {"train.py": "code"})
    return made


def test_each_attempt_has_the_latest_of_what_every_node_wrote_and_nothing_that_was_deleted(folders):
    said = []

    def start(attempt):
        return read(folders, folders.project_of_ranks("j", attempt, said.append).working_dir)

    sent = start(1)
    keep(folders, "node-1-0", sent | {"last/0": "a1", "old/0": "x", "log": "zero"})
    keep(folders, "node-1-1", sent | {"last/1": "b1", "log": "one"})
    second = start(2)
    written = {
        "last/0": "a1",
        "last/1": "b1",
        "log": "zero",
        "opmesh-workers/node-1-attempt-1/log": "one",
    }
    assert second == start(2) == sent | written | {"old/0": "x"}

    # Node 0 still has the first version of node 1's shard.
    keep(folders, "node-2-0", sent | written | {"last/0": "a2"})
    keep(folders, "node-2-1", second | {"last/1": "b2"})
    written |= {"last/0": "a2", "last/1": "b2"}
    assert read(folders, folders.outputs("j")) == written
    assert start(3) == start(4) == sent | written
    assert read(folders, folders.outputs("j")) == written
    assert [text.partition(". ")[0] for text in said] == ["Several nodes wrote 'log'"]


def test_many_workers_folders_are_not_all_read_for_each_and_old_files_still_go(folders, tmp_path):
    copy = FileTree(entries=[FileEntry(path=b"out", folder=True)])
    for index in range(160):
        (tmp_path / f"j/worker-{index}").write_bytes(copy.SerializeToString())
    keep(folders, "script", {"model": "old"})
    keep(folders, "script", {"model": "new"})
    with mock.patch.object(module, "_read_tree", wraps=module._read_tree) as read_tree:
        for _ in range(11):
            with folders.in_use("j"):
                pass
    assert read_tree.call_count == 161
    assert {path.read_text() for path in tmp_path.glob("j/files/*")} == {"code", "new"}
