"""Reads and writes the settings that PyTorch keeps for a whole process."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable
from functools import partial
from operator import call
from typing import Any, NamedTuple

import torch

from opmesh_runtime.base.errors import InvalidArgumentError

#: One value for each setting. The first is the default dtype.
Values = tuple[Any, ...]

_C: Any = torch._C


class _Setting(NamedTuple):
    """One setting, with PyTorch's default for it."""

    name: str
    default: Any
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _flag(name: str, default: Any, setter: str = "") -> _Setting:
    write = getattr(_C, f"_set_{setter or name}")
    # Later versions of PyTorch give some flags a second part.
    return _Setting(name, default, getattr(_C, f"_get_{name}"), lambda v: write(_first(v)))


def _first(value: Any) -> Any:
    return value[0] if type(value) is tuple else value


def _precision(backend: str, op: str, default: str = "none") -> _Setting:
    getter, setter = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
    return _Setting(
        f"{backend}.{op}", default, partial(getter, backend, op), partial(setter, backend, op)
    )


def _set_deterministic(level: int) -> None:
    torch.set_deterministic_debug_mode(level)
    inductor = sys.modules.get("torch._inductor.config")
    if inductor is not None and hasattr(inductor, "deterministic"):
        inductor.deterministic = bool(level)  # type: ignore[attr-defined]


_PRECISIONS = (
    _precision("generic", "all"),
    _precision("cuda", "all"),
    _precision("mkldnn", "all"),
    _precision("cuda", "matmul"),
    _precision("mkldnn", "matmul"),
    _precision("cuda", "conv", "tf32"),
    _precision("cuda", "rnn", "tf32"),
    _precision("mkldnn", "conv"),
    _precision("mkldnn", "rnn"),
)
_OTHERS = (
    _Setting("dtype", torch.float32, torch.get_default_dtype, torch.set_default_dtype),
    _Setting("deterministic", 0, torch.get_deterministic_debug_mode, _set_deterministic),
    _Setting(
        "anomaly",
        False,
        torch.is_anomaly_enabled,
        lambda on: torch.set_anomaly_enabled(on, torch.is_anomaly_check_nan_enabled()),
    ),
    _Setting(
        "anomaly_check_nan",
        True,
        torch.is_anomaly_check_nan_enabled,
        lambda on: torch.set_anomaly_enabled(torch.is_anomaly_enabled(), on),
    ),
    _flag("deterministic_fill_uninitialized_memory", True),
    _flag("cudnn_enabled", True),
    _flag("cudnn_benchmark", False),
    _flag("cudnn_deterministic", False),
    _flag("mkldnn_enabled", True),
    _flag("mkldnn_deterministic", False),
    _flag("nnpack_enabled", True),
    _flag("cublas_allow_fp16_reduced_precision_reduction", True),
    _flag("cublas_allow_bf16_reduced_precision_reduction", True),
    _flag("cublas_allow_fp16_accumulation", False),
    _flag("flash_sdp_enabled", True, "sdp_use_flash"),
    _flag("mem_efficient_sdp_enabled", True, "sdp_use_mem_efficient"),
    _flag("math_sdp_enabled", True, "sdp_use_math"),
    _flag("cudnn_sdp_enabled", True, "sdp_use_cudnn"),
    _flag("overrideable_sdp_enabled", True, "sdp_use_overrideable"),
    _flag("math_sdp_allow_fp16_bf16_reduction", False),
    _flag("warnAlways", False),
)
_SETTINGS = (*_OTHERS, *_PRECISIONS)
_GETTERS = tuple(setting.get for setting in _SETTINGS)


def read() -> Values:
    return tuple(map(call, _GETTERS))


def write(values: Values, present: Values) -> None:
    for setting, value, old in zip(_OTHERS, values, present, strict=False):
        if value != old:
            setting.set(value)
    precisions = values[len(_OTHERS) :]
    if precisions != present[len(_OTHERS) :]:
        # PyTorch keeps these twice, and raises if the older flags do not agree with the newer.
        _, _, _, matmul, on_cpu, convolution, *_ = precisions
        fast = "medium" if on_cpu == "bf16" else "high"
        _C._set_float32_matmul_precision(fast if matmul == "tf32" else "highest")
        _C._set_cudnn_allow_tf32(convolution == "tf32")
        for setting, value in zip(_PRECISIONS, precisions, strict=True):
            setting.set(value)


@functools.lru_cache(maxsize=64)
def describe(values: Values) -> str:
    """Those that are not PyTorch's defaults, as JSON."""
    pairs = zip(_SETTINGS, map(_first, values), strict=True)
    return json.dumps({s.name: v for s, v in pairs if v != s.default}, default=_dtype_name)


def parse(description: str, base: Values) -> Values:
    """What it does not name stays as in `base`."""
    given = json.loads(description)
    if "dtype" in given:
        given["dtype"] = _dtype_named(given["dtype"])
    return tuple(given.get(s.name, value) for s, value in zip(_SETTINGS, base, strict=True))


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise InvalidArgumentError(f"Unknown dtype {name[:40]!r}. Use a name such as 'float32'.")
    return dtype
