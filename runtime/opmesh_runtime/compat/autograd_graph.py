"""The private parts of the nodes of an autograd graph, which show how a loss was computed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

#: The `shape`, `dtype` and `is_nested_tensor` of each result of the node's forward op.
output_metadata: Callable[[Any], Sequence[Any]] = attrgetter("_input_metadata")
#: A number that is higher for a node that its thread made later.
sequence_number: Callable[[Any], int] = methodcaller("_sequence_nr")
#: What a mean of `nll_loss` or `cross_entropy` was divided by.
nll_total_weight: Callable[[Any], torch.Tensor] = attrgetter("_saved_total_weight")

#: The attribute in which the node of one of PyTorch's losses has its reduction, and two values.
SAVED_REDUCTION = "_saved_reduction"
REDUCTION_MEAN, REDUCTION_SUM = 1, 2

#: A scope for a tuple of tensors, after which autograd takes none of them to have been written.
preserve_versions = torch.autograd.grad_mode._unsafe_preserve_version_counter


def is_opaque(node: Any) -> bool:
    """Whether calling the node would run Python code: a custom function, or a checkpoint's hook.

    PyTorch 2.9 does not show the hooks of a saved tensor, so there only a custom function counts.
    """
    kind: type = type(node)
    saved = (getattr(node, name) for name in _saved_names(kind))
    hooked = (getattr(each, "unpack_hook", None) for each in saved)
    return isinstance(node, BackwardCFunction) or any(hook is not None for hook in hooked)


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    custom = issubclass(kind, BackwardCFunction)
    return [] if custom else [name for name in dir(kind) if name.startswith("_raw_saved_")]
