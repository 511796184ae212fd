"""Listing more jobs than one message holds."""

import contextlib

import pytest

from opmesh._cluster.channel import CoordinatorChannel
from opmesh._dashboard.views import Views
from opmesh._jobs.client import JobsClient
from opmesh_coordinator.jobs import servicer
from opmesh_coordinator.state_file import StateFile
from opmesh_protos.v1 import jobs_pb2 as pb
from opmesh_runtime.base import limits
from tests.coordinator.harness import CREDENTIALS, Stage

WORD = b"a" * (limits.MAX_COMMAND_BYTES - 1)


@pytest.mark.parametrize(
    ("count", "word"),
    [
        (2 * servicer._PAGE_JOBS, b"a.py"),
        pytest.param(limits.MAX_MESSAGE_BYTES // len(WORD) + 1, WORD, marks=pytest.mark.slow),
    ],
    ids=["two pages", "over a message"],
)
def test_every_job_is_listed_and_only_a_full_list_has_commands(tmp_path, count, word):
    ids, spec = [f"{n:012x}" for n in range(count)], pb.JobSpec(command=[word], min_workers=1)
    with contextlib.closing(StateFile(tmp_path / "state.db")) as state:
        for first in range(0, count, 500):
            numbered = list(enumerate(ids, 1))[first : first + 500]
            state.commit_jobs([pb.JobRecord(id=id, number=n, spec=spec) for n, id in numbered], ())
    with Stage(tmp_path) as stage:
        channel = stage.own(CoordinatorChannel(stage.coordinator().address, CREDENTIALS))
        series = [pb.Series(name=name, times=[0], values=[1]) for name in "dcba"]
        progress = pb.AddProgressRequest(job=ids[-1], progress=pb.Progress(series=series))
        channel.call(channel.jobs.AddProgress, progress)
        client = JobsClient(channel)
        brief, full = Views(channel).jobs()["jobs"], client.summaries(brief=False)
        assert client.find(ids[-1]).number == count
    (tmp_path / "state.db").unlink()
    assert [job["id"] for job in brief] == [job["id"] for job in full] == ids
    assert all(job["command"] == [word.decode()] for job in full)
    assert brief[-1] == full[-1] | {"command": [], "report": dict.fromkeys("dcb", 1)}
    assert list(full[-1]["report"]) == list("dcba")
    assert brief[0]["reason"] == "It needs 1 worker, and the cluster has 0."
