"""The rows of the results, and the targets that opmesh is held to."""

from __future__ import annotations

from dataclasses import dataclass

REMOTE, GPU = "remote ", "GPU "
OURS, TENTH = "opmesh", "opmesh: a tenth"
STREAM, LOCAL, BARE = "floor: empty gRPC stream", "floor: local", "floor: import torch"
FASTEST = "the fastest peer"
GROWING = ("ops", "handles", "bytes", "members")

UNITS = {
    "ops": "per s",
    "round trip": "µs",
    "call": "µs",
    "calls": "per s",
    "put": "GB/s",
    "get": "GB/s",
    "remote put": "GB/s",
    "remote get": "GB/s",
    "all-reduce 4 B": "ms",
    "all-reduce 1 MiB": "ms",
    "all-reduce 64 MiB": "ms",
    "remote all-reduce 64 MiB": "ms",
    "step h=64": "ms",
    "step h=1024": "ms",
    "remote step h=1024": "ms",
    "GPU all-reduce 4 B": "ms",
    "GPU all-reduce 1 MiB": "ms",
    "GPU all-reduce 64 MiB": "ms",
    "GPU step h=64": "ms",
    "GPU step h=1024": "ms",
    "distilgpt2": "ms",
    "recovery": "ms",
    **{f"memory in {when}": "times AdamW's" for when in ("training", "a join", "a restore")},
    **{
        f"growth of {kind} in {cost}": unit
        for kind in GROWING
        for cost, unit in (("time", "ms"), ("memory", "MiB"))
    },
    "idle worker": "MiB",
    "idle coordinator": "MiB",
}


@dataclass(frozen=True)
class Target:
    """A bound on opmesh's median in a row, beside that of the system `against`.

    Its kind is "speed" (at least that many times as fast), "cost" (at most that many times the
    time or memory) or "excess" (at most that much more, or that much if it is against nothing).
    """

    row: str
    kind: str
    bound: float
    against: str | None


TARGETS = (
    Target("ops", "speed", 4, FASTEST),
    Target("ops", "speed", 12, "TensorFlow"),
    Target("round trip", "cost", 1.5, STREAM),
    Target("round trip", "speed", 2, "TensorFlow"),
    Target("call", "cost", 1.5, STREAM),
    Target("call", "speed", 2, "TensorFlow"),
    Target("calls", "speed", 2, FASTEST),
    Target("put", "speed", 1.5, FASTEST),
    Target("get", "speed", 1.5, FASTEST),
    Target("remote put", "speed", 1.5, "TensorFlow"),
    Target("remote put", "speed", 0.6, "torch RPC"),
    Target("remote get", "speed", 1.5, "TensorFlow"),
    Target("remote get", "speed", 0.6, "torch RPC"),
    Target("all-reduce 4 B", "speed", 1, "Gloo"),
    Target("all-reduce 1 MiB", "speed", 2.5, "Gloo"),
    Target("all-reduce 64 MiB", "speed", 2.5, "Gloo"),
    Target("remote all-reduce 64 MiB", "speed", 0.85, "Gloo"),
    Target("step h=64", "speed", 1.5, "DDP"),
    Target("step h=1024", "speed", 1.15, "DDP"),
    Target("remote step h=1024", "speed", 0.9, "DDP"),
    Target("distilgpt2", "cost", 1.15, LOCAL),
    Target("recovery", "cost", 0.25, "torchrun"),
    Target("memory in training", "excess", 1.4, None),
    Target("memory in a join", "excess", 1.5, None),
    Target("memory in a restore", "excess", 1.5, None),
    *(Target(row, "cost", 12, TENTH) for row in UNITS if row.startswith("growth")),
    Target("idle worker", "excess", 80, BARE),
    Target("idle coordinator", "excess", 100, None),
)
