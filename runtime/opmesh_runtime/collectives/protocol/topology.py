"""Which processes of a group talk to which, so that none has to talk to all the others."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opmesh_protos.v1.collective_pb2 import Group
from opmesh_protos.v1.common_pb2 import Endpoint

#: How many children a process has at most.
FAN_OUT = 8
#: Up to this many processes each exchange data with all the others.
FEW = 8
# How many members of a group list the others in their reports.
_LISTERS = 16


class Place(NamedTuple):
    """Where one process is in its group's tree."""

    #: Its parent first, and the leader last. The leader has none.
    ancestors: list[Endpoint]
    children: list[Endpoint]
    #: How many members it and all the processes below it have.
    members: int


class Tree:
    """A group's processes in rank order, with the first at the root of each branch."""

    def __init__(self, group: Group) -> None:
        endpoints = [member.endpoint for member in group.members]
        counts = Counter(endpoint.incarnation for endpoint in endpoints)
        #: How many members each process has.
        self.counts = tuple(counts.values())
        #: The rank of each one's first member, and then the size of the group.
        self.starts = [0, *itertools.accumulate(self.counts)]
        self.processes = [endpoints[rank] for rank in self.starts[:-1]]
        #: By incarnation.
        self.index = {incarnation: index for index, incarnation in enumerate(counts)}
        self._one_context = group.private_keys

    def place(self, incarnation: int) -> Place | None:
        """None if the group is too small for a tree, or if that process is no member."""
        if len(self.processes) <= FAN_OUT + 1 or (index := self.index.get(incarnation)) is None:
            return None
        branch, ancestors = range(len(self.processes)), []
        while branch.start != index:
            ancestors.append(self.processes[branch.start])
            branch = next(each for each in branches(branch) if index in each)
        children = [self.processes[each.start] for each in branches(branch)]
        members = self.starts[branch.stop] - self.starts[branch.start]
        return Place(ancestors[::-1], children, members)

    def source(self, incarnation: int) -> Endpoint | None:
        """The process that gives that one the members. None if the coordinator does."""
        if (place := self.place(incarnation)) is None or not place.ancestors:
            return None
        # A client has no address, so only its own context can reach it.
        reachable = (each for each in place.ancestors if each.address or self._one_context)
        return next(reachable, self.processes[0])


def branches(tree: range) -> list[range]:
    """The ranges that hang from the first of a range."""
    below = len(tree) - 1
    starts = (tree.start + 1 + below * part // FAN_OUT for part in range(FAN_OUT + 1))
    return [range(*ends) for ends in itertools.pairwise(starts) if ends[0] < ends[1]]


def rounds(size: int) -> Iterator[tuple[int, int]]:
    """For each round of a scatter: how many ranks away the peers are, and how many blocks move."""
    while size > 1:
        skip = (size + 1) // 2
        yield skip, size - skip
        size = skip


def neighbours(rank: int, size: int) -> set[int]:
    """The ranks with which one exchanges data in those rounds."""
    return {(rank + sign * skip) % size for skip, _ in rounds(size) for sign in (1, -1)}


def lists_members(index: int, count: int) -> bool:
    """Whether that one of so many reports who the others are. All do, in a small group."""
    return index % -(-count // _LISTERS) == 0


def named_by(index: int, count: int) -> Sequence[int]:
    """The members whose loss that one looks out for, while their group forms.

    Whichever are lost, one that is left is next to one of them.
    """
    return range(count) if lists_members(index, count) else (index, (index + 1) % count)


def head_of(group: Group, members: int = 0) -> Group:
    """The group with only its first few members."""
    return Group(
        id=group.id, key=group.key, private_keys=group.private_keys, members=group.members[:members]
    )
