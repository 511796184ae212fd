"""Which program measures which rows, for which system."""

from __future__ import annotations

from dataclasses import dataclass, field

from benchmarks.rows import GPU, LOCAL, OURS, REMOTE, STREAM, UNITS


@dataclass(frozen=True)
class Entry:
    """One run of a module of `benchmarks.contestants`.

    A system named like "Ray: NumPy" is a variant of the contestant before the colon. A peer names
    its `package`, and runs in the peers' environment.
    """

    system: str
    module: str
    rows: tuple[str, ...]
    package: str | None = None
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def device(self) -> str:
        """The type of its workers' devices."""
        return "gpu" if self.rows[0].startswith(GPU) else "cpu"


def contestant_of(system: str) -> str:
    return system.partition(":")[0]


def _rows(*prefixes: str) -> tuple[str, ...]:
    return tuple(row for row in UNITS if row.startswith(prefixes))


_SMALL = ("ops", "round trip", "call", "calls")
_BULK, _REMOTE_BULK = ("put", "get"), ("remote put", "remote get")
_ALL_REDUCES, _STEPS = _rows("all-reduce"), _rows("step")
_MEMBERS = _rows("growth of members")
_REMOTE_ALL_REDUCE, _REMOTE_STEP = "remote all-reduce 64 MiB", "remote step h=1024"

# TensorFlow, Gloo and DDP always use TCP, so one measurement fills a row and its remote form.
ENTRIES = (
    Entry(OURS, "with_opmesh", (*_SMALL, *_BULK, *_ALL_REDUCES, *_STEPS)),
    Entry(OURS, "with_opmesh", _rows(REMOTE), environment={"OPMESH_SHARED_MEMORY": "0"}),
    Entry(STREAM, "empty_stream", ("round trip", "call")),
    Entry("floor: memory copy", "floors", _BULK),
    Entry("floor: socket", "floors", _REMOTE_BULK),
    Entry("floor: shared memory", "floors", _ALL_REDUCES),
    Entry(LOCAL, "floors", _STEPS),
    Entry("TensorFlow", "with_tensorflow", (*_SMALL, *_BULK, *_REMOTE_BULK), "tensorflow-cpu"),
    Entry("torch RPC", "with_torch_rpc", (*_SMALL, *_BULK), "torch"),
    Entry("torch RPC", "with_torch_rpc", _REMOTE_BULK, "torch", {"ONLY_TCP": "1"}),
    Entry("Gloo", "with_torch_distributed", (*_ALL_REDUCES, _REMOTE_ALL_REDUCE), "torch"),
    Entry("DDP", "with_torch_distributed", (*_STEPS, _REMOTE_STEP), "torch"),
    Entry(OURS, "with_opmesh", _rows(GPU)),
    Entry("NCCL", "with_torch_distributed", _rows(f"{GPU}all-reduce"), "torch"),
    Entry("DDP", "with_torch_distributed", _rows(f"{GPU}step"), "torch"),
    Entry("Ray", "with_ray", (*_SMALL, *_BULK), "ray"),
    Entry("Monarch", "with_monarch", (*_SMALL, *_BULK), "torchmonarch"),
    Entry("Monarch: tensor engine", "with_monarch_tensors", ("ops",), "torchmonarch"),
    Entry(OURS, "opmesh_recovery", ("recovery",)),
    Entry("torchrun", "with_torchrun", ("recovery",), "torch"),
    Entry(OURS, "opmesh_memory", _rows("memory")),
    Entry("DDP", "with_ddp_memory", ("memory in training", "memory in a restore"), "torch"),
    Entry(OURS, "opmesh_distilgpt2", ("distilgpt2",)),
    Entry(OURS, "opmesh_growth", tuple(r for r in _rows("idle", "growth") if r not in _MEMBERS)),
    Entry(OURS, "opmesh_members", _MEMBERS),
)
