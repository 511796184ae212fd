"""Asking for accelerators that are not there."""

import pytest
import torch

import opmesh as om
from opmesh_runtime.devices import xla_runtime

pytestmark = pytest.mark.usefixtures("fresh")


@pytest.mark.skipif(xla_runtime.is_installed(), reason="torch_xla is installed")
def test_xla_without_its_extra_says_what_to_install():
    with pytest.raises(om.errors.FailedPreconditionError, match=r"pip install '\.\[xla\]'"):
        om.local_cluster(workers=1, devices="xla:2")


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="this machine has a GPU")
def test_a_gpu_that_is_not_there_says_why():
    why = "built without CUDA" if torch.version.cuda is None else "nvidia-smi"
    with pytest.raises(om.errors.InvalidArgumentError, match=f"finds none.*{why}"):
        om.local_cluster(workers=1, devices="gpu")
