"""A formed group, as one process sees it."""

from __future__ import annotations

import itertools
from collections import Counter

from opmesh_protos.v1.collective_pb2 import Group
from opmesh_runtime.base import error_codec, naming
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.collectives.backends.board import SharedMemoryFastPath
from opmesh_runtime.collectives.control.kinds import RankLayout


class FormedGroup:
    __slots__ = (
        "confirmed",
        "error",
        "failed_keys",
        "fast_path",
        "group",
        "layout",
        "leader",
        "leads",
        "lost",
        "processes",
        "ranks",
    )

    def __init__(self, group: Group, incarnation: int) -> None:
        self.group = group
        #: By incarnation, in rank order.
        self.processes = {member.endpoint.incarnation: member.endpoint for member in group.members}
        self.leader = group.members[0].endpoint
        self.leads = self.leader.incarnation == incarnation
        #: Of this process's devices.
        self.ranks = {
            member.device: rank
            for rank, member in enumerate(group.members)
            if member.endpoint.incarnation == incarnation
        }
        counts = Counter(member.endpoint.incarnation for member in group.members)
        index = list(counts).index(incarnation)
        first = sum(itertools.islice(counts.values(), index))
        self.layout = RankLayout(tuple(counts.values()), index, first)
        # Any thread may set these three, and nothing clears them. Waiting members poll them.
        #: A task that was lost, and why.
        self.lost: tuple[str, str] | None = None
        #: Why the group broke, if this process heard of that before any loss.
        self.error: OpmeshError | None = None
        #: An instance has been agreed, so every member knows that the group has formed.
        self.confirmed = False
        #: That of the communicator which it last used, if each process has one member.
        self.fast_path: SharedMemoryFastPath | None = None
        #: Keys of failed instances. Only the leader knows how often each member has used them.
        self.failed_keys: set[int] = set()

    def fault(self, name: str) -> OpmeshError:
        """Once `error` or `lost` is set: the first of them, for what is called `name`."""
        if self.error is not None:
            return error_codec.fresh(self.error)
        assert self.lost is not None
        return naming.member_lost(name, *self.lost)
