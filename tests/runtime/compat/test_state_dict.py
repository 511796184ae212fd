import pytest
import torch

from opmesh_runtime.compat import state_dict as compat


def test_loading_reads_the_versions_in_the_metadata():
    norm = torch.nn.BatchNorm1d(2)
    state = norm.state_dict()
    del state["num_batches_tracked"]  # Version 1 of the module had none.
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        norm.load_state_dict(state)
    getattr(state, compat.METADATA)[""]["version"] = 1
    norm.load_state_dict(state)


@pytest.mark.filterwarnings("ignore:.*quantized tensor")
def test_a_quantized_tensor_is_made_from_its_integers():
    integers = torch.tensor([[2, 4], [6, 8]], dtype=torch.int8)
    tensor = compat.make_per_tensor_quantized(integers, 0.5, 2)
    assert tensor.dequantize().tolist() == [[0, 1], [2, 3]]
    scales, zeros = torch.tensor([1.0, 2.0], dtype=torch.float64), torch.tensor([0, 6])
    tensor = compat.make_per_channel_quantized(integers, scales, zeros, 0)
    assert tensor.dequantize().tolist() == [[2, 4], [0, 4]]
