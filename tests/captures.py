"""Ways in which a program changes what a function has captured. Each gives `read` and `change`."""

import array
import collections
import functools
import types

import numpy as np
import torch


def nested_attribute():
    config = types.SimpleNamespace(loss=types.SimpleNamespace(weights=[{"a": 1}]))
    return lambda: config.loss.weights[0]["a"], lambda v: config.loss.weights[0].update(a=v)


def new_key():
    table = {1: None}
    return lambda: sum(table), lambda v: (table.clear(), table.setdefault(v))


def containers():
    held = ({1}, collections.deque([1]), bytearray(1), array.array("i", [1]))

    def change(v):
        held[0].add(v), held[1].append(v), held[2].append(v), held[3].append(v)

    return lambda: sum(map(sum, held)), change


def numpy_array():
    values = np.ones((300, 100)).T
    return lambda: values.sum().item(), lambda v: values.__setitem__((5, 7), v)


def tensor_through_data():
    values = torch.ones(3, 2).t()
    return lambda: values.sum().item(), lambda v: values.data.fill_(v)


def tensor_through_numpy():
    values = torch.ones(3)
    view = values.numpy()
    return lambda: values.sum().item(), lambda v: view.fill(v)


def module_attribute():
    model = torch.nn.Sequential(torch.nn.LeakyReLU(1))
    return (
        lambda: model(-torch.ones(())).item(),
        lambda v: setattr(model[0], "negative_slope", v),
    )


def slots():
    class Config:
        __slots__ = ("weight",)

    config = Config()
    config.weight = 1
    return lambda: config.weight, lambda v: setattr(config, "weight", v)


def class_attribute():
    class Config:
        weight = 1

    return lambda: Config.weight, lambda v: setattr(Config, "weight", v)


def list_in_a_class():
    class Config:
        weights = [1]  # noqa: RUF012

    return lambda: sum(Config.weights), lambda v: Config.weights.append(v)


def new_global_of_a_module():
    settings = types.ModuleType("settings")
    return lambda: getattr(settings, "weight", 1), lambda v: setattr(settings, "weight", v)


def variable():
    weight = 1

    def change(v):
        nonlocal weight
        weight = v

    return lambda: weight, change


def default_argument():
    def read(weights=[1]):  # noqa: B006
        return sum(weights)

    return read, lambda v: read.__defaults__[0].append(v)


def partial_argument():
    weights = [1]
    return functools.partial(sum, weights), lambda v: weights.append(v)


CHANGES = [value for value in list(globals().values()) if isinstance(value, types.FunctionType)]
