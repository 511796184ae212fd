"""What opmesh relies on in PyTorch's pytree, and the walker that stands on it."""

import collections
import dataclasses
import types

import pytest
import torch

from opmesh_runtime.compat import pytree
from opmesh_runtime.tensors.trees import WALKER, TreeWalker, tree_leaves, tree_map

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True)
class Record:
    a: int
    b: int


class Row(list):
    pass


def test_pytree_maps_and_lists_an_ops_arguments():
    mapped = pytree.tree_map_only(int, str, ([1, 2.0], {"a": (3,)}))
    assert pytree.tree_leaves(mapped) == ["1", 2.0, "3"]


@pytest.mark.parametrize(
    "make",
    [
        lambda a, b: [a, (b,)],
        lambda a, b: {"z": a, "a": b},
        lambda a, b: collections.deque([a, b], 5),
        lambda a, b: collections.defaultdict(list, a=a, b=b),
        lambda a, b: collections.UserDict(a=a, b=b),
        lambda a, b: Row([a, b]),
        Pair,
        Record,
    ],
)
def test_a_container_keeps_its_type_and_the_original_is_not_written(make):
    tree = make(1, 2)
    assert tree_leaves(tree) == [1, 2]
    mapped = tree_map(lambda leaf: -leaf, tree)
    assert type(mapped) is type(tree) and repr(mapped) == repr(make(-1, -2))
    assert tree == make(1, 2)


def test_a_state_dict_keeps_its_metadata():
    state = torch.nn.Linear(1, 1).state_dict()
    assert tree_map(torch.neg, state)._metadata == state._metadata


def test_leaves_and_unchanged_tuples():
    leaves = [torch.Size([1]), "text", types.MappingProxyType({"a": 1}), Record]
    assert tree_leaves(leaves) == leaves
    pair = Pair(1, 2)
    assert tree_map(lambda leaf: leaf, pair) is pair


def test_a_list_that_holds_itself_is_entered_once():
    tree = [1]
    tree.append(tree)
    assert tree_leaves(tree) == [1]


def test_paths_read_like_the_code_that_reaches_a_leaf():
    tree = {"x": [Record(1, 2)]}
    texts = ["['x'][0].a", "['x'][0].b"]
    assert [pytree.keystr(path) for path, _ in WALKER.leaves_with_path(tree)] == texts
    assert WALKER.map_with_path(lambda path, _: pytree.keystr(path), tree) == {
        "x": [Record(*texts)]
    }


def test_a_subclass_chooses_the_containers():
    class Proxies(TreeWalker):
        def is_container(self, value):
            return isinstance(value, types.MappingProxyType)

    mapped = Proxies().map(len, types.MappingProxyType({"a": [7, 7]}))
    assert type(mapped) is types.MappingProxyType and mapped == {"a": 2}
