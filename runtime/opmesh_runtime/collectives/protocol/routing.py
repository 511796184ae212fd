"""Decides how an instance's data moves. The leader asks, so that all processes do the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from opmesh_protos.v1.collective_pb2 import Announcement


class DataPath(NamedTuple):
    """By default, through the hosts: in shared memory if all can use it, and else over Gloo."""

    #: Over Gloo in any case.
    ring: bool = False
    #: The data stays on GPUs. Each process combines its members on the GPU of one of these ranks,
    #: and those GPUs meet over NCCL.
    hubs: tuple[int, ...] = ()


_THROUGH_HOSTS = DataPath()


def choose_path(announcements: Sequence[Announcement]) -> DataPath:
    """Takes every member's, in rank order."""
    if any(announcement.ring for announcement in announcements):
        return DataPath(ring=True)
    if not all(announcement.gpu for announcement in announcements):
        return _THROUGH_HOSTS
    processes: dict[int, list[int]] = {}
    for rank, member in enumerate(announcements[0].group.members):
        processes.setdefault(member.endpoint.incarnation, []).append(rank)

    # NCCL refuses two ranks on one GPU. Those with the fewest GPUs to choose from choose first.
    hubs: dict[str, int] = {}
    for ranks in sorted(processes.values(), key=lambda r: len({announcements[n].gpu for n in r})):
        hub = next((rank for rank in ranks if announcements[rank].gpu not in hubs), None)
        if hub is None:
            return _THROUGH_HOSTS
        hubs[announcements[hub].gpu] = hub
    return DataPath(hubs=tuple(sorted(hubs.values())))
