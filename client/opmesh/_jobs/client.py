"""What the commands and the page ask of the `Jobs` service."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator
from typing import Any

from opmesh._cluster.channel import CoordinatorChannel
from opmesh._projects.progress import ByteProgress
from opmesh._projects.project import ProjectSource
from opmesh_protos.v1 import jobs_pb2 as pb
from opmesh_runtime.base.device_spec import short_task
from opmesh_runtime.jobs import records, transfer


class JobsClient:
    """Any thread may use it."""

    def __init__(self, coordinator: CoordinatorChannel) -> None:
        self._coordinator, self._stub = coordinator, coordinator.jobs

    def submit(self, spec: pb.JobSpec, project: ProjectSource) -> str:
        """Returns its id, once it is on record."""
        id, coordinator = secrets.token_hex(6), self._coordinator
        progress = ByteProgress("Sending the project")
        first = pb.SubmitRequest(
            submission=pb.Submission(id=id, spec=spec, project=project.manifest)
        )

        def read(digests: list[bytes]) -> Iterator[bytes]:
            progress.expect(project.snapshot.size(digests))
            for part in project.snapshot.read(digests):
                yield part
                progress.advance(len(part))

        def start(requests: Iterator[pb.SubmitRequest]) -> Any:
            return self._stub.Submit(requests, metadata=coordinator.credentials.metadata)

        with coordinator.diagnosed():
            list(transfer.upload(start, first, read, coordinator.peer))
        return id

    def summaries(self, brief: bool = True) -> list[dict[str, Any]]:
        """The oldest first. A brief one has no command, and three reported values at most."""
        pages = self._pages(brief)
        return [summarise(job, page.latest[job.id]) for page in pages for job in page.jobs]

    def find(self, text: str, strict: bool = False) -> pb.JobRecord:
        """As `records.choose` does. It has no command."""
        return records.choose(text, [job for page in self._pages() for job in page.jobs], strict)

    def get(self, id: str) -> pb.GetJobResponse:
        response: pb.GetJobResponse = self._coordinator.call(
            self._stub.GetJob, pb.JobRequest(job=id)
        )
        return response

    def log(self, id: str, start: int = 0, follow: bool = False) -> Iterator[pb.ReadLogResponse]:
        return self._stream(
            self._stub.ReadLog, pb.ReadLogRequest(job=id, start=start, follow=follow)
        )

    def download(self, id: str) -> Iterator[pb.DownloadResponse]:
        return self._stream(self._stub.Download, pb.JobRequest(job=id))

    def cancel(self, id: str) -> None:
        self._coordinator.call(self._stub.CancelJob, pb.JobRequest(job=id))

    def delete(self, id: str) -> None:
        self._coordinator.call(self._stub.DeleteJob, pb.JobRequest(job=id))

    def _pages(self, brief: bool = True) -> Iterator[pb.ListJobsResponse]:
        request = pb.ListJobsRequest(brief=brief)
        while True:
            yield (page := self._coordinator.call(self._stub.ListJobs, request))
            if not page.next:
                return
            request.after = page.next

    def _stream(self, method: Any, request: Any) -> Iterator[Any]:
        coordinator = self._coordinator
        call = method(request, metadata=coordinator.credentials.metadata)
        return transfer.responses(call, coordinator.peer)


def summarise(job: pb.JobRecord, progress: pb.Progress) -> dict[str, Any]:
    """A job as JSON. Times are in seconds since 1970."""
    spec, tasks = job.spec, list(map(short_task, records.tasks_of(job)))
    return {
        "id": job.id,
        "name": spec.name,
        "state": records.state_of(job),
        "reason": job.reason or None,
        "workers": len(tasks),
        "exit_code": job.exit_code if job.HasField("exit_code") else None,
        "tasks": tasks,
        "host": next((short_task(h.worker.task) for h in job.holdings if h.claim.script), None),
        "min_workers": spec.min_workers,
        "max_workers": spec.max_workers or None,
        "ranks": job.ranks or None,
        "min_ranks": spec.min_ranks or None,
        "max_ranks": spec.max_ranks or None,
        "priority": spec.priority,
        "restarts": job.restarts,
        "max_restarts": spec.restarts,
        "command": records.command_of(job),
        "submitted": job.submitted,
        "started": job.started or None,
        "ended": job.ended or None,
        "report": {series.name: as_json(series.values[-1]) for series in progress.series},
    }


def as_json(value: float) -> float | str:
    """JSON has no number for a loss that has blown up."""
    return value if math.isfinite(value) else repr(value)
