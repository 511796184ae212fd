"""Recognizes, by the stack, the parts of PyTorch that count on the CPU being the default device.

An optimizer makes its step counters, and a `DataLoader` its seeds and batches, with calls such as
`torch.zeros(())` that look like any of the user's. PyTorch has no hook around `Adagrad()`,
`iter(loader)` or `torch.load`, so nothing but the caller tells the two apart.
"""

from __future__ import annotations

from types import CodeType, FrameType


def is_optimizer(frame: FrameType) -> bool:
    """Whether the frame runs one of PyTorch's own optimizers."""
    return _module_of(frame).startswith("torch.optim")


def expects_cpu(caller: FrameType, outermost: CodeType) -> bool:
    """Whether a tensor that this frame makes, without naming a device, belongs on the CPU.

    The search ends at a frame that runs `outermost`.
    """
    # The private modules rebuild loaded tensors, and hold the compiler and its generators' states.
    if is_optimizer(caller) or _module_of(caller).startswith("torch._"):
        return True
    # A dataset's code makes CPU tensors in a loader's processes, and so it must without them.
    frame: FrameType | None = caller
    while frame is not None and frame.f_code is not outermost:
        if _module_of(frame).startswith("torch.utils.data"):
            return True
        frame = frame.f_back
    return False


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
