"""One thread issues every member's call, with arguments that are on another member's device."""

import pytest
import torch

import opmesh as om
from tests.client.collectives.collecting import ONES, failure_of, issue, issue_all
from tests.support import needs_checked_kernels

pytestmark = pytest.mark.any_device


def test_one_tensor_may_be_every_members_input(devices):
    x = om.to(ONES, devices[1])
    for step in range(1, 4):
        results = issue_all(devices[1:] + devices[:1], [x] * 3)
        x.add_(1)
        assert [result.tolist() for result in results] == [[3 * step] * 4] * 3


def test_a_member_may_be_several_instances_ahead(pair):
    x = om.to(ONES, pair[0])
    results = [issue(device, x, 2, instance=key) for device in pair for key in (1, 2)]
    assert [result.tolist() for result in results] == [[2] * 4] * 4


def test_sizes_and_keys_may_be_tensors_on_a_member(pair):
    size, *keys = [om.to(torch.tensor(number), pair[0]) for number in (2, 5, 6)]
    results = [issue(device, ONES, size, key, key) for device in pair for key in keys]
    assert [result.tolist() for result in results] == [[2] * 4] * 4


def test_an_input_may_be_another_members_result(pair):
    first = issue_all(pair, [ONES] * 2)
    second = issue_all(pair, [first[0]] * 2)
    assert [result.tolist() for result in second] == [[4] * 4] * 2


@needs_checked_kernels
def test_a_failed_input_is_raised_and_then_forgotten(pair):
    x = om.to(ONES, pair[0])[om.to(torch.tensor([9]), pair[0])]
    for result in issue_all(pair, [x] * 2):
        assert "out of bounds" in str(failure_of(result, (IndexError, om.errors.OpmeshError)))
    om.async_wait()


def test_a_timeout_behind_other_work_says_what_to_do(pair):
    x = om.to(ONES, pair[0])
    assert issue_all(pair, [ONES] * 2)[1].tolist() == [2] * 4
    first = issue(pair[0], x, 2, timeout=0.1)
    second = issue(pair[1], x + 1, 2)
    for result in (first, second):
        with pytest.raises(om.errors.DeadlineExceededError, match="inputs before the first call"):
            result.tolist()
