from collections import deque
from collections.abc import MutableMapping

import torch

from opmesh._training.protocol import structure


class Pairs(MutableMapping):
    """A mapping whose shallow copy shares its entries."""

    def __init__(self, items):
        self.pairs = [list(pair) for pair in items.items()]

    def __getitem__(self, key):
        return dict(self.pairs)[key]

    def __setitem__(self, key, value):
        self.pairs[list(self).index(key)][1] = value

    def __delitem__(self, key):
        del self.pairs[list(self).index(key)]

    def __iter__(self):
        return (key for key, _ in self.pairs)

    def __len__(self):
        return len(self.pairs)


def test_cutting_a_custom_mapping_leaves_the_batch_as_it_was():
    batch = Pairs({"x": torch.arange(4)})
    share = structure.cut(batch, frozenset({"batch['x']"}), 1, 3)
    assert type(share) is Pairs
    assert (share["x"].tolist(), batch["x"].tolist()) == ([1, 2], [0, 1, 2, 3])


def test_joining_bounded_deques_drops_no_row():
    shares = [deque("ab", maxlen=2), deque("cd", maxlen=2)]
    assert structure.concatenate(shares, frozenset({"batch"})) == deque("abcd")


def test_paths_are_those_that_saved_input_states_have():
    batch = {"x": [torch.ones(1), [1, 2]], 0: ("a", "b")}
    paths = [path for path, _ in structure.leaves_with_path(batch)]
    assert paths == ["batch['x'][0]", "batch['x'][1]", "batch[0]"]
