"""`om.PerReplica`, a value with a part for each replica, and how the parts are made into one."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import numbers
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
import torch

from opmesh._tensor.transfer import fetch
from opmesh._training.protocol import structure
from opmesh._training.protocol.messages import Microbatching
from opmesh._training.protocol.structure import ROOT
from opmesh._training.replica.exact import means
from opmesh._training.replica.exact.means import Addends
from opmesh_runtime.base.errors import FailedPreconditionError, InvalidArgumentError
from opmesh_runtime.collectives.control.reduction import reduction_for
from opmesh_runtime.tensors.raw import to_tensor
from opmesh_runtime.tensors.trees import tree_leaves, tree_map


class ReplicaLayout(NamedTuple):
    """Where a strategy's replicas are, at one moment."""

    #: The devices of those that this process drives, in order.
    devices: tuple[str, ...]
    #: The rank of the first of those, and how many there are in all processes.
    first: int
    total: int


class Scattered(NamedTuple):
    """What a `PerReplica` gives to one run."""

    #: For each of `ReplicaLayout.devices`. A replica with no rows gets a borrowed one.
    values: Sequence[Any]
    #: If it is a batch, the rows of every replica, in all processes.
    rows: tuple[int, ...] | None = None
    #: They are those of the batch that it was computed from, so a run's own batch comes first.
    inherited: bool = False
    #: By path, the axis on which each part that has rows has them. None if nothing is known.
    axes: dict[str, int] | None = None


class ReplicaValue(NamedTuple):
    """One replica's part of a `PerReplica`, with its weight in a mean."""

    value: Any
    weight: float = 1.0
    #: It comes from a borrowed row or an empty share, and counts for nothing.
    void: bool = False
    #: Those of the share that it was computed from, if there was one.
    rows: int | None = None


class PerReplica(abc.ABC):
    """A value for each replica: a distributed batch, or what `strategy.run` returned.

    As an argument of `run`, it gives each replica its own. If the values are sequences or mappings,
    indexing or unpacking it gives a `PerReplica` of their items.
    """

    #: What a run that waits in the client holds on to because of it.
    _nbytes = 0
    #: The advice for one who takes it for a tensor.
    _instead = (
        'Use strategy.reduce(result, op="mean") for one value, or `.values` for each replica\'s.'
    )

    @property
    def values(self) -> list[Any]:
        """Waits, and returns the replicas' values in order.

        A run's result has none for a replica whose share of the batch was empty.
        """
        return self._values()

    def keys(self) -> list[Any]:
        """Waits, and returns the keys of the replicas' values, which must be mappings."""
        sample = self._sample()
        if not isinstance(sample, Mapping):
            raise TypeError(f"Each replica's value is a {type(sample).__name__}, not a mapping.")
        return list(sample)

    def __getitem__(self, key: Any) -> PerReplica:
        return _PerReplicaItem(self, key)

    def __iter__(self) -> Iterator[Any]:
        sample = self._sample()
        if isinstance(sample, Mapping):
            return iter(list(sample))
        if not isinstance(sample, list | tuple):
            raise TypeError(
                f"Each replica's value is a {type(sample).__name__}, which does not unpack. For "
                "the replicas' values, use `.values`."
            )
        return (self[index] for index in range(len(sample)))

    def _refuse(self, *operands: object) -> NoReturn:
        raise TypeError(f"A PerReplica is not one number. {self._instead}")

    __float__ = __int__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse

    def __format__(self, spec: str) -> str:
        return self._refuse() if spec else repr(self)

    if not TYPE_CHECKING:  # A type checker is to go on refusing unknown attributes.

        def __getattr__(self, name: str) -> Any:
            # Python also comes here when `values` raises a step's own AttributeError.
            if name.startswith("_") or hasattr(type(self), name):
                return object.__getattribute__(self, name)
            raise AttributeError(f"A PerReplica has no {name!r}. {self._instead}")

    @abc.abstractmethod
    def _parts(self) -> list[ReplicaValue]:
        """Those of the replicas that this process drives."""

    def _values(self) -> list[Any]:
        return [part.value for part in self._parts()]

    def _check_whole(self) -> None:  # noqa: B027
        """Raises if a replica's part has been lost."""

    def _parts_to_combine(self) -> list[ReplicaValue]:
        """For `reduce` and `gather`."""
        return self._parts()

    def _await(self) -> None:  # noqa: B027
        """Waits, if need be, so that `_scatter` does not have to wait for a run."""

    def _by_reference(self) -> bool:
        """Whether it hands out anything that the program may write."""
        return False

    def _next_microbatching(self) -> Microbatching | None:
        """How a run that is given it is to cut its shares. Each call is for a new run."""
        return None

    def _sample(self) -> Any:
        """Something with the structure of each value."""
        return self._parts()[0].value

    def _scatter(self, layout: ReplicaLayout) -> Scattered:
        """It is asked again for a replay, perhaps with another layout."""
        parts = self._parts()
        if len(parts) == len(layout.devices):
            return Scattered([part.value for part in parts])
        try:
            whole = join([part.value for part in parts if not part.void], torch.cat)
        except (InvalidArgumentError, RuntimeError, TypeError):
            raise FailedPreconditionError(
                f"This result has {len(parts)} values, but there are now {len(layout.devices)} "
                "replicas, and it has no rows to split again. Reduce it, and pass that instead."
            ) from None
        count = len(layout.devices)
        pieces = [lambda tensor, i=i: tensor.tensor_split(count)[i] for i in range(count)]
        return Scattered([tree_map(piece, whole) for piece in pieces])

    def _opmesh_fetch(self) -> list[Any]:
        return fetch(self.values)  # type: ignore[no-any-return]

    def _opmesh_reduce(self, pickler: Any) -> Any:
        if not getattr(pickler, "for_a_run", False):
            raise InvalidArgumentError(
                "A PerReplica reaches the replicas only as an argument of strategy.run, and cannot "
                "be captured or stored. Pass it as one, or use its `.values`."
            )
        return pickler.handle(self)


class _PerReplicaItem(PerReplica):
    def __init__(self, whole: PerReplica, key: Any) -> None:
        self._whole, self._key, self._nbytes = whole, key, whole._nbytes
        self._instead = whole._instead

    def __repr__(self) -> str:
        return f"{self._whole!r}[{self._key!r}]"

    def _parts(self) -> list[ReplicaValue]:
        return self._picked(self._whole._parts())

    def _parts_to_combine(self) -> list[ReplicaValue]:
        return self._picked(self._whole._parts_to_combine())

    def _values(self) -> list[Any]:
        return [value[self._key] for value in self._whole._values()]

    def _check_whole(self) -> None:
        self._whole._check_whole()

    def _picked(self, parts: list[ReplicaValue]) -> list[ReplicaValue]:
        return [part._replace(value=part.value[self._key]) for part in parts]

    def _await(self) -> None:
        self._whole._await()

    def _by_reference(self) -> bool:
        return self._whole._by_reference()

    def _next_microbatching(self) -> Microbatching | None:
        return self._whole._next_microbatching()

    def _sample(self) -> Any:
        return self._whole._sample()[self._key]

    def _scatter(self, layout: ReplicaLayout) -> Scattered:
        scattered = self._whole._scatter(layout)
        path = f"{ROOT}[{self._key!r}]"
        within = (pair for pair in (scattered.axes or {}).items() if pair[0].startswith(path))
        axes = scattered.axes and {ROOT + each.removeprefix(path): axis for each, axis in within}
        values = [value[self._key] for value in scattered.values]
        return scattered._replace(values=values, axes=axes)


def join(values: Sequence[Any], combine: Any) -> Any:
    """One structure like each of `values`, whose leaves are `combine` of the lists of theirs."""
    columns = list(map(tree_leaves, values))
    if len(set(map(len, columns))) != 1:
        raise InvalidArgumentError(
            "The replicas' values differ in structure, so they do not join. Return tensors, or "
            "read each replica's value from `.values`."
        )
    leaves = zip(*columns, strict=True)
    return tree_map(lambda _: combine(list(next(leaves))), values[0])


class _Mean:
    """Stands for a scalar of a result, of which the replica knows what it is a mean over."""

    def __init__(self, value: Any, addends: Addends) -> None:
        self.value, self.addends = value, addends


def with_means(value: Any, known: Mapping[int, Addends]) -> Any:
    """A result for `reduce` and `gather`. `known` is as `StepDone.means`."""
    indexes = itertools.count()

    def mark(leaf: Any) -> Any:
        addends = known.get(next(indexes))
        return leaf if addends is None else _Mean(leaf, addends)

    return tree_map(mark, value) if known else value


def reduce(parts: Sequence[ReplicaValue], op: str) -> Any:
    parts = _counted(parts)
    if op == "mean" and any(part.weight for part in parts):
        parts = [part for part in parts if part.weight]
    weights = [part.weight or 1.0 for part in parts]
    return join([part.value for part in parts], functools.partial(_reduce, op, weights))


def gather(parts: Sequence[ReplicaValue]) -> Any:
    parts = _counted(parts)
    values = [_with_rows_as_tensors(part.value, part.rows) for part in parts]
    if len({len(tree_leaves(value)) for value in values}) > 1:  # A length only happened to fit.
        values = [part.value for part in parts]
    return join(values, _gather)


def _with_rows_as_tensors(value: Any, rows: int | None) -> Any:
    """A list with numbers for each row, as `tolist` gives, is a column and not a structure."""
    fits = rows and type(value) is list and len(value) == rows
    # A loss and an accuracy are known to be different kinds of mean, and so are not two rows.
    if fits and len({tuple(map(_kind, tree_leaves(row))) for row in value}) == 1:
        plain = tree_map(_plain, value)
        if all(isinstance(leaf, numbers.Number) for leaf in tree_leaves(plain)):
            with contextlib.suppress(ValueError):  # Its rows differ in shape.
                return torch.from_numpy(np.array(plain))
    old = [child for _, child in structure.children(value) or ()]
    new = [_with_rows_as_tensors(child, rows) for child in old]
    return value if all(map(operator.is_, old, new)) else structure.rebuilt(value, new)


def _kind(leaf: Any) -> tuple[bool, ...]:
    return tuple(addend.sure for addend in leaf.addends) if isinstance(leaf, _Mean) else ()


def _plain(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, _Mean) else leaf


def _counted(parts: Sequence[ReplicaValue]) -> Sequence[ReplicaValue]:
    return [part for part in parts if not part.void] or parts


def _reduce(op: str, weights: list[float], leaves: list[Any]) -> Any:
    if all(leaf is None for leaf in leaves):
        return None
    tensors = _tensors(leaves, "reduce")
    if len({tensor.shape for tensor in tensors}) > 1:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise InvalidArgumentError(
            f"strategy.reduce needs one shape on every replica, but got {shapes}. Reduce over rows "
            "inside the function, or use strategy.gather."
        )
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    known = [leaf.addends if isinstance(leaf, _Mean) else () for leaf in leaves]
    if op == "mean" and means.alike(known):
        mean = means.combine([t.item() for t in tensors], known, weights)
        return torch.tensor(mean, dtype=dtype, device="cpu")
    if op == "mean":
        wide = torch.promote_types(dtype, torch.float64)
        total = sum(w * tensor.to(wide) for w, tensor in zip(weights, tensors, strict=True))
        exact = dtype.is_floating_point or dtype.is_complex
        return to_tensor(total / sum(weights)).to(dtype if exact else torch.get_default_dtype())
    reduction = reduction_for(op, torch.int64 if (dtype, op) == (torch.bool, "sum") else dtype)
    staged = [reduction.stage(tensor.to(dtype)) for tensor in tensors]
    return reduction.finish(reduction.fold(staged), len(staged))


def _gather(leaves: list[Any]) -> Any:
    if all(leaf is None for leaf in leaves):
        return None
    tensors = [torch.atleast_1d(tensor) for tensor in _tensors(leaves, "gather")]
    if len({tensor.shape[1:] for tensor in tensors}) > 1:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise InvalidArgumentError(
            f"strategy.gather joins on axis 0, and cannot join {shapes}. Pad them to one shape, "
            "or read each replica's value from `.values`."
        )
    return torch.cat(tensors)


def _tensors(leaves: list[Any], verb: str) -> list[torch.Tensor]:
    def tensor(leaf: Any) -> torch.Tensor:
        if isinstance(leaf := _plain(leaf), torch.Tensor):
            return fetch(leaf).to_dense()  # type: ignore[no-any-return]
        try:
            return to_tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)
        except (TypeError, ValueError, RuntimeError):
            raise InvalidArgumentError(
                f"strategy.{verb} takes tensors and numbers, not a {type(leaf).__name__}. "
                "For other results, use `.values`."
            ) from None

    return list(map(tensor, leaves))
