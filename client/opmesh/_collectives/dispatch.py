"""Sends each member's part of a collective to its device: in a lane, or at once in a function.

A part is issued in an era. `abort` fails the present one, and `reset` begins the next.
"""

from __future__ import annotations

import contextlib
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from opmesh._execution.body import current_body
from opmesh._execution.exceptions import pickle_exception
from opmesh._session.ambient import (
    ambient,
    current_client,
    current_executor,
    executor_scope,
    home_name,
)
from opmesh._session.call_context import end_any_trial
from opmesh._session.client import Client, exception_for
from opmesh._session.executor import Executor
from opmesh._session.lane import Lane
from opmesh._session.peer import Handle, PeerDevice, Use
from opmesh._state import packed
from opmesh._tensor import moves, remote, scope
from opmesh._tensor.transfer import device_of
from opmesh_protos.v1 import collective_pb2, worker_pb2
from opmesh_protos.v1.collective_pb2 import CollectiveSpec
from opmesh_runtime.base import error_codec, errors
from opmesh_runtime.base.errors import OpmeshError, UnimplementedError
from opmesh_runtime.collectives.control.spec import result_shape, validate
from opmesh_runtime.tensors.meta import Meta, row_major

# Held while one call's parts are queued, so that two threads' calls stand in one order everywhere.
_order = threading.RLock()
_warned_of_nccl: weakref.WeakSet[Client] = weakref.WeakSet()


def issue(value: Any, spec: CollectiveSpec, is_source: Any = False) -> torch.Tensor:
    """One member's part, on the device that an op would run on.

    Where the call stands for several members, a packed `is_source` has a value for each.
    """
    end_any_trial()
    tensor = as_tensor(value)
    if ambient.parallel is not None:
        return _queue_packed(ambient.parallel.unpack(tensor), spec, is_source)
    active, body = scope.current_scope(), current_body.get()
    if isinstance(tensor, packed.PackedTensor) and not (active or body):
        return _queue_packed(tensor.components, spec, is_source)
    _check_dense(tensor)
    device = active.device() if active else None if body else moves.location(tensor)
    name = home_name() if device is None else device.name
    tensor, spec = remote.component(tensor, name), _for_member(spec, is_source, name)
    if device is None:
        return run_here(_bring(tensor, None), spec)
    with _member_call(device):
        return queue_all([_bring(tensor, device)], [spec])[0]


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, list | tuple) and any(isinstance(item, torch.Tensor) for item in value):
        return torch.stack([as_tensor(item) for item in value])
    with scope.entered(None):
        return torch.tensor(value, device="cpu")


def fetched(value: Any) -> Any:
    """A size, key or flag, which is fetched if it is a tensor on a device."""
    if not isinstance(value, remote.RemoteTensor):
        return value
    with scope.entered(None):
        return _bring(value, None)


def run_here(tensor: torch.Tensor, spec: CollectiveSpec) -> torch.Tensor:
    """Takes the part of the device on which plain tensors are, and waits for it."""
    client, device = current_client(), home_name()
    _prepare(client, [device], [spec])
    try:
        with scope.entered(None):
            plain = tensor.detach() if tensor.requires_grad else tensor
            return client.engine.collectives.run(device, spec, plain)
    except OpmeshError as error:
        raise _failed(error) from error.__cause__


def _queue_packed(
    tensors: Sequence[torch.Tensor], spec: CollectiveSpec, is_source: Any
) -> torch.Tensor:
    with scope.entered(None):
        names = [device_of(tensor) for tensor in tensors]
        results = queue_all(tensors, [_for_member(spec, is_source, name) for name in names])
        return packed.merge(names, results)  # type: ignore[no-any-return]


def queue_all(
    tensors: Sequence[torch.Tensor], specs: Sequence[CollectiveSpec]
) -> list[torch.Tensor]:
    """Issues one member's part on the device of each tensor, all as one item of the executor."""
    with scope.entered(None):
        handles = [_handle(tensor) for tensor in tensors]
    shapes = [result_shape(spec, h.meta.shape) for spec, h in zip(specs, handles, strict=True)]
    client = handles[0].device.peer.client
    _prepare(client, [handle.device.name for handle in handles], specs)
    executor = current_executor()
    with _order:
        lanes = executor._lanes_for(handle.device for handle in handles)
        results = list(map(_queue, lanes, handles, specs, shapes))
    if (body := current_body.get()) is not None and len(lanes) < specs[0].group_size:
        body.members = [(lane, at) for lane, at in body.members if at > lane.done]
        body.members += [(lane, lane.position) for lane in lanes]
    executor._issued(*lanes)
    return results


def _bring(tensor: torch.Tensor, device: PeerDevice | None) -> torch.Tensor:
    if moves.location(tensor) is device:
        return tensor
    with _reading_ahead(tensor):
        return moves.copy_value(tensor, device)


def _for_member(spec: CollectiveSpec, is_source: Any, device: str) -> CollectiveSpec:
    if is_source is False or not packed.select(is_source, device):
        return spec
    source = CollectiveSpec(is_source=True)
    source.MergeFrom(spec)
    return source


def _prepare(client: Client, devices: Sequence[str], specs: Sequence[CollectiveSpec]) -> None:
    era = _present_era()
    for device, spec in zip(devices, specs, strict=True):
        validate(spec, device)
        spec.era = era
        ignored = spec.implementation == "nccl" and ":GPU:" not in device
        if ignored and client not in _warned_of_nccl:
            _warned_of_nccl.add(client)
            warnings.warn(
                f'The hint implementation="nccl" is ignored on {device}, since NCCL needs GPUs.',
                RuntimeWarning,
                stacklevel=5,
            )
    client.wait_for_notices()


def _handle(tensor: torch.Tensor) -> Handle:
    _check_dense(tensor)
    if moves.location(tensor):
        return remote.handle_of(tensor)
    return moves.put(tensor, scope.resolve(home_name()))


def _queue(
    lane: Lane, handle: Handle, spec: CollectiveSpec, shape: tuple[int, ...]
) -> torch.Tensor:
    result = moves.new_handle(lane.device, Meta.get(handle.meta.dtype, shape, row_major(shape)))
    uses = [(handle, Use.READ)]
    lane.order(uses)
    message = worker_pb2.Collective(spec=spec, input=handle.id, output=result.id)
    lane.add(worker_pb2.Item(collective=message), [*uses, (result, Use.WRITE)])
    return remote.wrap(result)


def _check_dense(tensor: torch.Tensor) -> None:
    if tensor.layout is not torch.strided:
        raise UnimplementedError(f"Collectives take dense tensors, not {tensor.layout}.")


class _Stretch(NamedTuple):
    """A part of a lane that holds nothing but members' calls.

    A read of a member's arguments may pass those calls, which may be waiting for that member. They
    write only new tensors, so passing them changes no value. Nothing else is ever passed.
    """

    lane: Lane
    start: int
    end: int
    #: Makes the reads that pass them. It opens no lane until it has to.
    side: Executor


# Each executor's latest stretch on each device. No lock is needed: the thread that is using the
# executor replaces an entry whole, and a stale one only keeps a read from passing.
_stretches: weakref.WeakKeyDictionary[Executor, dict[str, _Stretch]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _member_call(device: PeerDevice) -> Iterator[None]:
    """A scope for queueing one member's call on that device, with the copy of its input."""
    executor = current_executor()
    lane = executor._open(device)
    start = lane.position
    yield
    stretches = _stretches.setdefault(executor, {})
    stretch = stretches.get(device.name)
    if stretch is None or stretch.lane is not lane:
        stretch = _Stretch(lane, start, start, Executor())
    first = stretch.start if stretch.end == start else start
    stretches[device.name] = stretch._replace(start=first, end=lane.position)


@contextlib.contextmanager
def _reading_ahead(value: object) -> Iterator[None]:
    """A scope for reading `value` ahead of the latest stretch, and for nothing else."""
    executor = current_executor()
    source = moves.location(value) if isinstance(value, torch.Tensor) else None
    stretch = (
        _stretches.get(executor, {}).get(source.name) if source and executor._streaming else None
    )
    if stretch is None or stretch.lane.device is not source or stretch.lane.position != stretch.end:
        yield
        return
    with executor_scope(stretch.side):
        stretch.side._lane(stretch.lane.device).follow([(stretch.lane, stretch.start)])
        yield


def abort(error: BaseException) -> None:
    """Fails this context's collectives with that exception, on every device, until `reset`.

    That covers those that are waiting, those that are queued, and later ones. Other work goes on.
    If they have been aborted already, the first exception stays.

    Example:
        >>> om.collective.abort(om.errors.UnavailableError("peer down"))
    """
    if not isinstance(error, BaseException):
        raise TypeError(
            f'abort takes an exception, such as om.errors.UnavailableError("peer down"), '
            f"not {error!r}."
        )
    if isinstance(error, errors.OpmeshError):
        message = error_codec.to_proto(error)
    else:
        aborted = errors.AbortedError(f"Collectives were aborted with {error!r}")
        message = error_codec.to_proto(aborted)
    if type(error).__module__ != errors.__name__:
        message.pickled_exception = pickle_exception(error)
    context, body = current_client().context, current_body.get()
    era = max(context.eras.state.current, body.era if body else 0)
    context.learn_eras(collective_pb2.Eras(current=era, aborted_below=era + 1, abort=message))


def reset() -> None:
    """Makes collectives work again, after an abort, a timeout or the loss of a member.

    Every group forms anew at its next use, so its key may stand for other devices. Tensors are
    kept. What was issued before still ends as it would have.
    """
    context, body = current_client().context, current_body.get()
    state = context.eras.state
    era = state.current + 1
    if body is not None:
        # Members whose functions each reset must all come to the same era.
        era = body.era = max(body.era + 1, state.current, state.aborted_below)
    context.learn_eras(collective_pb2.Eras(current=era))


def _present_era() -> int:
    """For a collective that is being issued. Raises the exception of an abort that is in force."""
    eras, body = current_client().context.eras, current_body.get()
    if body is None:
        era = eras.state.current
    else:
        if body.collective_failed:
            body.era, body.collective_failed = max(body.era, eras.state.current), False
        era = body.era
    if (error := eras.abort_of(era)) is not None:
        raise _failed(error)
    return era


def _failed(error: errors.OpmeshError) -> BaseException:
    """What to raise for a collective that its caller was waiting for.

    A function stays in the era of its call until then, and may go on in a later one afterwards.
    """
    if (body := current_body.get()) is not None:
        body.collective_failed = True
    return exception_for([error_codec.to_proto(error)])
