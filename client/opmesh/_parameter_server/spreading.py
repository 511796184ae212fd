"""Chooses the server of each of a bundle's tensors."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from opmesh._parameter_server.blueprint import Drawing, Slot


def spread(drawing: Drawing, loads: dict[str, int]) -> list[Any]:
    """Its contents, with a server in each slot: the largest first, each to the emptiest."""
    contents, loads = list(drawing.contents), dict(loads)
    slots = {id(drawing.items[i]): i for i, each in enumerate(contents) if isinstance(each, Slot)}
    groups = [{index} for index in slots.values()]
    for optimizer in drawing.optimizers:
        if not _treats_parameters_apart(optimizer):
            parameters = (id(p) for group in optimizer.param_groups for p in group["params"])
            its = {slots[key] for key in parameters if key in slots}
            joined = its.union(*(group for group in groups if group & its))
            groups = [joined, *(group for group in groups if not group & its)]
    sized = [(sum(contents[index].nbytes for index in group), group) for group in groups]
    for size, group in sorted(sized, key=lambda each: -each[0]):
        server = min(loads, key=loads.__getitem__)
        loads[server] += size
        for index in group:
            contents[index] = contents[index]._replace(server=server)
    return contents


def _treats_parameters_apart(optimizer: Optimizer) -> bool:
    """Any but PyTorch's own may compute a statistic over all of them, such as a global norm."""
    return type(optimizer).__module__.startswith("torch.optim.")
