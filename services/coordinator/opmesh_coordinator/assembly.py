"""Puts a coordinator together on a server."""

from __future__ import annotations

import contextlib
from pathlib import Path

from prometheus_client import CollectorRegistry

from opmesh_coordinator.cluster import Cluster
from opmesh_coordinator.groups import GroupsServicer
from opmesh_coordinator.relay import Relay
from opmesh_coordinator.servicer import CoordinatorServicer
from opmesh_coordinator.state_file import StateFile
from opmesh_coordinator.timing import Timing
from opmesh_coordinator.vigil import RecoveryProber
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.server import Server

SERVICES = ("opmesh.v1.Coordinator", "opmesh.v1.Groups")


def start(
    server: Server,
    credentials: Credentials,
    registry: CollectorRegistry,
    state_path: Path | None,
    timing: Timing,
    cleanup: contextlib.ExitStack,
) -> Cluster:
    """Starts the server. `cleanup` must unwind what this adds before it closes the server.

    Otherwise the streams that break with the server would count as lost workers.
    """
    state = StateFile(state_path)
    cleanup.callback(state.close)
    groups = GroupsServicer(registry)
    cleanup.callback(groups.close)
    cluster = Cluster(state, groups, timing)
    cleanup.callback(RecoveryProber(cluster, credentials, timing.recovery).close)
    cleanup.callback(cluster.close)
    CoordinatorServicer(cluster, credentials, registry, server.mutual_tls).add_to_server(
        server.grpc
    )
    server.grpc.add_generic_rpc_handlers([Relay(cluster, credentials, registry)])
    groups.add_to_server(server.grpc)
    server.start(SERVICES)
    return cluster
