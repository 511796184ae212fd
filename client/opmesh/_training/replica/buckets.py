"""Sums one backward pass's gradients, in buckets that leave while it still runs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from opmesh._training.replica.replica_group import ALL_REDUCE, ReplicaGroup
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.control.reduction import donate
from opmesh_runtime.compat.tensor import get_grad, set_grad

# Large enough that agreeing on a bucket costs little beside moving it.
BUCKET_BYTES = 16 << 20

Parameter = torch.Tensor


class BucketPlan:
    """Which parameters travel together. It is the same on every replica."""

    def __init__(self, parameters: Sequence[Parameter], sparse: set[int]) -> None:
        """`sparse` has the ids of those whose gradients are expected to be."""
        self.parameters = list(parameters)
        self.buckets: list[list[Parameter]] = []
        self.bucket_of: dict[int, int] = {}
        filling: dict[tuple[torch.dtype, torch.device], tuple[int, int]] = {}
        # Gradients come in about the reverse of the order in which layers were defined.
        for parameter in reversed(parameters):
            if id(parameter) in sparse:
                continue
            kind = (parameter.dtype, parameter.device)
            index, size = filling.get(kind, (0, BUCKET_BYTES))
            if size >= BUCKET_BYTES:
                index, size = len(self.buckets), 0
                self.buckets.append([])
            self.buckets[index].append(parameter)
            self.bucket_of[id(parameter)] = index
            filling[kind] = (index, size + parameter.nbytes)
        self.sizes = [[parameter.numel() for parameter in bucket] for bucket in self.buckets]
        self.shapes = [[parameter.shape for parameter in bucket] for bucket in self.buckets]
        #: The flags of a pass that has given every parameter a gradient, in time for its bucket.
        self.usual_flags = [True, True, False, False] * len(self.parameters)


class BucketReducer:
    """Sums one pass's gradients.

    Each replica launches every bucket, in order, whichever parameters its own pass has reached. The
    last bucket also carries four flags for each parameter, from `_flags`.
    """

    def __init__(self, plan: BucketPlan, group: ReplicaGroup, touched: set[int]) -> None:
        """`touched` has the ids of the parameters that this replica has added gradient to.

        The gradient of any other is the same on every replica, and only the first gives it.
        """
        self._plan, self._group, self._touched = plan, group, touched
        self._missing = [len(bucket) for bucket in plan.buckets]
        #: Whether any bucket can leave before the end. If not, `reached` is of no use.
        #: On a lazy device none does, since each that left would cut the backward pass's graph.
        self.overlaps = len(plan.buckets) > 1 and not group.device.lazy
        # The pass's own collectives come at other moments on other replicas.
        self._first_place = group.reserve(max(len(plan.buckets) - 1, 0))
        self._reached: set[int] = set()
        self._launched: list[Promise[torch.Tensor]] = []
        self._bucketed: set[int] = set()  # Those whose gradients it has put in buckets.

    def reached(self, parameter: Parameter) -> None:
        index = self._plan.bucket_of.get(key := id(parameter))
        if index is not None and index >= len(self._launched) and key not in self._reached:
            self._reached.add(key)
            self._missing[index] -= 1
            while (turn := len(self._launched)) < len(self._missing) - 1:
                if self._missing[turn]:
                    break
                self._launch(self._fill(self._plan.buckets[turn]))

    def finish(self) -> list[Parameter]:
        """Returns the parameters that any replica has added gradient to."""
        plan, lazy = self._plan, self._group.device.lazy
        *early, tail = plan.buckets or [[]]
        # On a lazy device one graph makes them all, since all are recorded before one is read.
        flats = map(self._fill, early[len(self._launched) :])
        waiting = list(flats) if lazy else []
        for flat in flats:
            self._launch(flat)
        pieces = self._take_all(tail)
        taken = len(self._bucketed) == len(plan.parameters) and self._bucketed <= self._touched
        if taken and not any(map(is_not, map(get_grad, plan.parameters), repeat(None))):
            own_flags = plan.usual_flags
        else:
            own_flags = [flag for parameter in plan.parameters for flag in self._flags(parameter)]
        last = torch.cat([*pieces, (tail or plan.parameters)[0].new_tensor(own_flags)])
        del pieces
        totals = [
            self._group.run(ALL_REDUCE, donate(flat), place=place)
            for place, flat in enumerate(waiting, self._first_place)
        ]
        totals.append(self._group.run(ALL_REDUCE, donate(last)))
        totals[:0] = [bucket.result() for bucket in self._launched]
        total = totals[-1].cpu() if lazy else totals[-1]  # Or reading the flags would take a graph.
        found = list(map(bool, total[total.numel() - len(own_flags) :].tolist()))
        if (
            found == plan.usual_flags
            and not lazy
            and all(map(Tensor.is_contiguous, plan.parameters))
        ):
            for bucket, sizes, shapes, flat in zip(
                plan.buckets, plan.sizes, plan.shapes, totals, strict=True
            ):
                pieces = list(flat.split_with_sizes([*sizes, flat.numel() - sum(sizes)]))
                views = map(Tensor.detach, map(Tensor.view, pieces, shapes))
                list(map(set_grad, bucket, views))
            return plan.parameters
        flags = [found[start : start + 4] for start in range(0, len(found), 4)]
        summed: dict[int, torch.Tensor] = {}
        for bucket, sizes, flat in zip(plan.buckets, plan.sizes, totals, strict=False):
            summed.update(zip(map(id, bucket), flat[: sum(sizes)].split(sizes), strict=True))
        used = []
        for parameter, (new, bucketed, dense, sparse) in zip(plan.parameters, flags, strict=True):
            if new:
                used.append(parameter)
                values = summed[id(parameter)] if bucketed else None
                # A lazy device would make the whole bucket again for each write to a view.
                values = values.clone() if lazy and values is not None else values
                parameter.grad = self._complete(parameter, values, dense, sparse)
        return used

    def _complete(
        self, parameter: Parameter, values: torch.Tensor | None, dense: bool, sparse: bool
    ) -> torch.Tensor:
        """Adds what no bucket has had: a sparse gradient, or one that came too late for its own."""
        own = self._rest(parameter)
        if not (dense or sparse):
            assert values is not None
            return _like(parameter, values)
        if values is None and not dense:
            return self._sum_sparse(parameter, own)
        rest = torch.zeros_like(parameter) if own is None else own.to_dense()
        rest = self._group.run(ALL_REDUCE, rest).view(-1)
        return _like(parameter, rest if values is None else values + rest)

    def _flags(self, parameter: Parameter) -> tuple[bool, bool, bool, bool]:
        """Whether it has new gradient, has put some in a bucket, and has more, dense or sparse."""
        key, rest = id(parameter), self._rest(parameter)
        bucketed = key in self._bucketed
        new = key in self._touched and (bucketed or rest is not None)
        sparse = rest is not None and rest.is_sparse
        return new, bucketed, rest is not None and not sparse, sparse

    def _rest(self, parameter: Parameter) -> torch.Tensor | None:
        """What this replica has yet to give."""
        key = id(parameter)
        gives = key in self._touched or (self._group.rank == 0 and key not in self._bucketed)
        return parameter.grad if gives else None

    def _take(self, parameter: Parameter) -> torch.Tensor:
        """Its part of a bucket. A new gradient is let go of, so that it is never held twice."""
        gradient = self._rest(parameter)
        if gradient is None or gradient.is_sparse:
            return parameter.new_zeros(()).expand(parameter.numel())
        self._bucketed.add(id(parameter))
        if id(parameter) in self._touched:
            parameter.grad = None
        return gradient.reshape(-1)

    def _fill(self, bucket: Sequence[Parameter]) -> torch.Tensor:
        return torch.cat(self._take_all(bucket))

    def _take_all(self, bucket: Sequence[Parameter]) -> list[torch.Tensor]:
        """Like `_take` for each, but with no loop in Python where all have new, dense gradients."""
        keys = list(map(id, bucket))
        gradients: list[Any] = list(map(get_grad, bucket))
        usual = self._touched.issuperset(keys) and {*map(type, gradients)} == {Tensor}
        if not usual or any(map(attrgetter("is_sparse"), gradients)):
            del gradients
            return list(map(self._take, bucket))
        self._bucketed.update(keys)
        list(map(set_grad, bucket, repeat(None)))
        return list(map(Tensor.flatten, gradients))

    def _launch(self, flat: torch.Tensor) -> None:
        place = self._first_place + len(self._launched)
        self._launched.append(self._group.start(place, donate(flat)))

    def _sum_sparse(self, parameter: Parameter, gradient: torch.Tensor | None) -> torch.Tensor:
        """Only the rows in use travel."""
        group = self._group
        if gradient is None:
            rows = parameter.new_empty((0, 1), dtype=torch.int64)
            values = parameter.new_empty((0, *parameter.shape[1:]))
        else:
            if gradient.sparse_dim() != 1:
                gradient = gradient.to_dense().to_sparse(1)
            gradient = gradient.coalesce()
            rows, values = gradient.indices().T, gradient.values()
        rows, values = torch.cat(group.gather_uneven(rows)), torch.cat(group.gather_uneven(values))
        return torch.sparse_coo_tensor(
            rows.T, values, parameter.shape, check_invariants=False, device=values.device
        ).coalesce()


def _like(parameter: Parameter, values: torch.Tensor) -> torch.Tensor:
    """With the parameter's strides, as optimizers expect."""
    values = values.view(parameter.shape)
    return (
        values.detach() if parameter.is_contiguous() else torch.empty_like(parameter).copy_(values)
    )
