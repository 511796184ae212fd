"""A sparse embedding's weight, as a worker has it: a shape and a gradient, but no values."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F

from opmesh_runtime.base.errors import UnimplementedError
from opmesh_runtime.compat.dispatch import no_subclass_torch_function
from opmesh_runtime.compat.dynamo import untraced
from opmesh_runtime.compat.tensor import IS_PARAMETER, make_wrapper_subclass

aten = torch.ops.aten

#: Gives the rows of sorted ids, and takes `max_norm` and `norm_type` if there is a limit.
RowSource = Callable[[torch.Tensor, tuple[float, float] | None], torch.Tensor]

_LOOKUPS = {lookup: inspect.signature(lookup) for lookup in (F.embedding, F.embedding_bag)}
_ALIASES = (aten.detach.default, aten.alias.default, aten.view.default)
_FACTORIES: dict[Any, Any] = {
    aten.new_empty.default: torch.empty,
    aten.new_zeros.default: torch.zeros,
}


class SparseTable(torch.Tensor):
    """A weight with no values. A lookup fetches its rows, and runs on those alone."""

    _opmesh_hollow = True
    _source: RowSource

    @staticmethod
    def __new__(
        cls, shape: Any, dtype: torch.dtype, device: torch.device, source: RowSource
    ) -> SparseTable:
        table: SparseTable = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        table._source = source
        return table

    def __init__(self, *args: Any) -> None:
        pass

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a table on a parameter server: {self.dtype} {list(self.shape)}>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_subclass_torch_function():
            if func in _LOOKUPS:
                return _look_up(func, _LOOKUPS[func].bind(*args, **(kwargs or {})).arguments)
            if func is torch.Tensor.__getitem__ and _is_ids(args[1]):
                table, ids = args[0], torch.as_tensor(args[1], device=args[0].device)
                ids = ids.where(ids >= 0, ids + len(table))
                return _look_up(F.embedding, {"input": ids, "weight": table})
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        table = args[0]
        if func in _ALIASES and (len(args) == 1 or tuple(args[1]) == table.shape):
            return SparseTable(table.shape, table.dtype, table.device, table._source)
        if func in _FACTORIES:
            dtype = (kwargs or {}).get("dtype") or table.dtype
            return _FACTORIES[func](args[1], dtype=dtype, device=table.device)
        _refuse(str(func))

    def _opmesh_reduce(self, pickler: Any) -> NoReturn:
        _refuse("Sending it from a function")


setattr(SparseTable, IS_PARAMETER, True)


def _refuse(what: str) -> NoReturn:
    raise UnimplementedError(
        f"{what} needs the whole weight of a sparse embedding, which stays on its parameter "
        "server. A function can look up rows, with the module or with weight[ids]. For the whole, "
        "call om.fetch in the client, or make the embedding with sparse=False."
    )


def _is_ids(index: Any) -> bool:
    if isinstance(index, torch.Tensor):
        return index.dtype in (torch.int32, torch.int64)
    return type(index) is int or (type(index) is list and {*map(type, index)} == {int})


@untraced
def _look_up(lookup: Callable[..., Any], given: dict[str, Any]) -> Any:
    table, indices = given["weight"], given["input"]
    if not isinstance(table, SparseTable) or not _is_ids(indices):
        raise TypeError(f"An embedding takes indices of int32 or int64, not {indices.dtype}.")
    ids, places = indices.long().unique(return_inverse=True)
    if len(ids) and not 0 <= ids[0] <= ids[-1] < len(table):
        culprit = int(ids[0] if ids[0] < 0 else ids[-1])
        raise IndexError(f"index out of range: {culprit}, in a table of {len(table)} rows")
    padding = given.get("padding_idx")
    if padding is not None:
        found = (ids == padding % len(table)).nonzero()
        padding = int(found) if len(found) else None
    norm = given.get("max_norm")
    limit = None if norm is None else (norm, given.get("norm_type", 2.0))
    rows = _FetchRows.apply(table, ids, limit)  # type: ignore[no-untyped-call]
    local = {"input": places.to(indices.dtype), "weight": rows, "padding_idx": padding}
    return lookup(**(given | local))


class _FetchRows(torch.autograd.Function):
    """Fetches a table's rows, and gives the table a sparse gradient."""

    @staticmethod
    def forward(ctx: Any, table: SparseTable, ids: torch.Tensor, limit: Any) -> torch.Tensor:
        ctx.ids, ctx.shape = ids, table.shape
        return table._source(ids, limit).to(table.device, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        ids = ctx.ids
        if gradient.is_sparse:
            gradient = gradient.coalesce()
            ids, gradient = ids[gradient.indices()[0]], gradient.values()
        whole = torch.sparse_coo_tensor(
            ids[None], gradient, ctx.shape, check_invariants=False, device=gradient.device
        )
        return whole, None, None
