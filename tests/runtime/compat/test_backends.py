"""CUDA's allocator and process groups. `tests/xla/test_bindings.py` covers torch_xla."""

from concurrent.futures import ThreadPoolExecutor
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


MINUTE = timedelta(seconds=60)


def test_groups_form_on_the_given_address_with_no_global_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing")  # Gloo's default device would use it.
    store = dist.HashStore()

    def reduce(rank):
        group, tensor = (
            backends.gloo_group(store, rank, 2, "127.0.0.1", MINUTE),
            torch.tensor([rank + 1]),
        )
        group.allreduce([tensor]).wait()
        return group, tensor.item()

    with ThreadPoolExecutor() as pool:
        assert [total for _, total in pool.map(reduce, range(2))] == [3, 3]
    assert not dist.is_initialized()


def test_the_timeout_ends_the_wait_for_a_peer_that_never_comes():
    with pytest.raises(RuntimeError, match=r"(?i)time"):
        backends.gloo_group(dist.HashStore(), 0, 2, "127.0.0.1", timedelta(milliseconds=50))
