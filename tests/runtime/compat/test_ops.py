"""What opmesh relies on in PyTorch's operators."""

import re

import pytest
import torch

import opmesh as om
from opmesh._tensor.remote import RemoteTensor
from opmesh_runtime.compat import ops
from opmesh_runtime.compat.tensor import make_wrapper_subclass
from tests.runtime.compat.test_dispatch import SeenOps

aten = torch.ops.aten


def test_a_schema_names_the_arguments_and_says_which_are_written():
    assert isinstance(aten.add_, ops.OpOverloadPacket)
    assert isinstance(aten.add_.Tensor, ops.OpOverload)
    schema = ops.function_schema(aten.add_.Tensor)
    assert [argument.name for argument in schema.arguments] == ["self", "other", "alpha"]
    assert schema.name == "aten::add_" and schema.arguments[0].alias_info.is_write


def test_is_defined():
    assert ops.is_defined("aten::add", "Tensor") and ops.is_defined("aten::mm", "default")
    assert not ops.is_defined("aten::add", "Missing") and not ops.is_defined("missing::op", "")


def test_a_composite_op_decomposes():
    assert ops.is_composite(aten.reshape.default) and not ops.is_composite(aten.mm.default)
    tensor, mode = torch.ones(4), SeenOps()
    with mode:
        ops.decompose(aten.reshape.default, tensor, [2, 2])
    assert mode.seen == [aten.view.default]


def test_the_module_of_a_custom_op():
    @torch.library.custom_op("compat_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    assert ops.custom_op_module("compat_test::twice") == __name__
    assert ops.custom_op_module("aten::add") is None


def test_the_named_ops():
    assert ops.to_copy(torch.ones(1), dtype=torch.int8).dtype is torch.int8
    data, sizes = ops.pack_padded_sequence(torch.arange(4).view(2, 2), torch.tensor([2, 1]), False)
    assert (data.tolist(), sizes.tolist()) == ([0, 1, 2], [2, 1])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, SeenOps])
def test_a_plain_tensor_refuses_the_data_of_a_remote_one(mode):
    with mode():
        plain, remote = torch.zeros(2), make_wrapper_subclass(RemoteTensor, (2,))
        with pytest.raises(RuntimeError, match="incompatible"):
            plain.data = remote
        plain.data = torch.ones(1)
    assert plain.tolist() == [1]


def test_importing_opmesh_changes_no_aten_kernel_of_plain_tensors():
    for name in om.__all__:
        getattr(om, name)
    ours = {
        (name, line.partition(":")[0])
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
        for line in torch._C._dispatch_dump(name).splitlines()
        if re.search(r"registered at \S*/opmesh(_runtime)?/\S*\.py:", line)
        and "/torch/" not in line
    }
    assert ours == {("aten::_has_compatible_shallow_copy_type", "PythonTLSSnapshot")}
    assert "PythonTLSSnapshot" not in str(torch._C._dispatch_keys(torch.ones(1)))


def test_a_kernel_takes_the_arguments_of_its_op():
    add = ops.kernel_of(aten.add.Tensor)
    assert add(torch.ones(2), torch.ones(2), alpha=3).tolist() == [4, 4]
