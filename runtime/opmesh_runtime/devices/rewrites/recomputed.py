"""The CPU's fused attention and LSTM, as whichever kernels a device would pick for itself.

Each backward op runs its forward op again, since no other device saves what the CPU's would.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The second result is for the backward op, which does without it. NaN shows any other use."""
    if dropout_p:
        raise RuntimeError("this kernel has no dropout; call scaled_dot_product_attention")
    dtype = torch.promote_types(query.dtype, torch.float32)
    logsumexp = query.new_full(query.shape[:-1], math.nan, dtype=dtype)
    return _attend(query, key, value, is_causal, attn_mask, scale), logsumexp


def attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    return _gradients(
        lambda q, k, v: [_attend(q, k, v, is_causal, attn_mask, scale)],
        [query, key, value],
        [grad_out],
    )


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> Tensor:
    dtype = query.dtype
    if query.shape[1] != key.shape[1]:
        # With `enable_gqa`, CUDA would not use its memory-efficient kernel.
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    if mask is not None:
        # Only the CPU takes a float32 mask beside narrower inputs, or a mask with `is_causal`.
        query, key, value = (tensor.to(mask.dtype) for tensor in (query, key, value))
        if causal:
            later = mask.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).triu(1)
            mask, causal = torch.where(later, -math.inf, mask), False
    result = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale)
    return result.to(dtype)


def lstm(
    input: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor,
    b_hh: Tensor,
    h: Tensor,
    c: Tensor,
    reverse: bool,
    batch_sizes: Sequence[int],
    mode: int,
    hidden_size: int,
    num_layers: int,
    has_biases: bool,
    bidirectional: bool,
    batch_first: bool,
    train: bool,
) -> tuple[Tensor, ...]:
    """One direction of one layer of oneDNN's LSTM, with time as its first axis.

    The last result is oneDNN's workspace, which the backward op does without.
    """
    biases = _biases(w_ih, b_ih, b_hh, has_biases)
    results = _layer(input, w_ih, w_hh, *biases, h, c, reverse=reverse, train=False)
    return *results, input.new_empty(0, dtype=torch.uint8)


def lstm_backward(
    input: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor,
    b_hh: Tensor,
    h: Tensor,
    c: Tensor,
    output: Tensor,
    last_h: Tensor,
    last_c: Tensor,
    grad_output: Tensor | None,
    grad_h: Tensor | None,
    grad_c: Tensor | None,
    reverse: bool,
    mode: int,
    hidden_size: int,
    num_layers: int,
    has_biases: bool,
    train: bool,
    bidirectional: bool,
    batch_sizes: Sequence[int],
    batch_first: bool,
    workspace: Tensor | None,
) -> tuple[Tensor | None, ...]:
    seeds = [grad_output, grad_h, grad_c]
    if all(seed is None for seed in seeds):
        return (None,) * 7
    # cuDNN keeps what its backward pass needs only in training.
    layer = functools.partial(_layer, reverse=reverse, train=True)
    inputs = [input, w_ih, w_hh, *_biases(w_ih, b_ih, b_hh, has_biases), h, c]
    return _gradients(layer, inputs, seeds)


def _biases(w_ih: Tensor, b_ih: Tensor, b_hh: Tensor, has_biases: bool) -> tuple[Tensor, Tensor]:
    """Without biases, PyTorch passes placeholders of other shapes."""
    if has_biases:
        return b_ih, b_hh
    return w_ih.new_zeros(len(w_ih)), w_ih.new_zeros(len(w_ih))


def _layer(*tensors: Tensor, reverse: bool, train: bool) -> tuple[Tensor, Tensor, Tensor]:
    input, *weights, h, c = tensors
    # cuDNN warns at every call unless they lie in one buffer, in this order.
    parts = torch.cat([w.flatten() for w in weights]).split([w.numel() for w in weights])
    output, last_h, last_c = torch.lstm(
        input.flip(0) if reverse else input,
        [h[None], c[None]],
        [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)],
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=train,
        bidirectional=False,
        batch_first=False,
    )
    return output.flip(0) if reverse else output, last_h[0], last_c[0]


def _gradients(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
) -> tuple[Tensor, ...]:
    """The gradient of every input, given those of the results. At least one seed is a tensor."""
    # On this thread, which has the lane's stream and is the one that XLA knows to be recording.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        pairs = zip(function(*leaves), seeds, strict=True)
        seeded = [(result, seed) for result, seed in pairs if seed is not None]
        results, given = zip(*seeded, strict=True)
        return torch.autograd.grad(results, leaves, given, materialize_grads=True)
