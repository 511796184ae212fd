"""What opmesh relies on in the private parts of tensors."""

import pytest
import torch

from opmesh_runtime.compat import tensor as compat
from tests.runtime.compat.test_dispatch import SeenCalls, Subclass


def test_a_view_shares_the_version_and_the_storage_of_its_base():
    base = torch.zeros(4)
    view, before = base[1:], compat.version(base)
    view.add_(1)
    assert compat.version(base) == before + 1
    assert compat.storage_id(view) == compat.storage_id(base) != compat.storage_id(base.clone())
    assert compat.impl_id(view) != compat.impl_id(base)
    assert compat.impl_id(base.untyped_storage()) == compat.storage_id(base)


def test_the_parts_of_a_sparse_tensor_that_is_not_coalesced():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True)
    assert compat.sparse_indices(sparse).tolist() == [[1, 1]]
    assert compat.sparse_values(sparse).tolist() == [2, 3]
    assert not compat.has_storage(sparse) and compat.has_storage(torch.ones(1))


def test_the_lazy_bits():
    tensor = torch.tensor([1 + 2j])
    compat.set_conj(tensor, True)
    compat.set_neg(tensor, True)
    assert tensor.resolve_conj().resolve_neg().tolist() == [-1 + 2j]
    assert compat.is_zero_tensor(torch._efficientzerotensor(1))
    assert not compat.is_zero_tensor(torch.zeros(1))


def test_a_lazy_clone_is_one_until_it_is_written():
    original = torch.zeros(2)
    clone = compat.lazy_clone(original)
    assert compat.is_lazy_clone(clone)
    clone.add_(1)
    assert not compat.is_lazy_clone(clone) and original.tolist() == [0, 0]


def test_a_subclass_shares_memory_and_can_count_as_a_parameter():
    data = torch.zeros(2)
    made = compat.make_subclass(Subclass, data, True)
    assert type(made) is Subclass and made.requires_grad and made.is_leaf
    assert made.data_ptr() == data.data_ptr() and not isinstance(made, torch.nn.Parameter)
    setattr(made, compat.IS_PARAMETER, True)
    assert isinstance(made, torch.nn.Parameter)


def test_a_wrapper_subclass_has_a_layout_and_answers_its_own_ops():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.tensor(7)

    wrapper = compat.make_wrapper_subclass(Wrapper, (2, 3), (1, 2), 4, None, torch.int8)
    assert (wrapper.stride(), wrapper.storage_offset(), wrapper.dtype) == ((1, 2), 4, torch.int8)
    assert wrapper.sum().as_subclass(torch.Tensor).tolist() == 7


def test_the_accessors_are_what_a_mode_sees():
    tensor, other = torch.zeros(1), torch.ones(1)
    with SeenCalls() as mode:
        tensor.grad = tensor.grad
        tensor.data = tensor.data
    assert mode.seen == [compat.get_grad, compat.set_grad, compat.get_data, compat.set_data]
    compat.set_grad(tensor, other)
    compat.set_data(tensor, other)
    assert compat.get_grad(tensor) is other and compat.get_data(tensor).tolist() == [1]


def test_hook_tables_are_live_and_can_be_given_to_another_tensor():
    calls, (tensor, twin) = [], (torch.ones((), requires_grad=True) for _ in range(2))
    assert compat.hook_tables(tensor) == (None, None)
    tensor.register_hook(lambda _: calls.append("before"))
    tensor.register_post_accumulate_grad_hook(lambda _: calls.append("after"))
    for name, table in zip(compat.HOOK_TABLES, compat.hook_tables(tensor), strict=True):
        setattr(twin, name, table)
    twin.backward()
    compat.backward_hooks(tensor).clear()
    tensor.backward()
    compat.post_accumulate_hooks(tensor).clear()
    tensor.backward()
    assert calls == ["before", "after", "after"]


def test_a_subclasses_attributes_include_its_slots():
    class Slotted(torch.Tensor):
        __slots__ = ("unit",)

    tensor, twin = (torch.ones(1).as_subclass(Slotted) for _ in range(2))
    tensor.unit, tensor.note = "m", 3
    compat.set_attributes(twin, compat.get_attributes(tensor))
    assert (twin.unit, twin.note) == ("m", 3)


def test_a_fake_tensor_is_a_tracing_subclass():
    assert compat.is_tracing_subclass(torch._subclasses.FakeTensor)
    assert not compat.is_tracing_subclass(Subclass)


@pytest.mark.filterwarnings("ignore:.*quantized tensor")
def test_a_quantized_tensor_is_made_from_its_integers():
    integers = torch.tensor([[2, 4], [6, 8]], dtype=torch.int8)
    tensor = compat.make_per_tensor_quantized(integers, 0.5, 2)
    assert tensor.dequantize().tolist() == [[0, 1], [2, 3]]
    scales, zeros = torch.tensor([1.0, 2.0], dtype=torch.float64), torch.tensor([0, 6])
    tensor = compat.make_per_channel_quantized(integers, scales, zeros, 0)
    assert tensor.dequantize().tolist() == [[2, 4], [0, 4]]
