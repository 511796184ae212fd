"""A server_def's device filters, once they have been checked."""

from __future__ import annotations

from collections.abc import Mapping

from opmesh_protos.v1 import coordinator_pb2

#: Parts of devices' names, by job or by task.
Filters = Mapping[str, tuple[str, ...]]


def filters_from_proto(filters: Mapping[str, coordinator_pb2.DeviceFilter]) -> Filters:
    return {owner: tuple(filters[owner].devices) for owner in sorted(filters)}


def filters_to_proto(filters: Filters) -> dict[str, coordinator_pb2.DeviceFilter]:
    return {owner: coordinator_pb2.DeviceFilter(devices=parts) for owner, parts in filters.items()}
