"""CUDA's allocator and process groups. `tests/xla/test_bindings.py` covers torch_xla."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from opmesh_runtime.compat import backends


def test_the_allocators_settings_have_a_setter(monkeypatch):
    newer = hasattr(torch._C, name := "_accelerator_setAllocatorSettings")
    owner = torch._C if newer else torch.cuda.memory
    given = []
    monkeypatch.setattr(owner, name if newer else "_set_allocator_settings", given.append)
    backends.use_expandable_segments()
    assert given == ["expandable_segments:True"]


def test_a_process_groups_options_take_a_timeout():
    """Gloo's have the same base class as NCCL's."""
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device("127.0.0.1", lazy_init=False)]
    backends.set_timeout(options, timedelta(milliseconds=50))
    with pytest.raises(RuntimeError, match=r"(?i)time"):
        dist.ProcessGroupGloo(dist.HashStore(), 0, 2, options)
