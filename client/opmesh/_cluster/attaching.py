"""Gives this process's client a context in a cluster, or a fresh one in the place of the last."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator

from opmesh._session import process
from opmesh._session.client import Client
from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base.device_spec import LOCAL_TASK
from opmesh_runtime.base.errors import FailedPreconditionError
from opmesh_runtime.membership.attachment import Attachment
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.membership.view import TaskInfo
from opmesh_runtime.transport import versions


def join(client: Client, directory: Directory, timeout: float, lease: float, name: str) -> None:
    """The caller holds `process.lock`. If it raises, the directory is closed."""
    with contextlib.ExitStack() as undo:
        undo.callback(directory.close)
        directory.wait_ready(timeout)
        check_versions(directory.tasks.values())
        attachment = _attach(client, directory, timeout, lease, name)
        undo.callback(attachment.close)
        client.engine.join(directory)
        process.attachment = attachment
        undo.pop_all()
    process.close_first_at_exit()


def check_versions(tasks: Iterable[TaskInfo]) -> None:
    """Raises if any that is alive has another release of opmesh."""
    for task in tasks:
        if task.alive and (error := versions.mismatch_error(LOCAL_TASK, task.name, task.versions)):
            raise error


@contextlib.contextmanager
def afresh(directory: Directory, timeout: float, error: FailedPreconditionError) -> Iterator[None]:
    """If the block succeeds, a fresh client takes over, and the last one's work ends with `error`.

    All that can fail is done before the block.
    """
    context, fresh = _connected(directory).context, process.new_client()
    with contextlib.ExitStack() as undo:
        undo.callback(fresh.engine.close, error)
        name = context.description.namespace
        attachment = _attach(fresh, directory, timeout, context.lease, name)
        undo.callback(attachment.close)
        yield
        with process.lock:
            _connected(directory)
            fresh.engine.join(directory)
            undo.pop_all()
            old, detached = process.replace(fresh, attachment)
            undo.callback(detached.close)
            undo.callback(old.engine.close, error)


def _connected(directory: Directory) -> Client:
    client = process.existing()
    if client is None or client.engine.directory is not directory:
        raise FailedPreconditionError(f"The connection to {directory.peer} has been closed.")
    return client


def _attach(
    client: Client, directory: Directory, timeout: float, lease: float, name: str
) -> Attachment:
    context = client.context
    description = common_pb2.Context(id=context.id, namespace=name)
    description.lease.FromNanoseconds(math.ceil(lease * 1e9))

    def dial(worker: common_pb2.Endpoint) -> None:
        context.link_to(worker)

    attachment = Attachment(directory, description, dial)
    attachment.start(timeout)
    attachment.ended.on_done(lambda ended: context.links.close(ended.error))  # type: ignore[arg-type]
    context.describe(description)
    return attachment
