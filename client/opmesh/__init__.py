"""One Python program drives PyTorch on a cluster of gRPC workers.

The names in `__all__` are the public API. Everything else is private.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

import opmesh_runtime  # noqa: F401 - It must come before grpc.

if sys.modules.get("torch"):  # As early as it can be, since it must see the program's scalers made.
    importlib.import_module("opmesh._core.amp")

if TYPE_CHECKING:
    from opmesh import collective as collective
    from opmesh import config as config
    from opmesh import errors as errors
    from opmesh import xla as xla
    from opmesh._calls.callback import py_function as py_function
    from opmesh._calls.function import function as function
    from opmesh._calls.function import remote_call as remote_call
    from opmesh._calls.future import Future as Future
    from opmesh._calls.future import wait as wait
    from opmesh._calls.manager import CancellationManager as CancellationManager
    from opmesh._calls.objects import create as create
    from opmesh._calls.objects import place as place
    from opmesh._calls.publishing import lookup as lookup
    from opmesh._calls.publishing import publish as publish
    from opmesh._calls.publishing import published as published
    from opmesh._calls.reference import Ref as Ref
    from opmesh._checkpoint.restoring import restore as restore
    from opmesh._checkpoint.saving import save as save
    from opmesh._cluster.connection import connect as connect
    from opmesh._cluster.connection import list_devices as list_devices
    from opmesh._cluster.connection import reset as reset
    from opmesh._cluster.connection import wait_for_workers as wait_for_workers
    from opmesh._cluster.local import docker_cluster as docker_cluster
    from opmesh._cluster.local import local_cluster as local_cluster
    from opmesh._cluster.membership import check_alive as check_alive
    from opmesh._cluster.membership import get_server_def as get_server_def
    from opmesh._cluster.membership import set_server_def as set_server_def
    from opmesh._cluster.membership import update_server_def as update_server_def
    from opmesh._cluster.resolver import ClusterResolver as ClusterResolver
    from opmesh._collectives.whole import all_reduce as all_reduce
    from opmesh._core.executor import Executor as Executor
    from opmesh._core.executor_scope import async_wait as async_wait
    from opmesh._core.executor_scope import executor_scope as executor_scope
    from opmesh._input.multi_device import MultiDeviceIterator as MultiDeviceIterator
    from opmesh._input.replicated import replicate_dataset as replicate_dataset
    from opmesh._packing.packed import PackedVariable as PackedVariable
    from opmesh._packing.packed import pack as pack
    from opmesh._packing.parallel import ParallelDevice as ParallelDevice
    from opmesh._replica.context import replica_context as replica_context
    from opmesh._servers.scheduler import Scheduler as Scheduler
    from opmesh._servers.strategy import ParameterServerStrategy as ParameterServerStrategy
    from opmesh._state.queue import FIFOQueue as FIFOQueue
    from opmesh._state.randomness import Generator as Generator
    from opmesh._state.randomness import manual_seed as manual_seed
    from opmesh._state.variable import Variable as Variable
    from opmesh._strategies.mirrored import MirroredStrategy as MirroredStrategy
    from opmesh._strategies.mirrored import OneDeviceStrategy as OneDeviceStrategy
    from opmesh._strategies.multi_worker import (
        MultiWorkerMirroredStrategy as MultiWorkerMirroredStrategy,
    )
    from opmesh._strategies.values import PerReplica as PerReplica
    from opmesh._strategies.xla import XLAStrategy as XLAStrategy
    from opmesh._tensor.scope import device as device
    from opmesh._tensor.transfer import current_device as current_device
    from opmesh._tensor.transfer import device_of as device_of
    from opmesh._tensor.transfer import fetch as fetch
    from opmesh._tensor.transfer import to as to
    from opmesh._tracing.scope import trace as trace
    from opmesh_runtime.cluster.spec import ClusterSpec as ClusterSpec
    from opmesh_runtime.cluster.spec import ServerDef as ServerDef
    from opmesh_runtime.device_spec import DeviceSpec as DeviceSpec
    from opmesh_runtime.device_spec import host_of as host_of
    from opmesh_runtime.rpc.tls import TLS as TLS

# Loaded on first use, so that the `opmesh` command starts without importing torch.
_MODULES = ("collective", "config", "errors", "xla")
_NAMES = {
    "opmesh._calls.callback": ("py_function",),
    "opmesh._calls.function": ("function", "remote_call"),
    "opmesh._calls.future": ("Future", "wait"),
    "opmesh._calls.manager": ("CancellationManager",),
    "opmesh._calls.objects": ("create", "place"),
    "opmesh._calls.publishing": ("lookup", "publish", "published"),
    "opmesh._calls.reference": ("Ref",),
    "opmesh._checkpoint.restoring": ("restore",),
    "opmesh._checkpoint.saving": ("save",),
    "opmesh._cluster.connection": ("connect", "list_devices", "reset", "wait_for_workers"),
    "opmesh._cluster.local": ("docker_cluster", "local_cluster"),
    "opmesh._cluster.membership": (
        "check_alive",
        "get_server_def",
        "set_server_def",
        "update_server_def",
    ),
    "opmesh._cluster.resolver": ("ClusterResolver",),
    "opmesh._collectives.whole": ("all_reduce",),
    "opmesh._core.executor": ("Executor",),
    "opmesh._core.executor_scope": ("async_wait", "executor_scope"),
    "opmesh._input.multi_device": ("MultiDeviceIterator",),
    "opmesh._input.replicated": ("replicate_dataset",),
    "opmesh._packing.packed": ("PackedVariable", "pack"),
    "opmesh._packing.parallel": ("ParallelDevice",),
    "opmesh._replica.context": ("replica_context",),
    "opmesh._servers.scheduler": ("Scheduler",),
    "opmesh._servers.strategy": ("ParameterServerStrategy",),
    "opmesh._state.queue": ("FIFOQueue",),
    "opmesh._state.randomness": ("Generator", "manual_seed"),
    "opmesh._state.variable": ("Variable",),
    "opmesh._strategies.mirrored": ("MirroredStrategy", "OneDeviceStrategy"),
    "opmesh._strategies.multi_worker": ("MultiWorkerMirroredStrategy",),
    "opmesh._strategies.values": ("PerReplica",),
    "opmesh._strategies.xla": ("XLAStrategy",),
    "opmesh._tensor.scope": ("device",),
    "opmesh._tensor.transfer": ("current_device", "device_of", "fetch", "to"),
    "opmesh._tracing.scope": ("trace",),
    "opmesh_runtime.cluster.spec": ("ClusterSpec", "ServerDef"),
    "opmesh_runtime.rpc.tls": ("TLS",),
    "opmesh_runtime.device_spec": ("DeviceSpec", "host_of"),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

__all__ = sorted([*_MODULES, *_HOMES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"opmesh.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'opmesh' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
