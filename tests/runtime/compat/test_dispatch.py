"""What opmesh relies on in the thread-local state of PyTorch's dispatcher."""

import torch
from torch.overrides import TorchFunctionMode

from opmesh_runtime.compat import dispatch


class SeenOps(dispatch.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class SeenCalls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class Subclass(torch.Tensor):
    pass


def test_a_dispatch_mode_sees_ops_except_under_no_dispatch():
    mode = SeenOps()
    with mode:
        assert list(dispatch.dispatch_modes()) == [mode]
        torch.ones(1)
        with dispatch.no_dispatch():
            torch.zeros(1)
    assert mode.seen == [torch.ops.aten.ones.default]
    assert not list(dispatch.dispatch_modes())


def test_a_dispatch_mode_is_not_wrapped_for_the_compiler():
    assert not hasattr(SeenOps.__torch_dispatch__, "__wrapped__")


def test_the_guards_of_torch_function():
    tensor = torch.ones(1).as_subclass(Subclass)
    with SeenCalls() as mode:
        with dispatch.no_torch_function():
            assert type(torch.neg(tensor)) is torch.Tensor
        with dispatch.no_subclass_torch_function():
            assert type(torch.abs(tensor)) is torch.Tensor
    assert mode.seen == [torch.abs]


def test_a_subclass_can_disable_torch_function():
    class Disabled(torch.Tensor):
        __torch_function__ = dispatch.disabled_torch_function

    assert type(torch.ones(1).as_subclass(Disabled) + 1) is torch.Tensor


def test_function_modes_can_be_replaced_for_a_while():
    first, second = SeenCalls(), SeenCalls()
    with SeenCalls() as outer, SeenCalls() as inner:
        with dispatch.only_function_modes([first, second]):
            assert dispatch.function_modes() == [first, second]
            torch.ones(1)
        assert dispatch.function_modes() == [outer, inner]
    assert (first.seen, outer.seen) == ([torch.ones], [])


def test_autocast_can_be_seen_and_turned_off():
    x = torch.ones(1, 1)
    assert not dispatch.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert dispatch.is_any_autocast_enabled()
        with dispatch.no_autocast():
            assert (x @ x).dtype is torch.float32


def test_set_grad_enabled():
    with torch.enable_grad():
        dispatch.set_grad_enabled(False)
        assert not torch.is_grad_enabled()


def test_each_backward_pass_has_an_id():
    ids, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: ids.append(dispatch.current_graph_task_id()))
    (x * 2).backward()
    (x * 2).backward()
    assert dispatch.current_graph_task_id() == -1
    assert len({-1, *ids}) == 3


def test_a_custom_function_saved_tensor_hooks_and_a_backward_pass_can_be_noticed():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.tensor(dispatch.may_be_recomputed())

    assert Probe.apply(torch.ones(1, requires_grad=True))
    with torch.inference_mode():
        assert not dispatch.may_be_recomputed()
    assert not dispatch.may_be_recomputed()
    with torch.autograd.graph.save_on_cpu():
        assert dispatch.may_be_recomputed()
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(dispatch.may_be_recomputed()))
    x.backward()
    assert seen == [True]


def test_factory_functions():
    assert {torch.zeros, torch.tensor, torch.randn} <= dispatch.factory_functions()
    assert torch.zeros_like not in dispatch.factory_functions()


def test_ops_can_ignore_the_lazy_bits():
    conjugate = torch.tensor([1j]).conj()
    with dispatch.ignore_lazy_bits():
        doubled = conjugate + conjugate
    assert doubled.tolist() == [2j]
