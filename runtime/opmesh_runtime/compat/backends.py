"""The private parts of CUDA's allocator, of torch_xla, and of NCCL's process group."""

from __future__ import annotations

import functools
import importlib
from datetime import timedelta
from typing import Any

import torch


def use_expandable_segments() -> None:
    """Has CUDA's allocator extend its segments as needed, instead of reserving new ones."""
    newer = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (newer or torch.cuda.memory._set_allocator_settings)("expandable_segments:True")


class XlaBindings:
    """The functions of torch_xla's extension that opmesh uses. Devices are named like "xla:0"."""

    def __init__(self, native: Any) -> None:
        self.devices = native._xla_get_devices
        self.set_special_scalars = native._set_xla_handle_special_scalars
        self.get_seed, self.set_seed = native._xla_get_rng_seed, native._xla_set_rng_seed
        #: Launches all the pending tensors of one device.
        self.step_marker = native._xla_step_marker
        #: Launches only the given tensors.
        self.sync = native._xla_sync_multi
        self.are_pending = native._check_tensor_need_materialization
        self.tensor_id = native._xla_get_tensor_id
        self.graph_text = native._get_xla_tensors_text


@functools.cache
def xla_bindings() -> XlaBindings:
    """Imports torch_xla."""
    return XlaBindings(importlib.import_module("torch_xla")._XLAC)


def set_timeout(options: Any, timeout: timedelta) -> None:
    """Sets how long an NCCL group that is made with these options waits for its peers."""
    options._timeout = timeout
