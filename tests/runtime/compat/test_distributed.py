"""What opmesh relies on in `torch.distributed`."""

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import opmesh as om
from opmesh_runtime.compat import distributed


def test_a_process_group_has_each_method_under_one_name_or_the_other():
    for name, older in distributed._OLDER_NAMES.items():
        assert hasattr(dist.ProcessGroup, name) or hasattr(dist.ProcessGroup, older)


def test_the_factor_of_a_premultiplied_sum():
    assert distributed.factor_of(dist._make_nccl_premul_sum(0.25)) == 0.25


def test_the_result_of_a_functional_collective_becomes_a_plain_tensor():
    later = AsyncCollectiveTensor(torch.ones(2))
    assert distributed.has_own_dispatch(later)
    assert type(distributed.awaited(later)) is torch.Tensor
    assert not distributed.has_own_dispatch(torch.nn.Parameter(torch.ones(2)))


def test_no_cache_gives_a_result_the_mesh_of_an_earlier_op(fresh):
    def check():
        kept = []
        for clear in (False, False, True):
            if clear:
                distributed.clear_dtensor_caches()
            mesh = init_device_mesh("cpu", (1,))
            kept.append(
                (distribute_tensor(torch.ones(2), mesh, [Shard(0)]) + 1).device_mesh is mesh
            )
        return kept

    assert om.spmd(check) == [[True, False, True]]
