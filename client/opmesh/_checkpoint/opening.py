"""Reads a checkpoint's index, and verifies all of its shards."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from opmesh._checkpoint import calls, folder, index, randomness, shards
from opmesh._checkpoint.decoding import Decoder
from opmesh._checkpoint.fitting import Shapes
from opmesh._checkpoint.protocol import Gradients
from opmesh._checkpoint.stored import NUMPY, File, Stored
from opmesh._checkpoint.trees import Key
from opmesh._session.ambient import home_name
from opmesh._tensor import scope
from opmesh_runtime.base.device_spec import DeviceSpec
from opmesh_runtime.base.errors import DataLossError


class Process(NamedTuple):
    """What was saved for one process of a script."""

    random: randomness.States
    #: Its own states of the objects at these keys. The chief has none.
    objects: dict[Key, Any]


class Checkpoint(NamedTuple):
    """Its tensors are still `Stored`."""

    state: dict[Any, Any]
    processes: list[Process]
    shapes: Shapes
    #: By the key of the object that had them.
    gradients: dict[Key, Gradients]


def open_checkpoint(place: str, io_device: str | DeviceSpec | None) -> Checkpoint:
    home = scope.resolve(home_name() if io_device is None else io_device)
    text = calls.on(home, folder.read_index, place)
    while True:
        document = index.parse(text, place)
        files = {}
        try:
            for name, shard in document["shards"].items():
                path = os.path.join(place, name)
                stamp, forms = calls.on(home, shards.verify, path, shard["bytes"], shard["sha256"])
                file = File(path, stamp, home.name, calls.task_of(home), io_device is not None)
                files[name] = (file, forms)
            break
        except DataLossError:
            # A save may have replaced it meanwhile.
            earlier, text = text, calls.on(home, folder.read_index, place)
            if text == earlier:
                raise
    return interpret(document, files, place)


def interpret(
    document: dict[str, Any], files: Mapping[str, tuple[File, dict[str, shards.Form]]], place: str
) -> Checkpoint:
    """For a parsed index whose shards have been verified."""
    decoder = Decoder(files)
    with index.understanding(place):
        state = decoder.decode(document["state"])
        if not isinstance(state, dict):
            raise ValueError("its state is not a dict")
        processes = [
            Process(each["random"], dict(each["objects"]))
            for each in decoder.decode(document["processes"])
        ]
        for process in processes:
            randomness.check(process.random)
        gradients = decoder.decode(document["gradients"]) if "gradients" in document else {}
        for own in gradients.values():
            if not all(isinstance(each, Stored) and each.layout != NUMPY for each in own.values()):
                raise ValueError("a gradient is not a tensor")
    return Checkpoint(state, processes, decoder.parameter_shapes, gradients)
