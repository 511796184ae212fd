"""The worker's half of projects, over real gRPC in this process."""

import contextlib
import hashlib
import os
import queue
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
import torch
from prometheus_client import CollectorRegistry

from opmesh._projects.project import ProjectSource
from opmesh_protos.v1 import project_pb2 as pb
from opmesh_protos.v1 import worker_pb2_grpc
from opmesh_runtime.base import error_codec, errors
from opmesh_worker.projects import Projects
from tests.projects import files_in, source_package, wheel, write
from tests.support import eventually


class Worker:
    """A server of `Prepare` alone, and its caller."""

    def __init__(self, cleanup, cache, size):
        self.registry = CollectorRegistry()
        self.projects = Projects(cache, size, self.registry)
        server = grpc.server(cleanup.enter_context(ThreadPoolExecutor(4)))
        methods = {"Prepare": grpc.stream_stream_rpc_method_handler(self._serve)}
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("opmesh.v1.Worker", methods)]
        )
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        cleanup.callback(lambda: server.stop(None).wait())
        cleanup.callback(self.projects.close)
        channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self.stub = worker_pb2_grpc.WorkerStub(cleanup.enter_context(channel))

    def _serve(self, requests, rpc):
        with error_codec.from_errors(rpc):
            yield from self.projects.prepare(requests, rpc, lambda context, incarnation: None)

    def begin(self, context, manifest):
        """The call, the queue of its requests, and the missing digests."""
        manifest.context.id = context
        requests = queue.SimpleQueue()
        requests.put(pb.PrepareRequest(manifest=manifest))
        call = self.stub.Prepare(iter(requests.get, None))
        call.add_done_callback(lambda _: requests.put(None))
        return call, requests, list(next(call).missing.digests)

    def start(self, context, manifest, parts):
        call, requests, missing = self.begin(context, manifest)
        for part in parts(missing):
            requests.put(pb.PrepareRequest(part={"data": part}))
        requests.put(None)
        return call

    def start_project(self, context, **arguments):
        source = ProjectSource(**arguments)
        with contextlib.closing(source.snapshot):
            return self.start(context, source.manifest, source.snapshot.read)

    def prepare(self, context, **arguments):
        with contextlib.suppress(grpc.RpcError):
            list(self.start_project(context, **arguments))
        assert self.projects.ready(context).done
        return self.projects.ready(context).result()

    def count(self, name):
        return self.registry.get_sample_value(f"opmesh_{name}_total")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def start(cache):
    with contextlib.ExitStack() as cleanup:
        yield lambda size=1 << 30: Worker(cleanup, cache, size)


def test_a_folder_arrives_as_it_was_and_leaves_nothing(start, cache, tmp_path):
    files = {"a.txt": "same", "sub/b.txt": "same", "run.sh": "#!/bin/sh", "zero": "", "empty": None}
    root, worker = write(tmp_path / "project", files), start()
    (root / "run.sh").chmod(0o755)
    (root / "sub/link").symlink_to(root / "a.txt")
    early = worker.projects.ready(1)
    folder = worker.prepare(1, working_dir=root).folder
    assert early.value.folder == folder and files_in(folder) == files_in(root)
    assert (folder / "empty").is_dir() and os.readlink(folder / "sub/link") == "../a.txt"
    assert [os.access(folder / name, os.X_OK) for name in ("run.sh", "a.txt")] == [True, False]
    assert {stat.S_IMODE(path.stat().st_mode) for path in (cache, *cache.iterdir())} == {0o700}
    write(folder, {"sub/__pycache__/m.pyc": "x"})
    assert worker.projects.release(1) is None
    assert not [*(cache / "contexts").iterdir(), *(cache / "outputs").iterdir()]


def test_only_what_the_cache_lacks_is_sent_and_a_damaged_copy_is_not_used(start, cache, tmp_path):
    root, first, second = write(tmp_path / "p", {"a": "a" * 1000, "b": "b" * 100}), start(), start()
    write(first.prepare(1, working_dir=root).folder, {"a": "changed by a function"})
    write(root, {"c": "c" * 10})
    (cache / "files" / hashlib.sha256(b"b" * 100).hexdigest()).write_text("B" * 100)
    assert files_in(second.prepare(2, working_dir=root).folder) == files_in(root)
    assert [each.count("project_received_bytes") for each in (first, second)] == [1100, 110]


def test_what_functions_wrote_is_kept_even_with_no_room_in_the_cache(start, tmp_path):
    root, worker = write(tmp_path / "p", {"kept": "1", "edited": "1", "gone": "1"}), start(size=0)
    folder = worker.prepare(1, working_dir=root).folder
    (write(folder, {"edited": "2", "runs/model.pt": "3"}) / "gone").unlink()
    (folder / "outside").symlink_to(root)
    outputs = worker.projects.release(1)
    worker.prepare(2, working_dir=root)
    assert files_in(outputs) == {"edited": b"2", "runs/model.pt": b"3"}
    assert len(files_in(root)) == 3 and worker.projects.release(1) is None


def test_a_dead_workers_folder_is_swept_but_for_its_outputs(start, cache, tmp_path):
    root, worker = write(tmp_path / "p", {"sent": "1"}), start()
    live = write(worker.prepare(1, working_dir=root).folder, {"result": "2"})
    shutil.copytree(live.parent, cache / "contexts/dead")  # Nobody holds the copy's lock.
    write(cache, {"contexts/unfinished/work/half": "", "environments/half/venv/x": ""})
    other = start().prepare(2, working_dir=root).folder
    assert set((cache / "contexts").iterdir()) == {live.parent, other.parent}
    assert files_in(cache / "outputs") == {"dead/result": b"2"}
    assert not list((cache / "environments").iterdir())


def test_the_files_used_longest_ago_are_evicted(start, cache, tmp_path):
    worker, size = start(size=250_000), 100_000
    for context, name in enumerate("abaca", 1):
        worker.prepare(context, working_dir=write(tmp_path / name, {"data": name * size}))
        for path in (cache / "files").iterdir():  # The clock of files is coarse.
            os.utime(path, (0, path.stat().st_mtime - 10))
    assert worker.count("project_received_bytes") == 3 * size
    assert sorted(data[:1] for data in files_in(cache / "files").values()) == [b"a", b"c"]


def file(path, content=b"x", size=1):
    return {"path": path, "digest": hashlib.sha256(content).digest(), "size": size}


@pytest.mark.parametrize(
    "entries",
    [
        [file(b"../escaped")],
        [file(b"/escaped")],
        [{"path": b"..", "folder": True}],
        [file(b"")],
        [file(b"a\0b")],
        [file(b"a" * 300)],
        [file(b"a"), file(b"a")],
        [file(b"a"), file(b"a/b")],
        [file(b"no/folder")],
        [{"path": b"up", "link": b".."}],
        [{"path": b"here", "link": b""}, file(b"here/a")],
        [{"path": b"a"}],
        [{"path": b"a", "digest": b"short"}],
        [file(b"a"), file(b"b", size=2)],
        [file(b"a", size=0)],
        [file(b"a", size=2)],
        [file(b"a", b"other")],
    ],
    ids=str,
)
def test_a_malformed_project_is_refused_and_leaves_no_file(start, tmp_path, entries):
    with pytest.raises(grpc.RpcError) as refusal:
        manifest = pb.ProjectManifest(working_dir={"entries": entries})
        list(start().start(1, manifest, lambda missing: [b"x"]))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert not files_in(tmp_path)


def test_a_retry_takes_over_from_a_caller_that_has_gone_silent(start, tmp_path):
    root, worker = write(tmp_path / "p", {"a": "x"}), start()
    silent, _, _ = worker.begin(1, pb.ProjectManifest(working_dir={"entries": [file(b"a")]}))
    ready = worker.projects.ready(1)
    assert worker.prepare(1, working_dir=root) is ready.value
    assert worker.prepare(1, env={"LATER": "1"}) is ready.value
    with pytest.raises(grpc.RpcError, match="has taken over"):
        list(silent)


def test_variables_need_no_cache_and_files_say_that_they_do(start, cache, tmp_path):
    cache.touch()
    worker = start()
    project = worker.prepare(1, env={"KEY": "hunter2"})
    assert project.env == {"KEY": "hunter2"} and "hunter2" not in repr(project)
    with pytest.raises(errors.FailedPreconditionError, match="--cache-dir"):
        worker.prepare(2, working_dir=write(tmp_path / "p", {}))


def output(python, code):
    return subprocess.run([python, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_workers_build_one_environment_on_their_own_packages_and_keep_it_while_in_use(
    start, cache, tmp_path
):
    wheel(tmp_path / "wheels", "tqdm", "99.0")
    path = wheel(tmp_path, "mine", requires=["torch", "tqdm>=99"])
    pip = ["--no-index", "--find-links", tmp_path / "wheels", path]
    first, second = start(size=0), start(size=0)
    for call in [first.start_project(1, pip=pip), second.start_project(2, pip=pip)]:
        list(call)
    python = first.projects.ready(1).result().python
    assert first.count("pip_builds") + second.count("pip_builds") == 1
    first.projects.release(1)
    code = (
        "import importlib.util as u, mine, tqdm; print(tqdm.VERSION, u.find_spec('torch').origin)"
    )
    assert python != sys.executable and output(python, code) == f"99.0 {torch.__file__}\n"
    second.projects.release(2)
    assert not files_in(cache)


@pytest.mark.slow
def test_pips_failure_is_shown_without_secrets_and_is_not_kept(start, cache, tmp_path):
    worker, mended = start(), tmp_path / "mended"
    check = f"assert os.path.exists({str(mended)!r}), 'no compiler for ' + os.environ['KEY']"
    pip = ["--no-index", source_package(tmp_path / "source", "mine", check)]
    with pytest.raises(errors.FailedPreconditionError, match=r"no compiler for \${KEY}"):
        worker.prepare(1, pip=pip, env={"KEY": "hunter2"})
    assert not [*(cache / "environments").iterdir(), *(cache / "contexts").iterdir()]
    mended.touch()
    python = worker.prepare(1, pip=pip, env={"KEY": "hunter2"}).python
    assert output(python, "import mine; print(mine.VERSION)") == "1.0\n"


@pytest.mark.slow
def test_a_list_cannot_replace_the_workers_torch(start, tmp_path):
    wheel(tmp_path, "torch", "1.0")
    pip = ["--no-index", f"--find-links={tmp_path}", wheel(tmp_path, "old", requires=["torch<2"])]
    with pytest.raises(errors.FailedPreconditionError, match="the worker's own torch=="):
        start().prepare(1, pip=pip)


@pytest.mark.slow
def test_the_end_of_a_context_kills_its_pip(start, cache, tmp_path):
    worker, mark = start(), tmp_path / "pid"
    stall = f"os.symlink(str(os.getpid()), {str(mark)!r}); time.sleep(600)"
    call = worker.start_project(1, pip=["--no-index", source_package(tmp_path / "s", "a", stall)])
    eventually(mark.is_symlink)
    builder = psutil.Process(int(os.readlink(mark)))
    worker.projects.release(1)
    with contextlib.suppress(psutil.NoSuchProcess):
        eventually(lambda: builder.status() == psutil.STATUS_ZOMBIE)
    with pytest.raises(grpc.RpcError, match="has ended"):
        list(call)
    assert not [*(cache / "environments").iterdir(), *(cache / "contexts").iterdir()]
