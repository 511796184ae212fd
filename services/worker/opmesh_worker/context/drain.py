"""Lets a client finish with its process on a worker, before the worker leaves.

The worker refuses nothing meanwhile. So whatever does not hear of the departure meets an ordinary
loss, and nothing has to tell a refusal from a failure.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable, Iterator

from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.base.promise import WAIT_SLICE, Promise
from opmesh_runtime.base.retry import Backoff
from opmesh_runtime.engine.engine import Engine
from opmesh_runtime.engine.link_handler import LinkHandler
from opmesh_runtime.transport.link import Link, PendingReply

# How long a caller whose stream has broken is given to dial again, in seconds.
_REDIAL_SECONDS = 5.0

#: Says whether a wait is over.
_Condition = Callable[[], bool]


def drain(engine: Engine, unary_calls: Iterable[Promise[None]], timeout: float) -> bool:
    """Says whether all was done in time. `unary_calls` are those that are running now."""
    backoff = Backoff(WAIT_SLICE / 5, timeout=timeout)

    def wait(conditions: Iterable[_Condition]) -> bool:
        return all(any(condition() for _ in backoff) for condition in list(conditions))

    # The second notice is answered after the replies before it have arrived. It also reaches the
    # links that were made meanwhile.
    return (
        wait(_give_notice(engine))
        and wait(_finish_work(engine))
        and wait(_settled(call) for call in unary_calls)
        and wait(_give_notice(engine))
    )


def _give_notice(engine: Engine) -> Iterator[_Condition]:
    for link, _ in _handlers(engine):
        if link.outbox.numbered:
            answer = link.request(worker_pb2.Item(leaving=worker_pb2.Leaving()))
            link.drain.declared = True  # Now no reply that shows it can overtake the notice.
            yield _unless_away(link, _settled(answer))
        else:  # The other end is no engine, and answers nothing.
            yield _unless_away(link, functools.partial(link.outbox.has_written, link.outbox.count))


def _finish_work(engine: Engine) -> Iterator[_Condition]:
    """Waits only for the work that has come so far, since a caller may go on for ever."""
    for link, handler in _handlers(engine):
        lanes: Promise[None] = Promise()
        handler.when_idle(functools.partial(lanes.resolve, None))
        yield _unless_away(link, _settled(lanes))
        for call in handler.calls():
            yield _unless_away(link, functools.partial(getattr, call, "answered"))


def _handlers(engine: Engine) -> list[tuple[Link, LinkHandler]]:
    return engine.context.links.with_handlers()


def _settled(promise: Promise[None] | PendingReply) -> _Condition:
    return lambda: promise.done


def _unless_away(link: Link, condition: _Condition) -> _Condition:
    return lambda: condition() or _is_away(link)


def _is_away(link: Link) -> bool:
    """A client that was killed keeps its link for its lease, and must not keep the worker.

    One that is only between two streams, as when it leaves the relay, must.
    """
    if link.error is not None:
        return True
    since = link.down_since or link.outbox.detached_since
    return since is not None and time.monotonic() > since + _REDIAL_SECONDS
