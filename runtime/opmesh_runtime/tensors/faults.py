"""The one table that classifies PyTorch's exceptions. Nothing else decides by an error's text."""

from __future__ import annotations

import torch

from opmesh_runtime.base import error_codec, errors

# (part of the text, class, what to say instead of the text, what to do next)
_BY_TEXT: tuple[tuple[str, type[errors.OpmeshError], str, str], ...] = (
    ("ZeroDivisionError", errors.InvalidArgumentError, "integer division by zero", ""),
    ("can't allocate memory", errors.ResourceExhaustedError, "", "Free tensors or use less."),
    ("out of memory", errors.ResourceExhaustedError, "", "Free tensors or use less."),
    ("Out of memory", errors.ResourceExhaustedError, "", "Free tensors or use less."),
    ("RESOURCE_EXHAUSTED", errors.ResourceExhaustedError, "", "Free tensors or use less."),
    ("CUDA error", errors.InternalError, "", ""),
    ("INTERNAL ASSERT FAILED", errors.InternalError, "", ""),
    ("not implemented for", errors.UnimplementedError, "", "Convert to another dtype first."),
)


def classify(exception: BaseException, what: str) -> errors.OpmeshError:
    """`what` is like "aten::mm on /job:worker/replica:0/task:0/device:CPU:0"."""
    if isinstance(exception, errors.OpmeshError):
        message = error_codec.to_proto(exception)
        message.message = f"{what} failed: {exception.message}"
        return error_codec.from_proto(message)
    text, advice = str(exception) or type(exception).__name__, ""
    cls: type[errors.OpmeshError] = errors.InvalidArgumentError
    if isinstance(exception, MemoryError | torch.OutOfMemoryError):
        cls = errors.ResourceExhaustedError
    elif isinstance(exception, NotImplementedError):
        cls = errors.UnimplementedError
    for part, by_text, instead, remedy in _BY_TEXT:
        if part in text:
            cls, text, advice = by_text, instead or text, remedy
            break
    advice = advice or ("Check its arguments." if cls is errors.InvalidArgumentError else "")
    message = error_codec.to_proto(cls(f"{what} failed: {text.rstrip('. ')}. {advice}".rstrip()))
    message.python_class = type(exception).__name__
    return error_codec.from_proto(message)
