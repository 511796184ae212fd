"""The `opmesh-coordinator` command."""

from __future__ import annotations

import os
from collections.abc import Sequence

from opmesh_runtime.service.runner import ServiceRunner

from opmesh_coordinator import assembly
from opmesh_coordinator.settings import FLAGS, CoordinatorSettings
from opmesh_coordinator.timing import Timing
from opmesh_runtime.rpc import tls
from opmesh_runtime.service import flags


def main(argv: Sequence[str] | None = None) -> int:
    description = "Keeps an opmesh cluster's server_def, membership and collective groups."
    given = flags.read("opmesh-coordinator", description, FLAGS, argv, os.environ)
    return ServiceRunner("coordinator").run(given, _serve)


def _serve(given: flags.FlagValues, runner: ServiceRunner) -> None:
    runner.log.task = "coordinator"
    settings = CoordinatorSettings.read(given)
    mutual, certificates = settings.service.mutual_tls, settings.service.credentials.tls
    if mutual is None:
        mutual = certificates is not None and tls.has_authority(certificates)
    runner.open_metrics(settings.service)
    server = runner.bind(settings.service, mutual, settings.liveness_timeout)
    timing = Timing.of(settings.liveness_timeout)
    cluster = assembly.start(
        server,
        settings.service.credentials,
        runner.registry,
        settings.state,
        timing,
        runner.cleanup,
    )
    runner.announce("coordinator", str(server.address))
    cluster.failed.result()
