"""The fuzz targets. Each is a module with `SEEDS`, `mutate(data, chance)` and `check(data)`.

One whose checks are slow also has `ROUNDS`, which shortens its run among the tests.
"""

import importlib

NAMES = (
    "device_names",
    "cluster_files",
    "tensors",
    "op_batches",
    "checkpoint_index",
    "streams",
    "votes",
    "ports",
    "dashboard",
    "command_lines",
    "ignore_files",
    "requirements",
    "manifests",
    "state_files",
    "job_folders",
    "activity",
    "checkpoint_folders",
    "weights",
    "input_states",
    "rendezvous",
    "control_sockets",
    "archives",
)


def load(name):
    return importlib.import_module(f"tests.fuzz.{name}")
