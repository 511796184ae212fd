"""`om.collective.assign_group`."""

from __future__ import annotations

from typing import Any

from opmesh._collectives.options import integer
from opmesh_runtime.base.errors import InvalidArgumentError


def assign_group(group_assignment: Any, device_index: Any, base_key: Any = 1) -> tuple[int, int]:
    """The size and key of the group that a device belongs to.

    Args:
        group_assignment: A row of device indexes for each group, as lists, an array or a tensor.
        device_index: The caller's, which must be in exactly one row.
        base_key: The key of the first row. The others count up from it.

    Example:
        >>> om.collective.assign_group([[0, 1], [2, 3]], 2, base_key=10)
        (2, 11)
    """
    wanted, base = integer("device_index", device_index), integer("base_key", base_key)
    table = group_assignment.tolist() if hasattr(group_assignment, "tolist") else group_assignment
    try:
        rows = [[integer("A device index", index) for index in row] for row in table]
    except TypeError:
        raise InvalidArgumentError(
            f"group_assignment must be rows of integers, like [[0, 1], [2, 3]], not {table!r}."
        ) from None
    places = [number for number, row in enumerate(rows) for index in row if index == wanted]
    if len(places) != 1:
        problem = f"appears {len(places)} times" if places else "is not"
        raise InvalidArgumentError(
            f"Device index {wanted} {problem} in the group assignment {rows}. Put it there once."
        )
    return len(rows[places[0]]), base + places[0]
