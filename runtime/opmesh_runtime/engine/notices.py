"""The items that need no lane: each tells the context something, on the link's reader."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.engine import moves
from opmesh_runtime.engine.inbox import Content
from opmesh_runtime.tensors.parcel import Parcel
from opmesh_runtime.transport.departure import TOLD_TO_STOP, lost_error
from opmesh_runtime.transport.link import Link

if TYPE_CHECKING:
    from opmesh_runtime.engine.context import Context


def refuse(link: Link, item: worker_pb2.Item, error: OpmeshError) -> None:
    link.reply(item.request, worker_pb2.Reply(error=error_codec.to_proto(error)))


def _retain(context: Context, link: Link, item: worker_pb2.Item) -> None:
    for id in item.retain.ids:
        context.table.retain(id)
    link.reply(item.request)


def _delivery(context: Context, link: Link, item: worker_pb2.Item) -> None:
    delivery = item.delivery
    kind = delivery.WhichOneof("kind")
    content: Content = delivery.error if kind == "error" else None
    if kind == "tensor":
        content = moves.decode(delivery.tensor, link)
    elif kind == "parcel":
        content = Parcel.decode(delivery.parcel, link.transfers.claim)
    context.inbox.deliver(delivery.key, content, delivery.only_if_awaited)
    link.reply(item.request)


def _reported(context: Context, link: Link, item: worker_pb2.Item) -> None:
    context.report(item.reported.failures)
    link.reply(item.request)


def _leaving(context: Context, link: Link, item: worker_pb2.Item) -> None:
    link.drain.announced.fail(lost_error(link.peer.task, TOLD_TO_STOP))
    link.drain.after_holds(functools.partial(link.reply, item.request))


def _seed(context: Context, link: Link, item: worker_pb2.Item) -> None:
    context.apply_seed(item.seed)
    link.reply(item.request)


def _eras(context: Context, link: Link, item: worker_pb2.Item) -> None:
    context.learn_eras(item.eras, link)
    link.reply(item.request)


def _trace(context: Context, link: Link, item: worker_pb2.Item) -> None:
    reply = functools.partial(link.reply, item.request)
    context.tracing.handle(item.trace, lambda done: reply(worker_pb2.Reply(trace=done)))


def _collective_control(context: Context, link: Link, item: worker_pb2.Item) -> None:
    def answer(done: Promise[Any]) -> None:
        if done.error is not None:
            refuse(link, item, done.error)
        else:
            link.reply(item.request, worker_pb2.Reply(collective=done.value))

    context.engine.collectives.handle(context, item.collective_control).on_done(answer)


BY_KIND = {
    "retain": _retain,
    "delivery": _delivery,
    "reported": _reported,
    "leaving": _leaving,
    "seed": _seed,
    "eras": _eras,
    "trace": _trace,
    "collective_control": _collective_control,
}
