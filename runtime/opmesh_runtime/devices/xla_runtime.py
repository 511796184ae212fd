"""Loads torch_xla, and keeps apart the threads that use one of its devices."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.util
import itertools
import os
import re
import secrets
import struct
import threading
import weakref
from collections import Counter
from collections.abc import Iterator

import torch

from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import FailedPreconditionError, OpmeshError
from opmesh_runtime.compat.backends import xla_bindings
from opmesh_runtime.compat.dispatch import no_dispatch, no_torch_function
from opmesh_runtime.tensors import faults

INSTALL = (
    "Install the `xla` extra, which brings torch_xla and the torch 2.9 that it needs: "
    "pip install '.[xla]' in opmesh's source."
)
# A loop that never waits must not record without end. Past the first count, its graph is cut before
# the op with which it began, so that the cuts come to repeat. At the second, it is cut anywhere.
_ENOUGH_OPS, _MOST_OPS = 1024, 8192


def is_installed() -> bool:
    return importlib.util.find_spec("torch_xla") is not None


def load(wanted: int | None) -> None:
    """Imports torch_xla without starting its runtime, so that the process may still fork."""
    if not is_installed():
        raise FailedPreconditionError(f"XLA devices need torch_xla, which is missing. {INSTALL}")
    if importlib.util.find_spec("libtpu") is None:
        os.environ.setdefault("PJRT_DEVICE", "CPU")
    # A graph's identity includes which inputs it may overwrite, and uploaded ones never count. So
    # a step would compile again after its first run, and after each restore.
    os.environ.setdefault("XLA_ENABLE_PARAM_ALIASING", "0")
    if wanted is not None:
        os.environ.setdefault("CPU_NUM_DEVICES", str(wanted))
    try:
        xla_bindings()
    except ImportError as error:
        raise FailedPreconditionError(
            f"torch_xla does not load beside torch {torch.__version__}: {error}. {INSTALL}"
        ) from None


def start(wanted: int | None) -> int:
    """Starts the runtime, and returns how many devices it has. Without a TPU, they are CPUs."""
    load(wanted)
    native = xla_bindings()
    # Or a scalar that passes through 0 or 1, as a learning rate may, would compile a new graph.
    native.set_special_scalars(False)
    count = len(native.devices())
    for index in range(count):  # They would all start from one seed.
        native.set_seed(secrets.randbits(63), f"xla:{index}")
    return count


class Seed:
    """A generator for XLA, whose whole random state is one integer."""

    _value = 0

    def seed(self) -> None:
        self.manual_seed(secrets.randbits(63))

    def manual_seed(self, seed: int) -> None:
        self._value = seed

    def current(self) -> int:
        return self._value

    def get_state(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(self.current().to_bytes(8, "little")), dtype=torch.uint8)

    def set_state(self, state: torch.Tensor) -> None:
        self.manual_seed(int.from_bytes(bytes(state.tolist()), "little"))


class DeviceSeed(Seed):
    """The generator from which one XLA device draws."""

    def __init__(self, name: str) -> None:
        self._name = name
        # Guards the field below. A link's reader seeds, so it is never held while a graph compiles.
        self._lock = threading.Lock()
        self._kept: int | None = None

    def manual_seed(self, seed: int) -> None:
        with self._lock:
            if self._kept is None:
                xla_bindings().set_seed(seed, self._name)
            else:
                self._kept = seed

    def current(self) -> int:
        with self._lock:
            return self._running() if self._kept is None else self._kept

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """For a launch, which reseeds, and so would make all later draws depend on the cuts."""
        with self._lock:
            self._kept = self._running()
        try:
            yield
        finally:
            with self._lock:
                seed, self._kept = self._kept, None
                xla_bindings().set_seed(seed, self._name)

    def _running(self) -> int:
        return int(xla_bindings().get_seed(self._name))


class Tracer:
    """A scope in which a thread records ops for one device.

    Launching rewrites every pending tensor of the device, which is not safe while another thread
    records. It never has to happen at a given moment, since reading a tensor computes it too, so it
    is left out then. That way no thread waits for another's code.
    """

    def __init__(self, device: torch.device) -> None:
        self._name = str(device)
        self.seed = DeviceSeed(self._name)
        self._lock = threading.Lock()  # Guards the field below, and is held while launching.
        self._inside = Counter[int]()
        # Those noted since the last launch. Only a thread that is inside, or launching, uses it.
        self._noted = weakref.WeakValueDictionary[int, torch.Tensor]()
        # The first eager op since the last launch, and their number. A race only moves a cut.
        self._first: object = None
        self._count = 0
        #: Why a graph last failed. Its tensors have no data, and do not say why when they are read.
        self.fault: OpmeshError | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._inside[threading.get_ident()] += 1

    def __exit__(self, *exception: object) -> None:
        me = threading.get_ident()
        with self._lock:
            self._inside[me] -= 1
            if not self._inside[me]:
                del self._inside[me]

    def is_due(self, op: object) -> bool:
        """Counts an eager op, and says whether to launch before it."""
        self._count += 1
        if self._count == 1:
            self._first = op
        return self._count > (_ENOUGH_OPS if op is self._first else _MOST_OPS)

    def note(self, tensor: torch.Tensor) -> None:
        """Inside the scope: told of each tensor that may be a result of the next graph."""
        self._noted[id(tensor)] = tensor

    def launch(self, wait: bool) -> None:
        with self._lock:
            self._count = 0
            if self._inside.keys() - {threading.get_ident()}:
                return
            try:
                noted = list(self._noted.values())
                self._noted.clear()
                _label = self._label(noted)  # It is part of the graph for as long as it lives.
                with self.seed.kept():
                    # `torch_xla.sync` would launch other threads' devices too.
                    xla_bindings().step_marker(self._name, [], wait=wait, reset_scope=False)
            except RuntimeError as error:
                self.fault = faults.classify(error, f"A graph on {self._name}")
                raise error_codec.fresh(self.fault) from None

    def computed(self, tensor: torch.Tensor) -> torch.Tensor:
        """Inside the scope: the tensor, or if it is pending, a copy that is not.

        Reading a pending tensor would run a graph that has no label.
        """
        native = xla_bindings()
        if not native.are_pending([tensor])[0]:
            return tensor
        copy = tensor.clone()  # Computing rewrites a tensor, and other threads may be using this.
        if (label := self._label([copy])) is not None:
            native.sync([copy, label], [], wait=True, sync_xla_data=False)
        return copy

    def _label(self, results: list[torch.Tensor]) -> torch.Tensor | None:
        """An empty tensor whose shape stands for the wiring of the graph behind some results.

        torch_xla finds a compiled graph by a hash that misses which of two like values an op reads,
        so it may run the wrong one. A result's shape is part of that hash.
        """
        native = xla_bindings()
        needs = native.are_pending(results)
        pending = sorted(itertools.compress(results, needs), key=native.tensor_id)
        if not pending:
            return None
        digest = wiring_digest(native.graph_text(pending))
        with no_dispatch(), no_torch_function():
            # Equal scalars are one parameter, so this is one that no program is likely to have.
            shape = (0, *struct.unpack("<3H", digest[:6]))
            return torch.full(shape, -29_443, dtype=torch.int16, device=self._name)


_tracers: dict[torch.device, Tracer] = {}


def tracer(device: torch.device) -> Tracer:
    return _tracers.get(device) or _tracers.setdefault(device, Tracer(device))


_NODE = re.compile(r"^ *%(\d+) = (.*)$", re.MULTILINE)
_OPERAND = re.compile(r"%(\d+)")
_RESULT = re.compile(r"ROOT=(\d+)")


def wiring_digest(graph: str) -> bytes:
    """Hashes which input each op reads, in a graph as torch_xla prints it.

    torch_xla's own hash covers the tree of ops behind each result, in which all inputs of one shape
    look alike. See https://github.com/pytorch/xla/issues/8353.

    An op that is recorded twice counts as it does when shared. A step's first run and its later
    ones differ in just that way, and should compile once.
    """
    inputs = itertools.count()
    nodes: dict[str, bytes] = {}
    results: dict[int, bytes] = {}
    for number, rest in _NODE.findall(graph):
        if "xla::device_data(" in rest:
            content = b"input %d" % next(inputs)
        else:
            content = b"op " + b"".join(nodes[operand] for operand in _OPERAND.findall(rest))
        nodes[number] = hashlib.sha256(content).digest()
        if result := _RESULT.search(rest):
            results[int(result[1])] = nodes[number]
    return hashlib.sha256(b"".join(results[place] for place in sorted(results))).digest()
