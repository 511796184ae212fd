import pytest
import torch
import torch.nn.functional as F

from opmesh_runtime.compat import autograd_graph as graph


@pytest.fixture
def x():
    return torch.ones(3, 2, requires_grad=True)


def test_a_node_describes_the_results_of_its_op(x):
    node = x.double().split([1, 2])[0].grad_fn
    found = [(list(m.shape), m.dtype, m.is_nested_tensor) for m in graph.output_metadata(node)]
    assert found == [([1, 2], torch.float64, False), ([2, 2], torch.float64, False)]


def test_a_later_node_has_a_higher_number(x):
    first, second = x.sin(), x.cos()
    assert graph.sequence_number(first.grad_fn) < graph.sequence_number(second.grad_fn)


def test_a_loss_keeps_its_reduction_and_its_divisor(x):
    labels = torch.tensor([0, -100, 1])
    mean, total = (F.cross_entropy(x, labels, reduction=how).grad_fn for how in ("mean", "sum"))
    assert getattr(mean, graph.SAVED_REDUCTION) == graph.REDUCTION_MEAN
    assert getattr(total, graph.SAVED_REDUCTION) == graph.REDUCTION_SUM
    assert graph.nll_total_weight(mean) == 2


def test_a_custom_function_is_opaque(x):
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

    assert graph.is_opaque(Same.apply(x).grad_fn)
    assert not graph.is_opaque(x.sin().grad_fn)


@pytest.mark.xfail(torch.__version__ < "2.13", reason="2.9 does not show a saved tensor's hooks")
def test_a_node_whose_saved_tensors_have_hooks_is_opaque(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert graph.is_opaque(x.sin().grad_fn)


def test_a_write_whose_version_is_preserved_does_not_stop_a_backward_pass(x):
    factor = torch.ones(())
    loss = (x * factor).sum()
    with graph.preserve_versions((factor,)):
        factor.add_(1)
    loss.backward(retain_graph=True)
    factor.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
