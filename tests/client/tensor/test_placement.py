"""Where ops run, and what their tensors share."""

import pytest
import torch
from torch.testing import assert_close

import opmesh as om
from tests.support import HOST, ON_CPUS, W0, W1, full, metric

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("cluster")]


def test_a_tensor_made_on_one_worker_is_used_on_another():
    with om.device(W0):
        a = torch.ones(2, 2)
    with om.device(W1):
        product = a @ a
    assert (om.device_of(a), om.device_of(product)) == (full(W0), full(W1))
    assert product.tolist() == [[2, 2], [2, 2]]


def test_bytes_go_from_worker_to_worker_and_not_through_the_client(cluster):
    from opmesh._session import process

    received = process.client().engine.metrics.received_bytes._value
    before = [metric(cluster, task, "opmesh_received_bytes_total") for task in (W0, W1)]
    with om.device(W0):
        a = torch.ones(2048, 1024)
    with om.device(W1):
        assert (a + a).sum().item() == 2 * a.numel()
    after = [metric(cluster, task, "opmesh_received_bytes_total") for task in (W0, W1)]
    assert a.nbytes <= after[1] - before[1] < 1.1 * a.nbytes
    assert after[0] - before[0] < 100_000
    assert received.get() < 100_000


def test_with_no_scope_an_op_runs_where_its_first_remote_input_lives():
    a, b = om.to(torch.ones(2), W0), om.to(torch.ones(2), W1)
    assert om.device_of(a + b) == full(W0)
    assert om.device_of(torch.ones(2) + b + a) == full(W1)
    assert om.device_of(torch.ones(2)) == HOST


def test_views_and_writes_run_where_their_target_lives_whatever_the_scope():
    x, local = om.to(torch.zeros(4), W0), torch.zeros(4)
    with om.device(W1):
        view = x[1:3]
        view.add_(torch.ones(2))
        local.add_(x)
    assert om.device_of(view) == full(W0)
    assert type(local) is torch.Tensor
    assert x.tolist() == local.tolist() == [0, 1, 1, 0]


@pytest.mark.skipif(not ON_CPUS, reason="names without a type mean CPUs")
def test_nested_scopes_merge_and_none_clears_them():
    with om.device("/job:worker"):
        assert om.device_of(torch.ones(1)) == full(W0)
        with om.device("/task:1"), om.device("CPU:0"):
            assert om.device_of(torch.tensor([1.0])) == full(W1)
            with om.device(None):
                assert type(torch.ones(1)) is torch.Tensor
        assert om.device_of(torch.ones(1)) == full(W0)
    assert om.host_of(W1) == full(W1)


def aliasing(x):
    row, column, flat = x[1], x.t()[2], x.view(-1)
    row.mul_(10)
    column += 1
    torch.add(flat[:3], flat[3:6], out=flat[6:9])
    x[0, ::2] = -1
    grown = x.new_empty(0)
    torch.mul(x, 2, out=grown)
    turned = x.clone()
    under = turned[0]
    turned.t_().unsqueeze_(0)
    turned[0, 1, 0] = 7
    copied = x.t().reshape(-1)
    copied.zero_()
    x.diagonal().copy_(torch.tensor([5.0, 6.0, 7.0]))
    x.detach()[2].neg_()
    return x, row, column, flat, grown, turned, under, copied


def test_views_in_place_ops_and_out_alias_as_they_do_locally():
    start = torch.arange(12.0).view(3, 4)
    for remote, local in zip(aliasing(om.to(start, W0)), aliasing(start), strict=True):
        assert (remote.shape, remote.stride()) == (local.shape, local.stride())
        assert_close(om.fetch(remote), local)


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_a_copy_has_the_value_of_its_place_in_the_program(size):
    x = om.to(torch.zeros(size), W0)
    copies = []
    for _ in range(5):
        copies.append(om.to(x, W1))
        x.add_(1)
    assert [copy.mean().item() for copy in copies] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_a_local_tensor_may_change_just_after_an_op_used_it(size):
    remote, local = om.to(torch.zeros(size), W0), torch.ones(size)
    total = remote + local
    local.fill_(100)
    assert total.mean().item() == 1


def test_an_unknown_device_is_refused_with_those_that_exist():
    with pytest.raises(om.errors.InvalidArgumentError, match="unknown device") as raised:
        om.to(torch.ones(1), "/job:worker/task:7")
    assert full(W0) in str(raised.value)
    known = [HOST, full(W0), full(W1)]
    assert [name for name in om.list_devices() if name in known] == known
