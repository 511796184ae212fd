"""Subclasses of tensors, and scripted code, arrive whole or are refused."""

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import opmesh as om
from tests.support import W0


class Tagged(torch.Tensor):
    pass


class Weight(nn.Parameter):
    pass


def tagged():
    tensor = torch.tensor([1.0, 2.0]).as_subclass(Tagged)
    tensor.unit = "m"
    return tensor


def masked():
    return torch.masked.masked_tensor(torch.tensor([1.0, 2.0]), torch.tensor([True, False]))


def jagged():
    return torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)


@pytest.mark.filterwarnings("ignore:The PyTorch API of")
@pytest.mark.parametrize(
    "make",
    [
        tagged,
        lambda: Weight(torch.ones(2)),
        lambda: TwoTensor(torch.ones(2, 3).t(), torch.zeros(2, 3).t()),
        masked,
        jagged,
    ],
)
def test_one_is_itself_as_an_argument_a_result_and_a_placed_object(pair, make):
    def describe(tensor):
        inside = tensor.values() if tensor.is_nested else tensor
        return type(tensor).__name__, getattr(tensor, "unit", None), repr(inside)

    expected = describe(make())
    assert om.remote_call(describe, make(), target=pair[0]) == expected
    result = om.remote_call(make, target=pair[0])
    assert describe(result) == expected
    assert describe(om.fetch(om.place(make(), pair[0]))) == expected
    if not result.requires_grad:
        assert describe(om.fetch(result)) == expected


def test_gradients_flow_through_those_that_are_plain_tensors_inside(pair):
    weight, x = Weight(torch.ones(2)), tagged().requires_grad_()
    output = om.remote_call(lambda x: x * weight.as_subclass(torch.Tensor), x, target=pair[0])
    assert type(output) is Tagged
    output.sum().backward()
    assert (weight.grad.tolist(), x.grad.tolist()) == ([1, 2], [1, 1])


def test_a_gradient_that_cannot_come_back_is_refused(pair):
    def double(x):
        return TwoTensor(torch.ones(1), torch.ones(1)).requires_grad_() * x

    with pytest.raises(om.errors.UnimplementedError, match="Gradients cannot flow"):
        om.remote_call(double, torch.ones(1, requires_grad=True), target=pair[0]).backward()


def test_one_with_no_data_is_not_put_on_a_device(pair):
    with pytest.raises(om.errors.UnimplementedError, match="TwoTensor"):
        om.to(TwoTensor(torch.ones(2, 3).t(), torch.zeros(2, 3).t()), pair[0])


def test_a_distributed_tensor_is_refused(cluster):
    def make():
        import torch.distributed as dist
        from torch.distributed.tensor import DeviceMesh, distribute_tensor
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
        try:
            return distribute_tensor(torch.ones(2), DeviceMesh("cpu", [0]))
        finally:
            dist.destroy_process_group()

    with pytest.raises(om.errors.UnimplementedError, match=r"DTensor.*full_tensor"):
        om.fetch(om.remote_call(make, target=W0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_refused_but_can_be_made_on_a_device(pair):
    def make():
        return torch.jit.script(nn.Identity())

    for send in (
        lambda: om.place(make(), pair[0]),
        lambda: om.remote_call(make, target=pair[0]),
        lambda: om.remote_call(id, [make()], target=pair[0]),
    ):
        with pytest.raises(om.errors.UnimplementedError, match=r"torch\.jit.*om\.create"):
            send()
    placed = om.create(make, device=pair[0])
    assert om.function(lambda module: module(torch.ones(1)))(placed).item() == 1
