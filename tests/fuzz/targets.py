"""The fuzz targets. Each is a module with `SEEDS`, `mutate(data, chance)` and `check(data)`."""

import importlib

NAMES = (
    "device_names",
    "cluster_files",
    "tensors",
    "op_batches",
    "checkpoint_index",
    "streams",
    "votes",
)


def load(name):
    return importlib.import_module(f"tests.fuzz.{name}")
