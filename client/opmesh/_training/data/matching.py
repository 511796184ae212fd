"""Has the processes of a multi-worker script read the same batches, and checks that they do."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from opmesh._tensor.remote import RemoteTensor
from opmesh._training.data import ordering
from opmesh._training.data.distributed import Exchange
from opmesh._training.protocol import structure
from opmesh._training.protocol.layout import ROOT
from opmesh_runtime.base.errors import FailedPreconditionError
from opmesh_runtime.tensors.raw import as_bytes


@contextlib.contextmanager
def chiefs_generators(exchange: Exchange, chief: bool, beginning: Any = None) -> Iterator[None]:
    """A scope with the chief's global generators. A loader that is `beginning` gets its own too."""
    ours = ordering.global_states()
    own = {} if beginning is None else ordering.own_generators(beginning)
    theirs = exchange(ours | own if chief else None)[0]
    if beginning is not None:
        ordering.set_own_generators(beginning, theirs)
    # One that is as the chief's stays so, by making the same draws.
    differing = [name for name in ours if ours[name] != theirs[name]]
    ordering.set_globals({name: theirs[name] for name in differing})
    try:
        yield
    finally:
        ordering.set_globals({name: ours[name] for name in differing})


def check(exchange: Exchange, batch: Any, ended: bool, drawing: bool) -> bool:
    """Raises in all processes if their batches differ. Returns whether any loader is `drawing`."""
    answers = exchange((None if ended else _checksums(batch), drawing))
    chiefs = answers[0][0]
    for process, (own, _) in enumerate(answers):
        if own == chiefs:
            continue
        if own is None or chiefs is None:
            how = f"that of process {0 if chiefs is None else process} has ended first"
        else:
            path = next(p for p in (*chiefs, *own) if own.get(p) != chiefs.get(p))
            how = f"{path} differs between processes 0 and {process}"
        raise FailedPreconditionError(
            f"Every process must give `distribute` the same batches, but {how}. If each has data "
            "of its own, as with a DistributedSampler, pass already_sharded=True. Otherwise use "
            "one seed in all, for whatever makes, splits or augments the data."
        )
    return any(drawing for _, drawing in answers)


def _checksums(batch: Any) -> dict[str, int]:
    return {
        ROOT + step: _checksum(item) for step, item in structure.children(batch) or [("", batch)]
    }


def _checksum(value: Any) -> int:
    """Of its data, and not of what may differ among processes, such as an address."""
    if (items := structure.children(value)) is not None:
        summary: Any = sorted((step, _checksum(item)) for step, item in items)
    elif isinstance(value, torch.Tensor):
        if isinstance(value, RemoteTensor) or value.is_quantized or not value.numel():
            return zlib.crc32(repr(value.shape).encode())
        dense = value if value.layout is torch.strided else value.to_sparse().coalesce().values()
        return zlib.crc32(as_bytes(dense.cpu()).numpy().data)
    elif isinstance(value, np.ndarray):
        return _checksum(value.tolist()) if value.dtype.hasobject else zlib.crc32(value.tobytes())
    elif structure.is_list(value):
        summary = list(map(_name, value))
    elif isinstance(value, structure.SCALARS):
        summary = _name(value)
    else:
        attributes = getattr(value, "__dict__", {}).values()
        summary = [_checksum(each) for each in attributes if structure.is_array(each)]
    return zlib.crc32(repr(summary).encode())


def _name(scalar: Any) -> Any:
    """Hosts may keep one file in different folders."""
    if isinstance(scalar, PurePath) or (isinstance(scalar, str) and scalar.startswith("/")):
        return PurePath(scalar).name
    return scalar
