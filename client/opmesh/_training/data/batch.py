"""A global batch, which the client keeps so that it can be split again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from opmesh._session.ambient import home_name
from opmesh._tensor import moving, scope
from opmesh._training.controller.values import Deal, Part, PerReplica, Places
from opmesh._training.data.splitting import ByFunction, ByRows, Shares
from opmesh._training.protocol.rows import Columns, with_tensors
from opmesh._training.protocol.structure import map_leaves, snapshot
from opmesh_runtime.base.device_spec import host_of
from opmesh_runtime.base.errors import InvalidArgumentError, OpmeshError

Whole = ByRows | ByFunction


class InputValue(PerReplica):
    """A step's input. Its `.values` are made only when asked for, as a run does not need them."""

    _instead = (
        "Pass the batch to strategy.run, whose function gets the replica's share, already on its "
        "device. `.values` has each share."
    )

    def __init__(self, columns: Columns, places: Callable[[], Places], to_device: bool) -> None:
        self._columns, self._places, self._to_device = columns, places, to_device
        # Any thread may replace it.
        self._made: tuple[Places, list[Part]] | None = None

    def __repr__(self) -> str:
        return "<PerReplica of a batch>"

    def _parts(self) -> list[Part]:
        places, made = self._places(), self._made
        if made is None or made[0] != places:
            targets = [name if self._to_device else host_of(name) for name in places.devices]
            with scope.entered(None):
                made = self._made = (places, self._make_parts(places, targets))
        return made[1]

    def _parts_to_combine(self) -> list[Part]:
        """In input, a list of numbers has an entry for each row, and is no structure."""
        return [
            part._replace(value=with_tensors(part.value, self._columns)) for part in self._parts()
        ]

    def _make_parts(self, places: Places, targets: list[str]) -> list[Part]:
        raise NotImplementedError


class Batch(InputValue):
    """All the replicas share it."""

    def __init__(self, whole: Whole, places: Callable[[], Places], to_device: bool) -> None:
        super().__init__(whole.columns, places, to_device)
        self._whole, self._nbytes = whole, whole.nbytes

    def __repr__(self) -> str:
        if isinstance(self._whole, ByRows) and self._whole.rows is not None:
            return f"<PerReplica of a batch of {self._whole.rows} rows>"
        return super().__repr__()

    def _sample(self) -> Any:
        return self._whole.spare(1 if isinstance(self._whole, ByRows) else self._places().total)

    def _make_parts(self, places: Places, targets: list[str]) -> list[Part]:
        values, rows, _ = self._shares(places)
        weights = rows[places.first :] if rows else [1] * len(targets)
        return [
            Part(copy_to(value, target), weight, not weight)
            for value, target, weight in zip(values, targets, weights, strict=False)
        ]

    def _deal(self, places: Places) -> Deal:
        try:
            values, rows, axes = self._shares(places)
        except OpmeshError:
            raise
        except Exception as error:
            raise InvalidArgumentError(
                f"The batch could not be split among {places.total} replicas: {error!r}"
            ) from error
        if rows is not None and not all(rows):
            spare = self._spare(places)
            own = zip(values, rows[places.first :], strict=False)
            values = [value if count else spare for value, count in own]
        return Deal(values, rows, axes=dict.fromkeys(self._columns, 0) if axes is None else axes)

    def _shares(self, places: Places) -> Shares:
        """The values of this process's replicas, and the rows of all."""
        values, rows, axes = self._whole.shares(places.total)
        return Shares(values[places.first : places.first + len(places.devices)], rows, axes)

    def _spare(self, places: Places) -> Any:
        return self._whole.spare(places.total)


class Shard(Batch):
    """One process's part of a batch. The replicas of several processes never change."""

    def __init__(
        self, whole: Whole, rows: tuple[int, ...], places: Callable[[], Places], to_device: bool
    ) -> None:
        """If `rows` gives this process none, `whole` is only there to borrow from."""
        super().__init__(whole, places, to_device)
        self._rows = rows

    def _sample(self) -> Any:
        return self._spare(self._places())

    def _shares(self, places: Places) -> Shares:
        count = len(places.devices)
        if any(self._rows[places.first : places.first + count]):
            return self._whole.shares(count)._replace(rows=self._rows)
        return Shares([self._whole.nothing()] * count, self._rows)

    def _spare(self, places: Places) -> Any:
        return self._whole.spare(len(places.devices))


def copy_to(value: Any, name: str) -> Any:
    """A copy whose tensors are on that device."""
    device = None if name == home_name() else scope.resolve(name)

    def leaf_there(leaf: Any) -> Any:
        return moving.copy_value(leaf, device) if isinstance(leaf, torch.Tensor) else snapshot(leaf)

    return map_leaves(value, leaf_there)
