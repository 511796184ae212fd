"""What opmesh relies on in the private parts of autograd."""

import pytest
import torch
import torch.nn.functional as F

from opmesh_runtime.compat import autograd


@pytest.fixture
def x():
    return torch.ones(3, 2, requires_grad=True)


def test_a_node_describes_the_results_of_its_op(x):
    node = x.double().split([1, 2])[0].grad_fn
    found = [(list(m.shape), m.dtype, m.is_nested_tensor) for m in autograd.output_metadata(node)]
    assert found == [([1, 2], torch.float64, False), ([2, 2], torch.float64, False)]


def test_a_later_node_has_a_higher_number(x):
    first, second = x.sin(), x.cos()
    assert autograd.sequence_number(first.grad_fn) < autograd.sequence_number(second.grad_fn)


def test_a_loss_keeps_its_reduction_and_its_divisor(x):
    labels = torch.tensor([0, -100, 1])
    mean, total = (F.cross_entropy(x, labels, reduction=how).grad_fn for how in ("mean", "sum"))
    assert getattr(mean, autograd.SAVED_REDUCTION) == autograd.REDUCTION_MEAN
    assert getattr(total, autograd.SAVED_REDUCTION) == autograd.REDUCTION_SUM
    assert autograd.nll_total_weight(mean) == 2


def test_a_custom_function_is_opaque(x):
    class Same(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

    assert autograd.is_opaque(Same.apply(x).grad_fn)
    assert not autograd.is_opaque(x.sin().grad_fn)


@pytest.mark.xfail(torch.__version__ < "2.13", reason="2.9 does not show a saved tensor's hooks")
def test_a_node_whose_saved_tensors_have_hooks_is_opaque(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert autograd.is_opaque(x.sin().grad_fn)


def test_a_write_whose_version_is_preserved_does_not_stop_a_backward_pass(x):
    factor = torch.ones(())
    loss = (x * factor).sum()
    with autograd.preserve_versions((factor,)):
        factor.add_(1)
    loss.backward(retain_graph=True)
    factor.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_the_wrapper_sees_each_pass_with_the_arguments_that_a_replica_reads(monkeypatch):
    seen, original = [], torch.autograd.graph._engine_run_backward
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", original)

    def wrap(engine):
        def run(roots, seeds, *options, **keywords):
            inputs = options[2] if len(options) > 2 else keywords["inputs"]
            seen.append((len(roots), seeds[0].item(), len(inputs), keywords["accumulate_grad"]))
            return engine(roots, (2 * seeds[0],), *options, **keywords)

        return run

    assert autograd.wrap_engine_once(wrap)
    assert not autograd.wrap_engine_once(wrap)
    x = torch.ones((), requires_grad=True)
    (3 * x).backward()
    torch.autograd.backward(3 * x, inputs=[x])
    (alone,) = torch.autograd.grad(3 * x, x)
    assert seen == [(1, 1, 0, True), (1, 1, 1, True), (1, 1, 1, False)]
    assert (x.grad, alone) == (12, 6)


def test_only_a_plain_backward_pass_accumulates():
    x, seen = torch.ones((), requires_grad=True), []

    def loss():
        y = x * 2
        y.register_hook(lambda _: seen.append(autograd.backward_accumulates()))
        return y * 3

    loss().backward()
    loss().backward(inputs=[x])
    torch.autograd.grad(loss(), x)
    assert seen == [True, False, False]
