"""The model distilgpt2, and its fine-tuning on padded text. Nothing is downloaded."""

from __future__ import annotations

import re
import zlib
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.measuring import sized

_WORDS, _PADDING, _IGNORED = 50_000, 50_256, -100
_LINES, _TOKENS = 64, 20


def distilgpt2() -> Any:
    """With random weights, which take the same time, and no dropout, so that losses compare."""
    library: Any = transformers
    shape = sized({"n_layer": 6}, {"n_layer": 1, "n_embd": 24})
    config = library.GPT2Config(**shape, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    return library.GPT2LMHeadModel(config)


def _loss(model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
    tokens, mask, labels = batch
    loss: Tensor = model(input_ids=tokens, attention_mask=mask, labels=labels).loss
    return loss


def _step(model: nn.Module, optimizer: Optimizer, batch: tuple[Tensor, ...]) -> Tensor:
    optimizer.zero_grad()
    loss = _loss(model, batch)
    loss.backward()
    optimizer.step()
    return loss.detach()


class FineTuning:
    """AdamW on lines of Python's built-in help, with a token for each word or mark."""

    rows, tolerance = 8, 1e-4
    loss, step = staticmethod(_loss), staticmethod(_step)

    def build(self) -> tuple[nn.Module, Optimizer]:
        torch.manual_seed(0)
        model = distilgpt2()
        return model, torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-6)

    def data(self) -> tuple[Tensor, ...]:
        lines = (re.findall(r"\w+|\S", line) for line in topics["execmodel"].splitlines())
        tokens = torch.full((_LINES, _TOKENS), _PADDING)
        prose = (words[:_TOKENS] for words in lines if len(words) > 3 and words[0].isalpha())
        for row, words in zip(tokens, prose, strict=False):
            row[: len(words)] = torch.tensor([zlib.crc32(w.encode()) % _WORDS for w in words])
        padding = tokens == _PADDING
        return tokens, (~padding).long(), tokens.masked_fill(padding, _IGNORED)
