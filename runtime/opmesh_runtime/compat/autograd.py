"""The private parts of autograd: the nodes of a graph, and the entry to the engine."""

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
#: Whether the running backward pass adds to every leaf's `.grad`. It is False under
#: `autograd.grad` and `backward(inputs=...)`, which leave the other leaves alone.
backward_accumulates: Callable[[], bool] = torch.autograd._is_checkpoint_valid

#: The one function through which `backward()` and `torch.autograd.grad` enter the engine. It takes
#: the roots, their gradients, `retain_graph`, `create_graph` and `inputs`, and by keyword
#: `allow_unreachable` and `accumulate_grad`. Only `backward()` accumulates.
RunBackward = Callable[..., Any]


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


def wrap_engine_once(wrap: Callable[[RunBackward], RunBackward]) -> bool:
    """Puts `wrap(original)` in place of the entry to the engine. False if that is done."""
    autograd: Any = torch.autograd
    if hasattr(autograd._engine_run_backward, "_opmesh_wrapper"):
        return False
    autograd._engine_run_backward = wrapper = wrap(autograd._engine_run_backward)
    vars(wrapper)["_opmesh_wrapper"] = True
    return True
