"""What opmesh relies on in the options of process groups."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from opmesh_runtime.compat.distributed import gloo_group

MINUTE = timedelta(seconds=60)


def test_groups_form_on_the_given_address_with_no_global_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing")  # Gloo's default device would use it.
    store = dist.HashStore()

    def reduce(rank):
        group, tensor = gloo_group(store, rank, 2, "127.0.0.1", MINUTE), torch.tensor([rank + 1])
        group.allreduce([tensor]).wait()
        return group, tensor.item()

    with ThreadPoolExecutor() as pool:
        assert [total for _, total in pool.map(reduce, range(2))] == [3, 3]
    assert not dist.is_initialized()


def test_the_timeout_ends_the_wait_for_a_peer_that_never_comes():
    with pytest.raises(RuntimeError, match=r"(?i)time"):
        gloo_group(dist.HashStore(), 0, 2, "127.0.0.1", timedelta(milliseconds=50))
