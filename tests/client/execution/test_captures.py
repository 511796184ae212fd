"""A function sees what it has captured as that is at each call."""

import collections
import dataclasses
import gc
import random
import types
import weakref

import numpy as np
import pytest
import torch

import opmesh as om
from opmesh._functions.serialized import SerializedFunction
from opmesh._session import ambient
from tests.captures import CHANGES
from tests.support import W0

pytestmark = pytest.mark.any_device


@pytest.mark.parametrize("make", CHANGES)
def test_a_change_between_calls_is_seen(pair, make):
    read, change = make()
    function = om.function(read)
    for value in (2, 3, 2):
        with om.device(pair[0]):
            assert function() == om.remote_call(read, target=pair[0]) == read()
        change(value)


@pytest.mark.parametrize("make", CHANGES)
def test_what_a_body_changes_does_not_last(cluster, make):
    read, change = make()
    function = om.function(lambda value: (read(), change(value))[0])
    with om.device(W0):
        assert [function(value) for value in (2, 3, 4)] == [read()] * 3


@dataclasses.dataclass
class Config:
    weight: float = 1.0


def test_an_unchanged_function_is_pickled_and_unpickled_once(cluster):
    held = [Config(), np.ones(9999), torch.nn.Linear(2, 2), collections.deque([1]), random.Random()]

    def where():
        return id(held), held[2](torch.ones(2)).shape, held[4].random()

    function = om.function(where)
    with om.device(W0):
        first, serialized = function()[0], function._serialized
        om.remote_call(Config, target=W0)
        assert [function()[0] for _ in range(3)] == [first] * 3
    assert function._serialized is serialized


def test_a_function_that_captures_only_code_and_constants_is_not_pickled_to_be_compared():
    scale = (1, "two")
    serialized = SerializedFunction(lambda: torch.ones(1) * scale[0] * Config().weight, "f")
    assert not serialized._guard._values


def test_two_functions_each_see_a_class_as_it_is_at_their_call(cluster):
    class Base:
        level = 1

        def read(self):
            return self.level

    first, second = om.function(lambda: Base().read()), om.function(lambda: -Base().read())
    with om.device(W0):
        assert first() == 1
        Base.level = 2
        assert second() == -2
        Base.level = 1
        assert first() == 1


def test_a_fresh_copy_shares_nothing_with_the_running_function(pair):
    seen = []

    def count(again):
        seen.append(None)
        fresh = ambient.current_body.get().fresh_function
        return [len(seen), *(fresh()(False)[0] for _ in range(2 * again)), len(seen)]

    assert om.remote_call(om.function(count), True, target=pair[0]) == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, random.Random.random),
        (np.random.default_rng, np.random.Generator.random),
        (torch.Generator().manual_seed, lambda g: torch.rand((), generator=g).item()),
    ],
)
def test_a_captured_generator_goes_on_from_call_to_call(pair, make, draw):
    generator, config = make(0), types.SimpleNamespace(step=0)
    function = om.function(lambda: (draw(generator), config.step))
    with om.device(pair[0]):
        draws = [function() for config.step in range(3)]
    assert draws == [(draw(generator), step) for step in range(3)]


def test_old_versions_of_a_function_are_forgotten(cluster):
    config = Config()

    def count():
        sessions = ambient.current_body.get().client.context.links.handlers()
        return sum(len(session._functions) for session in sessions) + 0 * config.weight

    function = om.function(count)
    with om.device(W0):
        function()
        first = weakref.ref(function._serialized)
        assert max(function() for config.weight in range(40)) < 8
    gc.collect()
    assert first() is None
