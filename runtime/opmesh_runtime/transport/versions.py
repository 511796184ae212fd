"""The software that this process runs."""

from __future__ import annotations

import functools
import importlib.metadata
import platform

import torch

from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base.device_spec import LOCAL_TASK, short_task
from opmesh_runtime.base.errors import FailedPreconditionError, OpmeshError


@functools.cache
def own_versions() -> common_pb2.Versions:
    return common_pb2.Versions(
        python=platform.python_version(),
        torch=str(torch.__version__),
        opmesh=importlib.metadata.version("opmesh"),
    )


def comparison(task: str, caller: common_pb2.Versions) -> str:
    """A sentence that sets this process, named `task`, beside its caller."""
    return f"{task} has {_describe(own_versions())}; its caller has {_describe(caller)}."


def mismatch_error(own_task: str, peer_task: str, peer: common_pb2.Versions) -> OpmeshError | None:
    """Releases call each other's private functions by name, so two different ones must not meet.

    A program that has only the generated stubs states no release, and is never refused.
    """
    if peer.opmesh in ("", own := own_versions().opmesh):
        return None
    return FailedPreconditionError(
        f"Different versions of opmesh cannot work together: {_name(peer_task)} has {peer.opmesh}, "
        f"and {_name(own_task)} has {own}. Install the same one on both."
    )


def _name(task: str) -> str:
    return "the client" if task == LOCAL_TASK else short_task(task) or "the caller"


def same_python(other: common_pb2.Versions) -> bool:
    """Whether pickled code from there runs here."""
    return _same_minor(other.python)


@functools.lru_cache(maxsize=16)
def _same_minor(python: str) -> bool:
    return python.split(".")[:2] == own_versions().python.split(".")[:2]


def _describe(versions: common_pb2.Versions) -> str:
    if not versions.python:
        return "not stated its versions"
    return f"Python {versions.python}, torch {versions.torch} and opmesh {versions.opmesh}"
