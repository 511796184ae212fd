"""The parts of PyTorch that count on the CPU are where `callers` looks for them."""

import io
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, Dataset

from opmesh_runtime.compat.callers import expects_cpu
from opmesh_runtime.compat.dispatch import factory_functions


class Answers(TorchFunctionMode):
    """Keeps what `expects_cpu` says of each factory that is given no device."""

    def __init__(self):
        super().__init__()
        self.answers = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in factory_functions() and "device" not in (kwargs or {}):
            self.answers.append(expects_cpu(sys._getframe(1), answers_in.__code__))
        return func(*args, **(kwargs or {}))


def answers_in(function):
    with Answers() as mode:
        function()
    return set(mode.answers)


class Rows(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.zeros(())


def test_an_optimizer_names_no_device_in_its_constructor_or_its_step():
    weight = torch.ones(1, requires_grad=True)
    weight.sum().backward()
    assert answers_in(lambda: torch.optim.Adagrad([weight])) == {True}
    assert answers_in(torch.optim.RMSprop([weight]).step) == {True}


def test_a_loader_names_no_device_when_it_starts_or_in_its_dataset():
    loader = DataLoader(Rows())
    assert answers_in(loader.__iter__) == {True}
    assert answers_in(iter(loader).__next__) == {True}


@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
def test_loading_a_sparse_tensor_names_no_device():
    torch.save(torch.ones(1).to_sparse(), file := io.BytesIO())
    assert answers_in(lambda: torch.load(io.BytesIO(file.getvalue()))) == {True}


def test_the_compilers_helpers_name_no_device():
    assert answers_in(lambda: torch._prims.rng_prims.philox_rand_offset_meta((1,))) == {True}


def test_other_code_does_not_expect_the_cpu():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    assert answers_in(lambda: Rows()[0]) == {False}
    assert answers_in(lambda: optimizer.step(lambda: torch.zeros(()))) == {False}
