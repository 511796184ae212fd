import pytest
import torch

import opmesh as om
from tests.support import split_cpu


@pytest.fixture
def strategy(fresh):
    split_cpu(2)
    return om.MirroredStrategy()


def gathered(strategy, function, x):
    return strategy.gather(strategy.run(function, next(iter(strategy.distribute([x])))))


@pytest.mark.parametrize("rows", [1, 5, 6])
def test_a_list_with_numbers_for_each_row_comes_in_the_batchs_order(strategy, rows):
    x = torch.arange(rows * 3.0).view(rows, 3).double()
    got = gathered(strategy, lambda x: {"all": x.tolist(), "first": x[:, 0].long().tolist()}, x)
    torch.testing.assert_close(got, {"all": x, "first": x[:, 0].long()})


@pytest.mark.parametrize("rows", [4, 5])
def test_so_does_a_list_with_a_mean_for_each_row(strategy, rows):
    x = torch.arange(rows * 3.0).view(rows, 3).double()
    got = gathered(strategy, lambda x: [row.mean().item() for row in x], x)
    torch.testing.assert_close(got, x.mean(1))


def test_a_loss_and_an_accuracy_are_not_taken_for_two_rows(strategy):
    def step(x):
        loss = torch.nn.functional.cross_entropy(x, x.argmax(1))
        return [loss.item(), (x[:, 0] == 0).float().mean().item()]

    _, accuracies = gathered(strategy, step, torch.eye(4))
    assert accuracies.tolist() == [0.5, 1]


@pytest.mark.parametrize(("kind", "rows"), [(list, 5), (tuple, 4)])
def test_separate_numbers_each_make_a_vector(strategy, kind, rows):
    got = gathered(strategy, lambda x: kind([len(x), 7]), torch.zeros(rows))
    assert [each.tolist() for each in got] == [[rows - 2, 2], [7, 7]]


def test_what_does_not_join_is_pointed_to_the_values(strategy):
    for function in (lambda x: [None] * len(x), lambda x: torch.zeros(1, len(x))):
        with pytest.raises(om.errors.InvalidArgumentError, match=r"`\.values`"):
            gathered(strategy, function, torch.zeros(5))
