"""The `Jobs` service: gRPC in front of the scheduler, the logs and the files."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import logging
import re
import time
from collections.abc import Iterator
from typing import Any

import grpc
from grpc import ServicerContext

from opmesh_coordinator.cluster import Cluster
from opmesh_coordinator.jobs import folders
from opmesh_coordinator.jobs.fencing import Fencing
from opmesh_coordinator.jobs.scheduler import Scheduler
from opmesh_coordinator.jobs.storage import JobStorage
from opmesh_protos.v1 import jobs_pb2 as pb
from opmesh_protos.v1 import jobs_pb2_grpc, project_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import CancelledError, InvalidArgumentError, OpmeshError
from opmesh_runtime.base.limits import MAX_NAME_CHARACTERS
from opmesh_runtime.jobs import manifest, records
from opmesh_runtime.membership.view import job_and_index
from opmesh_runtime.rpc import validation

_log = logging.getLogger(__name__)

_JOB_ID = re.compile(r"[0-9a-f]{12}")
_FOLLOW_SECONDS = 0.1
_FAILURE_CHARACTERS = 20_000
# So many jobs fit in a message, even with commands, failures and series of the greatest size.
_PAGE_JOBS = 250
_BRIEF_SERIES = 3


class JobsServicer(jobs_pb2_grpc.JobsServicer):
    def __init__(self, cluster: Cluster, storage: JobStorage, fencing: Fencing) -> None:
        self._cluster, self._storage, self._fencing = cluster, storage, fencing
        self._folders, self._history = storage.folders, storage.history

    def add_to_server(self, server: grpc.Server) -> None:
        # The first handler wins. Streams of requests stay bytes until they have been checked.
        serialize = project_pb2.PrepareResponse.SerializeToString
        handlers: dict[str, Any] = {
            "Submit": grpc.stream_stream_rpc_method_handler(self._submit, None, serialize),
            "KeepFolder": grpc.stream_stream_rpc_method_handler(self._keep, None, serialize),
        }
        service = pb.DESCRIPTOR.services_by_name["Jobs"].full_name
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
        jobs_pb2_grpc.add_JobsServicer_to_server(self, server)

    def ListJobs(self, request: pb.ListJobsRequest, rpc: ServicerContext) -> pb.ListJobsResponse:
        page = self._cluster.read_jobs(lambda s: _page(s, request), caught_up=True)
        with contextlib.suppress(OpmeshError):  # A full disk must not keep jobs from being deleted.
            for job in page.jobs:
                latest = self._history.latest(job.id, _BRIEF_SERIES if request.brief else -1)
                page.latest[job.id].CopyFrom(latest)
        return page

    def GetJob(self, request: pb.JobRequest, rpc: ServicerContext) -> pb.GetJobResponse:
        job = self._find(request.job)
        return pb.GetJobResponse(job=job, progress=self._history.progress(job.id))

    def ReadLog(
        self, request: pb.ReadLogRequest, rpc: ServicerContext
    ) -> Iterator[pb.ReadLogResponse]:
        start = request.start
        while rpc.is_active():
            phase = self._cluster.read_jobs(lambda s: s.find(request.job).phase)
            follow = request.follow and phase != pb.JobRecord.PHASE_ENDED
            piece = self._history.read(request.job, start, _FOLLOW_SECONDS if follow else 0)
            if not (piece.data or follow):
                return
            start = piece.next
            if piece.data:
                yield piece

    def CancelJob(self, request: pb.JobRequest, rpc: ServicerContext) -> pb.JobResponse:
        self._cluster.change_jobs(lambda s: s.cancel(request.job, time.time()))
        return pb.JobResponse()

    def DeleteJob(self, request: pb.JobRequest, rpc: ServicerContext) -> pb.JobResponse:
        self._cluster.change_jobs(lambda s: s.delete(request.job))
        self._fencing.forget(request.job)
        self._storage.remove(request.job)
        return pb.JobResponse()

    def Download(
        self, request: pb.JobRequest, rpc: ServicerContext
    ) -> Iterator[pb.DownloadResponse]:
        with self._folders.in_use(job := self._find(request.job).id):
            yield pb.DownloadResponse(tree=(tree := self._folders.outputs(job)))
            digests = (entry.digest for entry in tree.entries if entry.HasField("digest"))
            for part in self._folders.read(job, digests):
                yield pb.DownloadResponse(part=project_pb2.FilePart(data=part))

    def AddProgress(self, request: pb.AddProgressRequest, rpc: ServicerContext) -> pb.JobResponse:
        self._history.add(
            self._cluster.read_jobs(lambda s: s.find(request.job).id), request.progress
        )
        return pb.JobResponse()

    def ReportClaim(self, request: pb.ClaimReport, rpc: ServicerContext) -> pb.JobResponse:
        of = request.of
        request.objection = request.objection[:MAX_NAME_CHARACTERS]
        request.failure = request.failure[:_FAILURE_CHARACTERS]
        if len(request.exit.failure.text) > _FAILURE_CHARACTERS:
            request.exit.failure.text = request.exit.failure.text[:_FAILURE_CHARACTERS]

        if request.log:
            self._cluster.read_jobs(lambda s: s.holding(of).claim.id)
            try:
                self._history.append(of.job, of.claim, request.log_offset, request.log)
            except OpmeshError as error:  # The log will say how much is missing.
                _log.warning("%s", error)
        self._cluster.report_claim(request)
        return pb.JobResponse()

    def GetProject(self, request: pb.ClaimRequest, rpc: ServicerContext) -> pb.GetProjectResponse:
        def read(scheduler: Scheduler) -> tuple[bool, int, bytes]:
            claim, job = scheduler.holding(request).claim, scheduler.find(request.job)
            return bool(claim.script), job.attempt, job.spec.SerializeToString()

        runs_script, attempt, data = self._cluster.read_jobs(read)
        if (spec := pb.JobSpec.FromString(data)).min_ranks:
            say = functools.partial(self._history.say, request.job)
            project = self._folders.project_of_ranks(request.job, attempt, say)
        else:
            project = self._folders.project(request.job, runs_script)
        return pb.GetProjectResponse(spec=spec, project=project, durable=self._storage.durable)

    def ReadFiles(
        self, request: pb.ReadFilesRequest, rpc: ServicerContext
    ) -> Iterator[project_pb2.FilePart]:
        job = self._cluster.read_jobs(lambda s: s.find(request.job).id)
        if any(len(digest) != manifest.DIGEST_BYTES for digest in request.digests):
            raise InvalidArgumentError("A digest is not a SHA-256.")
        for part in self._folders.read(job, request.digests):
            yield project_pb2.FilePart(data=part)

    def _submit(
        self, requests: Iterator[bytes], rpc: ServicerContext
    ) -> Iterator[project_pb2.PrepareResponse]:
        with error_codec.from_errors(rpc):
            given = validation.parse(next(requests, b""), pb.SubmitRequest).submission
            id, project = given.id, given.project
            if not _JOB_ID.fullmatch(id) or not project.HasField("working_dir"):
                raise InvalidArgumentError(
                    "The first request of `Submit` must hold a submission, with an id of 12 "
                    "hexadecimal digits and a working_dir."
                )
            records.check_spec(given.spec)
            manifest.check_project(project)
            self._cluster.read_jobs(lambda s: s.check_room())
            if id in (others := self._cluster.read_jobs(lambda s: list(s.records))):
                yield project_pb2.PrepareResponse(missing=project_pb2.MissingFiles())
                return
            entries = itertools.chain(project.working_dir.entries, project.pip_files.entries)
            with self._folders.in_use(id):
                lacking = self._folders.missing(id, entries, others)
                yield from self._receive(id, lacking, _parts(requests, pb.SubmitRequest))
                self._folders.store(id, "project", project)
            self._cluster.change_jobs(lambda s: s.submit(id, given.spec, time.time()))

    def _keep(
        self, requests: Iterator[bytes], rpc: ServicerContext
    ) -> Iterator[project_pb2.PrepareResponse]:
        with error_codec.from_errors(rpc):
            kept = validation.parse(next(requests, b""), pb.KeepFolderRequest).folder
            manifest.check_tree(kept.tree)
            job = kept.of.job

            def name(scheduler: Scheduler) -> str:
                holding = scheduler.holding(kept.of)
                if holding.claim.HasField("node"):
                    return f"node-{holding.claim.job.attempt}-{holding.claim.node.index}"
                index = job_and_index(holding.worker.task)[1]
                other = f"worker-{index}-{holding.claim.id & 0xFFFF:04x}"
                return folders.SCRIPT if holding.claim.script else other

            self._cluster.read_jobs(name)
            with self._folders.in_use(job):
                lacking = self._folders.missing(job, kept.tree.entries, [])
                yield from self._receive(job, lacking, _parts(requests, pb.KeepFolderRequest))
                self._folders.store(job, self._cluster.read_jobs(name), kept.tree)

    def _receive(
        self, job: str, lacking: list[project_pb2.FileEntry], parts: Iterator[bytes]
    ) -> Iterator[project_pb2.PrepareResponse]:
        missing = project_pb2.MissingFiles(digests=[entry.digest for entry in lacking])
        yield project_pb2.PrepareResponse(missing=missing)
        self._folders.receive(job, lacking, parts)

    def _find(self, id: str) -> pb.JobRecord:
        """A copy."""
        return self._cluster.read_jobs(lambda s: copy.deepcopy(s.find(id)), caught_up=True)


def _page(scheduler: Scheduler, request: pb.ListJobsRequest) -> pb.ListJobsResponse:
    later = [job for job in scheduler.records.values() if job.number > request.after]
    jobs = later[:_PAGE_JOBS]
    return pb.ListJobsResponse(
        jobs=map(_without_command, jobs) if request.brief else jobs,
        next=jobs[-1].number if len(later) > len(jobs) else 0,
    )


def _without_command(job: pb.JobRecord) -> pb.JobRecord:
    """Field by field, so that the command is not even copied."""
    record, spec = ({f.name: value for f, value in each.ListFields()} for each in (job, job.spec))
    spec.pop("command", None)
    record["spec"] = pb.JobSpec(**spec)
    return pb.JobRecord(**record)


def _parts(requests: Iterator[bytes], kind: type[Any]) -> Iterator[bytes]:
    try:
        for data in requests:
            if not (request := validation.parse(data, kind)).HasField("part"):
                raise InvalidArgumentError("After its first request, it takes only files' parts.")
            yield request.part.data
    except grpc.RpcError:
        raise CancelledError("The RPC was cancelled.") from None
