"""What opmesh relies on in the callable behind an operator."""

import torch

from opmesh_runtime.compat.kernels import kernel_of


def test_a_kernel_takes_the_arguments_of_its_op():
    add = kernel_of(torch.ops.aten.add.Tensor)
    assert add(torch.ones(2), torch.ones(2), alpha=3).tolist() == [4, 4]
