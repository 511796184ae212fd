"""What opmesh relies on in torch_xla's extension."""

import pytest
import torch

import opmesh as om
from opmesh_runtime.compat.backends import xla_bindings
from tests.xla.probes import xla

pytestmark = [pytest.mark.xla, pytest.mark.usefixtures("xla_cluster")]


def test_the_bindings_show_and_launch_pending_tensors():
    def body():
        native, name = xla_bindings(), str(om.current_device())
        first = torch.ones(2).sin()
        second = first.cos()
        assert native.tensor_id(first) < native.tensor_id(second)
        assert "aten::cos" in native.graph_text([second])
        assert native.are_pending([first, second]) == [True, True]
        native.sync([first], [], wait=True, sync_xla_data=False)
        assert native.are_pending([first, second]) == [False, True]
        native.step_marker(name, [], wait=True, reset_scope=False)
        assert native.are_pending([second]) == [False]
        native.set_seed(7, name)
        return native.get_seed(name), len(native.devices()) > 0

    assert om.remote_call(body, target=xla(0)) == (7, True)
