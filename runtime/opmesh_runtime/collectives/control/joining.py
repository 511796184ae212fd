"""How a process comes to know the members of a group that it joins."""

from __future__ import annotations

import functools
import threading
from typing import Any

from opmesh_protos.v1 import worker_pb2
from opmesh_protos.v1.collective_pb2 import CollectiveControl, Group
from opmesh_protos.v1.groups_pb2 import JoinRequest
from opmesh_runtime.base import threads
from opmesh_runtime.base.collective_errors import cut_off, spec_name
from opmesh_runtime.base.errors import AbortedError, OpmeshError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.control.process import Caller, LocalProcess, is_cut
from opmesh_runtime.transport.link import Link

#: How long a member waits for its parent's list of members, before it asks the coordinator again.
REJOIN_SECONDS = 3.0
# Of the lists that have come, and of those that are awaited.
_LISTS_KEPT, _MOST_AWAITED = 16, 1024


class MemberLists:
    """Joins groups, and gets a large one's members from the parent. No method blocks.

    The coordinator sends them to the leader alone, or n joins would cost it n lists of n.
    """

    def __init__(self, caller: Caller, process: LocalProcess) -> None:
        self._caller, self._rendezvous = caller, process.rendezvous
        self._lock = threading.Lock()  # Guards the field below.
        self._groups: dict[int, Promise[Group]] = {}  # The latest, by id.

    def join(self, request: JoinRequest) -> Promise[Group]:
        """To give up, fail the promise."""
        joined: Promise[Group] = Promise()
        asked: dict[int, Link | None] = {}  # By the group's id.

        def send() -> None:
            answer = self._rendezvous.join(request)
            joined.on_done(lambda _: answer.fail(AbortedError("The join has ended.")))
            answer.on_done(answered)

        def answered(answer: Promise[Group]) -> None:
            if answer.error is not None:
                joined.fail(answer.error)
            elif not (group := answer.result()).HasField("source"):
                joined.resolve(group)
            else:
                if group.id not in asked:
                    asked[group.id] = self._fetch(group, joined)
                again = functools.partial(send_if_slow, group)
                threads.spawn(again, "opmesh-relay", may_wait=True)

        def send_if_slow(head: Group) -> None:
            if joined.wait(REJOIN_SECONDS):
                return
            if (link := asked[head.id]) is not None and is_cut(link):
                name, own = spec_name(request.spec), request.member.endpoint.task
                self.get(head.id).fail(cut_off(name, own, head.source.task, on_loopback=False))
            else:
                send()  # The coordinator may have died before it answered the leader.

        send()
        return joined

    def get(self, id: int) -> Promise[Group]:
        """That group, once the `Namespace` has taken it in."""
        with self._lock:
            groups = self._groups
            for settled in [each for each in groups if groups[each].done][:-_LISTS_KEPT]:
                del groups[settled]
            group = groups.setdefault(id, Promise())
            old = groups.pop(next(iter(groups))) if len(groups) > _MOST_AWAITED else None
        if old is not None:
            old.fail(AbortedError("The group has ended before its members were known."))
        return group

    def _fetch(self, head: Group, joined: Promise[Group]) -> Link | None:
        """Those below this process wait for the same promise, and so hear of a failure too."""
        with self._lock:
            if head.id in self._groups and self._groups[head.id].error is not None:
                del self._groups[head.id]
        group = self.get(head.id)
        joined.follow(group, lambda whole: whole)
        if group.done:
            return None
        try:
            link = self._caller.link_to(head.source)
        except OpmeshError as error:
            group.fail(error)
            return None

        def fetched(reply: Promise[Any]) -> None:
            if reply.error is not None:
                group.fail(reply.error)
            elif not joined.resolve(whole := reply.result().message.collective.group):
                group.resolve(whole)  # Its own member has given up.

        item = worker_pb2.Item(collective_control=CollectiveControl(members_of=head.id))
        link.request(item).on_done(fetched)
        return link
