"""How errors name collectives and their members."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from opmesh_protos.v1 import common_pb2
from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import DeadlineExceededError, OpmeshError, UnavailableError

_KINDS: dict[int, str] = {
    number: name.removeprefix("KIND_").lower() for name, number in CollectiveSpec.Kind.items()
}
_MAX_LISTED = 8
MAX_LABEL = 200
ONE_THREAD_ADVICE = (
    "A thread that makes several members' calls must have streaming on, and should place all their "
    "inputs before the first call."
)
REISSUE_ADVICE = "The group still works: issue it again on every member."
_CONTINUE_ADVICE = "Go on with the devices that are up."
_RESET_ADVICE = "To use a broken group's key again, call om.collective.reset()."


def kind_name(kind: int) -> str:
    return _KINDS.get(kind, "collective")


def instance_name(kind: int, group_key: int, instance_key: int, private_keys: bool) -> str:
    """Like "all_reduce (group 20, instance 30)". Keys that opmesh picked mean nothing to a user."""
    if private_keys:
        return kind_name(kind)
    return f"{kind_name(kind)} (group {group_key}, instance {instance_key})"


def spec_name(spec: CollectiveSpec) -> str:
    return spec.label[:MAX_LABEL] or instance_name(
        spec.kind, spec.group_key, spec.instance_key, spec.private_keys
    )


def listing(names: Sequence[str]) -> str:
    """Like "a, b and c", and short enough for a gRPC status however large the group."""
    if len(names) > _MAX_LISTED:
        names = [*names[:_MAX_LISTED], f"{len(names) - _MAX_LISTED} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def who_said_what(statements: Iterable[tuple[str, str]]) -> str:
    """Lists (device, what it said), with the devices that said the same together."""
    speakers: dict[str, list[str]] = {}
    for device, said in statements:
        speakers.setdefault(said, []).append(device)
    return "; ".join(f"{listing(devices)} said {said}" for said, devices in speakers.items())


def has_not_issued(absent: Sequence[str]) -> str:
    """What a member has waited for, and what to do about it."""
    state = "is alive but has" if len(absent) == 1 else "are alive but have"
    return (
        f"for {listing(absent)}, which {state} not issued it. "
        f"Check that every member makes the same calls, or raise `timeout`. {ONE_THREAD_ADVICE}"
    )


def timed_out(name: str, seconds: float, awaited: str) -> DeadlineExceededError:
    return DeadlineExceededError(
        f"Collective has timed out during execution: {name} waited {seconds:g} s {awaited}"
    )


def member_lost(name: str, task: str, reason: str = "") -> UnavailableError:
    why = f" ({reason.splitlines()[0].rstrip('.')})" if reason else ""
    return UnavailableError(
        f"{name} cannot go on, because its member {task} was lost{why}. "
        f"{_CONTINUE_ADVICE} {_RESET_ADVICE}",
        task,
    )


def cut_off(name: str, own: str, task: str, on_loopback: bool) -> UnavailableError:
    advice = (
        "That listens on loopback, where no other host can reach it. Give it --listen 0.0.0.0:7471."
        if on_loopback
        else "Check that it is running, and the network between the two."
    )
    return UnavailableError(
        f"{name} cannot go on, because {own} cannot reach its member {task}. "
        f"{advice} {_RESET_ADVICE}",
        task,
    )


def without_advice(message: str) -> str:
    """Strips the advice from a loss, for a group that the user did not make and cannot mend."""
    return message.replace(f" {_CONTINUE_ADVICE}", "").replace(f" {_RESET_ADVICE}", "")


def with_prefix(error: OpmeshError, prefix: str) -> common_pb2.Error:
    message = error_codec.to_proto(error)
    message.message = prefix + message.message
    return message
