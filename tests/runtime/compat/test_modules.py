"""What opmesh relies on in the private parts of modules and optimizers."""

import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from opmesh_runtime.compat import modules


def test_a_modules_own_tables_are_live():
    module = nn.Linear(1, 1, bias=False)
    module.child = nn.ReLU()
    module.register_buffer("scratch", torch.zeros(1), persistent=False)
    tables = [f(module) for f in (modules.own_parameters, modules.own_buffers, modules.own_modules)]
    assert list(map(list, tables)) == [["weight", "bias"], ["scratch"], ["child"]]
    assert [id(vars(module)[name]) for name in modules.MEMBER_TABLES] == list(map(id, tables))
    modules.own_buffers(module)["scratch"] = new = torch.ones(1)
    assert module.scratch is new and modules.non_persistent_buffers(module) == {"scratch"}


def test_the_key_of_extra_state():
    class Extra(nn.Module):
        def get_extra_state(self):
            return 3

    assert Extra().state_dict() == {modules.EXTRA_STATE: 3}


def test_an_optimizers_hook_tables():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    optimizer.register_step_pre_hook(min)
    optimizer.register_step_post_hook(max)
    optimizer.register_state_dict_pre_hook(abs)
    assert [*modules.step_pre_hooks(optimizer).values()] == [min]
    assert [*modules.step_post_hooks(optimizer).values()] == [max]
    tables = [v for k, v in vars(optimizer).items() if modules.is_optimizer_hook_table(k)]
    assert {hook for table in tables for hook in table.values()} == {min, max, abs}


def test_a_scheduler_accepts_an_optimizer_that_is_marked_as_stepped():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert hasattr(optimizer.step, modules.WRAPPED_BY_SCHEDULER)
    modules.mark_stepped(optimizer)
    with warnings.catch_warnings(action="error"):
        scheduler.step()


def test_an_rnns_weights_can_be_swapped_while_it_has_no_flat_weights():
    rnn = nn.RNN(1, 1, bias=False)
    modules.drop_flat_weights(rnn)
    torch.utils.swap_tensors(rnn.weight_ih_l0, nn.Parameter(torch.zeros(1, 1)))
    modules.find_flat_weights(rnn)
    assert rnn(torch.ones(1, 1))[0].item() == 0


def test_a_parametrized_module_can_be_made_from_its_state():
    original = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    twin = modules.new_parametrized(nn.Linear, ["weight"])
    vars(twin).update(vars(original))
    assert nn.utils.parametrize.is_parametrized(twin, "weight")
    assert torch.equal(twin.weight, original.weight)


@pytest.mark.parametrize("apply", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_the_suffixes_name_the_buffers_of_spectral_norm(apply):
    names = [name for name, _ in apply(nn.Linear(3, 2)).named_buffers()]
    assert len(names) == 2 and all(name.endswith(modules.SPECTRAL_NORM_SUFFIXES) for name in names)


def test_composite_schedulers_show_their_children():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)
    children = [lr_scheduler.StepLR(optimizer, 1), lr_scheduler.StepLR(optimizer, 2)]
    for parent in (
        lr_scheduler.ChainedScheduler(children),
        lr_scheduler.SequentialLR(optimizer, children, [1]),
    ):
        assert list(modules.child_schedulers(parent)) == children
    assert not modules.child_schedulers(children[0])


def test_loading_reads_the_versions_in_the_metadata():
    norm = torch.nn.BatchNorm1d(2)
    state = norm.state_dict()
    del state["num_batches_tracked"]  # Version 1 of the module had none.
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        norm.load_state_dict(state)
    getattr(state, modules.METADATA)[""]["version"] = 1
    norm.load_state_dict(state)
