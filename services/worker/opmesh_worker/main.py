"""The `opmesh-worker` command."""

from __future__ import annotations

import gc
import logging
import math
import os
import time
from collections.abc import Sequence

from opmesh_runtime.service.runner import ServiceRunner

from opmesh_runtime.base.cancellation import check_cancelled
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.membership.directory import Directory
from opmesh_runtime.membership.registration import Registration, WorkerInfo
from opmesh_runtime.rpc import tls
from opmesh_runtime.rpc.naming import health_name
from opmesh_runtime.service import flags
from opmesh_runtime.service.settings import ServiceSettings
from opmesh_runtime.tensors import allocator
from opmesh_worker.advertise import advertised_address
from opmesh_worker.settings import FLAGS, WorkerSettings

SERVICES = ("opmesh.v1.Worker",)

# How long a coordinator that is up may need to answer.
_CONNECT_SECONDS = 10.0
# How long a worker whose GPU is of no more use stays, so that its clients hear why.
_LAST_WORDS_SECONDS = 1.0

_log = logging.getLogger(__name__)


def main(argv: Sequence[str] | None = None) -> int:
    description = "Offers this machine's devices to an opmesh cluster."
    given = flags.read("opmesh-worker", description, FLAGS, argv, os.environ)
    return ServiceRunner("worker").run(given, _serve)


def _serve(given: flags.FlagValues, runner: ServiceRunner) -> None:
    allocator.tune()
    settings = WorkerSettings.read(given)
    runner.open_metrics(settings.service)
    directory = Directory(str(settings.coordinator), settings.service.credentials)
    runner.cleanup.callback(directory.close)
    if not directory.try_connect(_CONNECT_SECONDS):
        _log.info("Nothing answers at %s yet, so waiting for the coordinator", directory.address)
    server = runner.bind(settings.service, _mutual_tls(settings.service, directory))

    # These import torch, which takes seconds: after the checks, so that bad settings fail at once,
    # and before registering, so that a worker is usable as soon as it is listed.
    from opmesh_runtime.base.versions import own_versions
    from opmesh_runtime.devices import cuda, discovery, parts
    from opmesh_worker.servicer import WorkerServicer

    check_cancelled()
    devices = discovery.offer(settings.devices, settings.first_gpu)
    servicer = WorkerServicer(directory, devices, runner.registry, runner.log)
    runner.cleanup.callback(servicer.close)
    gc.freeze()  # Each full collection would walk all that PyTorch has imported.
    servicer.add_to_server(server.grpc)
    server.start(SERVICES, [health_name(servicer.process)])

    directory.wait_ready(math.inf)
    address = advertised_address(server.address, settings.advertise, settings.coordinator)
    info = WorkerInfo(
        settings.job, settings.task, str(address), parts.counts(devices), own_versions()
    )
    registration = Registration(directory, info, servicer)
    runner.cleanup.callback(registration.close)

    @runner.cleanup.callback
    def leave() -> None:
        if runner.stopping:
            _log.info("Told to stop, so draining for up to %g s", settings.drain_timeout)
            if not servicer.drain(settings.drain_timeout):
                _log.warning("Work is unfinished at the --drain-timeout, and is given up")
            registration.leave()

    registration.start()
    runner.announce(registration.registered.result().task or "a spare", str(address))
    ended: Promise[None] = Promise()
    for fault in (registration.failed, cuda.ruined):
        fault.on_done(lambda _: ended.resolve(None))
    ended.wait()
    if cuda.ruined.error is not None:
        _log.error("%s", cuda.ruined.error.message)
        time.sleep(_LAST_WORDS_SECONDS)
        # With no cleanup: in a ruined context, freeing a tensor that two streams used aborts.
        os._exit(1)
    registration.failed.result()


def _mutual_tls(settings: ServiceSettings, directory: Directory) -> bool:
    """Its --tls-ca cannot decide, as a coordinator's does: it needs one just to dial."""
    if settings.mutual_tls is not None:
        return settings.mutual_tls
    directory.wait_ready(math.inf)
    assert settings.credentials.tls is not None
    if directory.mutual_tls and not tls.has_authority(settings.credentials.tls):
        raise InvalidArgumentError("The cluster uses mutual TLS, so a worker needs --tls-ca.")
    return directory.mutual_tls
