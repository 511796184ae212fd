"""What opmesh relies on in PyTorch's operators."""

import torch

from opmesh_runtime.compat import ops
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
