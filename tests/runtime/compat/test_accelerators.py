"""What opmesh relies on in CUDA's allocator. `tests/xla/test_bindings.py` covers torch_xla."""

import torch

from opmesh_runtime.compat import accelerators


def test_the_allocators_settings_have_a_setter(monkeypatch):
    newer = hasattr(torch._C, name := "_accelerator_setAllocatorSettings")
    owner = torch._C if newer else torch.cuda.memory
    given = []
    monkeypatch.setattr(owner, name if newer else "_set_allocator_settings", given.append)
    accelerators.use_expandable_segments()
    assert given == ["expandable_segments:True"]
