"""Scopes that each change a mode or a setting, and a function that reads them all."""

import contextlib
import logging
import warnings

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def seen():
    backends = torch.backends
    return {
        "dtype": torch.tensor(1.0).dtype,
        "deterministic": torch.get_deterministic_debug_mode(),
        "precision": torch.get_float32_matmul_precision(),
        "tf32": (backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32),
        "cudnn": (backends.cudnn.enabled, backends.cudnn.benchmark, backends.cudnn.deterministic),
        "attention": (backends.cuda.flash_sdp_enabled(), backends.cuda.math_sdp_enabled()),
        "anomaly": torch.is_anomaly_enabled(),
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": [
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
            for kind in ("cpu", "cuda")
        ],
        "levels": [logging.getLogger(name).getEffectiveLevel() for name in ("", "own.part")],
    }


@contextlib.contextmanager
def setting(set_it, value, usual):
    set_it(value)
    try:
        yield
    finally:
        set_it(usual)


def float64():
    return setting(torch.set_default_dtype, torch.float64, torch.float32)


def cuda_autocast(**options):
    with warnings.catch_warnings(action="ignore"):
        return torch.autocast("cuda", **options)


def _flag(holder, name):
    usual = getattr(holder, name)
    return setting(lambda value: setattr(holder, name, value), not usual, usual)


SCOPES = [
    float64,
    lambda: setting(torch.set_deterministic_debug_mode, 1, 0),
    lambda: setting(torch.set_float32_matmul_precision, "medium", "highest"),
    lambda: _flag(torch.backends.cudnn, "allow_tf32"),
    lambda: _flag(torch.backends.cudnn, "benchmark"),
    lambda: sdpa_kernel(SDPBackend.MATH),
    lambda: torch.autograd.set_detect_anomaly(True),
    torch.inference_mode,
    lambda: torch.autocast("cpu"),
    cuda_autocast,
    lambda: cuda_autocast(enabled=False),
    lambda: setting(logging.getLogger("own").setLevel, logging.DEBUG, logging.NOTSET),
    lambda: setting(logging.getLogger().setLevel, logging.INFO, logging.WARNING),
    contextlib.nullcontext,
]
