"""Which program measures which rows, for which system."""

from __future__ import annotations

from dataclasses import dataclass, field

from benchmarks.rows import (
    COPY,
    DELAYED,
    ENCRYPTED,
    GPU,
    GROWING,
    LOCAL,
    OURS,
    REMOTE,
    SOCKET,
    SSL,
    STOCK,
    STREAM,
    UNITS,
)

#: Seconds each way, in the delayed rows.
DELAY = 0.005

#: What an opmesh worker chooses for itself, as variables that have any process do the same.
REUSING = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "MALLOC_ARENA_MAX": "4",
}
#: What it chooses while it holds a large replica. Any of these variables would stop it from
#: choosing, so in such rows opmesh gets none of them.
FRUGAL = {**REUSING, "MALLOC_MMAP_THRESHOLD_": str(1 << 20)}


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
    allocator: dict[str, str] = field(default_factory=REUSING.copy)

    @property
    def device(self) -> str:
        """The type of its workers' devices."""
        return "gpu" if self.rows[0].startswith(GPU) else "cpu"

    @property
    def delay(self) -> float:
        return DELAY if self.rows[0].startswith(DELAYED) else 0.0


def contestant_of(system: str) -> str:
    return system.partition(":")[0]


def _rows(*prefixes: str) -> tuple[str, ...]:
    return tuple(row for row in UNITS if row.startswith(prefixes))


_SMALL = ("ops", "round trip", "call", "calls")
_BULK, _REMOTE_BULK = ("put", "get"), ("remote put", "remote get")
_ENCRYPTED_BULK = ("encrypted put", "encrypted get")
_ALL_REDUCES, _STEPS, _FINE_TUNING = _rows("all-reduce"), _rows("step"), _rows("fine-tuning")
_LOGGED, _MEMBERS = _rows("logged"), _rows("growth of members")
# Each has processes of its own. What one kind leaves in the heap would be free for the next, whose
# smaller size would then seem to need next to nothing.
_GROWTHS = [_rows(f"growth of {kind}") for kind in GROWING if kind != "members"]
_NO_SHARED_MEMORY = {"OPMESH_SHARED_MEMORY": "0"}


def _over_tcp(work: str) -> tuple[str, ...]:
    return _rows(work, REMOTE + work, ENCRYPTED + work)


# TensorFlow, Gloo and DDP always use TCP, so one measurement fills a row and its remote form. No
# peer encrypts, and the encrypted rows repeat their remote figures.
ENTRIES = (
    Entry(OURS, "with_opmesh", (*_SMALL, *_BULK, *_ALL_REDUCES, *_STEPS, *_LOGGED)),
    Entry(OURS, "with_opmesh", _rows(REMOTE), None, {**_NO_SHARED_MEMORY, "OPMESH_TLS": "off"}),
    Entry(OURS, "with_opmesh", _rows(ENCRYPTED), None, _NO_SHARED_MEMORY),
    Entry(STREAM, "empty_stream", ("round trip", "call")),
    Entry(COPY, "floors", _BULK),
    Entry(SOCKET, "bare_sockets", (*_REMOTE_BULK, "remote all-reduce 64 MiB")),
    Entry(SSL, "bare_sockets", (*_ENCRYPTED_BULK, "encrypted all-reduce 64 MiB")),
    Entry("floor: shared memory", "floors", _ALL_REDUCES),
    Entry(LOCAL, "floors", _STEPS),
    Entry("TensorFlow", "with_tensorflow", (*_SMALL, *_BULK, *_REMOTE_BULK), "tensorflow-cpu"),
    Entry("torch RPC", "with_torch_rpc", (*_SMALL, *_BULK), "torch"),
    Entry(
        "torch RPC", "with_torch_rpc", _REMOTE_BULK + _ENCRYPTED_BULK, "torch", {"ONLY_TCP": "1"}
    ),
    Entry("Gloo", "with_torch_distributed", _over_tcp("all-reduce"), "torch"),
    Entry(OURS, "with_torch_distributed", _rows(STOCK)),
    Entry("DDP", "with_torch_distributed", (*_over_tcp("step"), *_LOGGED, *_rows(STOCK)), "torch"),
    Entry(OURS, "with_opmesh", _rows(DELAYED), None, _NO_SHARED_MEMORY),
    Entry("DDP", "with_torch_distributed", _rows(DELAYED), "torch"),
    Entry(OURS, "with_opmesh", _FINE_TUNING, allocator={}),
    Entry("DDP", "with_torch_distributed", _FINE_TUNING, "transformers", allocator=FRUGAL),
    Entry(OURS, "with_opmesh", _rows(GPU)),
    Entry("NCCL", "with_torch_distributed", _rows(f"{GPU}all-reduce"), "torch"),
    Entry("DDP", "with_torch_distributed", _rows(f"{GPU}step"), "torch"),
    Entry("Ray", "with_ray", (*_SMALL, *_BULK), "ray"),
    Entry("Monarch", "with_monarch", (*_SMALL, *_BULK), "torchmonarch"),
    Entry("Monarch: tensor engine", "with_monarch_tensors", ("ops",), "torchmonarch"),
    Entry(OURS, "opmesh_recovery", ("recovery",)),
    Entry("torchrun", "with_torchrun", ("recovery",), "torch"),
    Entry(OURS, "opmesh_sharded", _rows("sharded"), allocator={}),
    Entry("FSDP2", "with_fsdp", _rows("sharded"), "torch", allocator=FRUGAL),
    Entry(OURS, "opmesh_saves", ("pause in a save",), allocator={}),
    Entry(OURS, "opmesh_memory", _rows("memory"), allocator={}),
    Entry(
        "DDP",
        "with_ddp_memory",
        ("memory in training", "memory in a restore"),
        "torch",
        allocator=FRUGAL,
    ),
    Entry(OURS, "opmesh_distilgpt2", ("distilgpt2",)),
    Entry(OURS, "opmesh_counts", _rows("hand-offs", "bytecodes")),
    Entry(OURS, "opmesh_growth", ("idle worker", "idle coordinator"), allocator={}),
    *(Entry(OURS, "opmesh_growth", rows, allocator={}) for rows in _GROWTHS),
    Entry(OURS, "opmesh_members", _MEMBERS, allocator={}),
    Entry(OURS, "opmesh_idle", ("idle CPU",), allocator={}),
)
