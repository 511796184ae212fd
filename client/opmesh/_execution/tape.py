"""What a device keeps of a call for its backward pass."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

from opmesh._execution.turns import turns
from opmesh._serialization import hooks
from opmesh._tensor import moving


class Tape:
    def __init__(
        self,
        inputs: list[torch.Tensor],
        outputs: list[torch.Tensor],
        locks: dict[int, threading.Lock],
        callers_hooks: list[tuple[Any, list[int]]],
    ) -> None:
        """`locks` are the turns of the objects that the call was given by reference."""
        self.inputs = inputs
        self.outputs = outputs
        self._turns, self._callers_hooks = locks, callers_hooks

    def backward(
        self, seeds: Sequence[torch.Tensor | None], accumulate: bool
    ) -> Sequence[torch.Tensor | None]:
        """The inputs' gradients. The graph stays, and goes when the caller drops the result.

        With `accumulate` it also adds to the `.grad` of the objects' own parameters, which the
        caller's autograd cannot see.
        """
        pairs = [(o, s) for o, s in zip(self.outputs, seeds, strict=True) if s is not None]
        outputs = [output for output, _ in pairs]
        with turns(self._turns), hooks.left_out(self._callers_hooks):
            own = _other_leaves(outputs, self.inputs) if accumulate and self._turns else []
            if not (own or self.inputs):
                return []
            gradients = torch.autograd.grad(
                outputs,
                [*self.inputs, *own],
                [_beside(output, seed) for output, seed in pairs],
                retain_graph=True,
                allow_unused=True,
            )
            # One may be kept as a `.grad` and added to, by someone who cannot see what shares it.
            copies = [None if gradient is None else gradient.clone() for gradient in gradients]
            for leaf, gradient in zip(own, copies[len(self.inputs) :], strict=True):
                if gradient is not None:
                    leaf.grad = gradient if leaf.grad is None else leaf.grad + gradient
                    for hook in list((leaf._post_accumulate_grad_hooks or {}).values()):
                        hook(leaf)
        return copies[: len(self.inputs)]


def _beside(output: torch.Tensor, seed: torch.Tensor) -> torch.Tensor:
    return moving.bring(seed, moving.location(output)).to(output.device)


def _other_leaves(outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Those that the outputs' graph reaches."""
    known = set(map(id, inputs))
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen, leaves = {None}, []
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, torch.Tensor) and id(leaf) not in known:
                leaves.append(leaf)
    return leaves
