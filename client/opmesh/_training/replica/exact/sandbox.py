"""The surroundings of a step that is only being tried: repeatable, silent, and without effect."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import numpy as np
import torch

from opmesh._session.call_context import TrialEnded, leaves_no_trace
from opmesh._tensor.remote import RemoteTensor
from opmesh._training.replica.rollback import copy_of, write_back
from opmesh_runtime.compat import dynamo
from opmesh_runtime.compat.dispatch import DispatchMode
from opmesh_runtime.compat.ops import OpOverload
from opmesh_runtime.engine.failures import memory_key
from opmesh_runtime.engine.invocation import passed_on
from opmesh_runtime.tensors.schema import Schema, leaves, schema_of


class Sandbox(DispatchMode):
    """A dispatch mode that makes random ops constant, and takes back writes to heavy tensors."""

    def __init__(self, heavy: Sequence[torch.Tensor], jitter: bool) -> None:
        """With `jitter`, each differentiable result is off by a little more than its rounding."""
        super().__init__()
        #: Whether the step has drawn numbers that no constant can stand in for.
        self.random = False
        #: The bounds of the indexes that the step has drawn. Those of rows differ in a share.
        self.bounds: set[int] = set()
        #: The epsilon of the least precise floats that the step has computed with.
        self.epsilon = 0.0
        self._jitter = torch.Generator().manual_seed(0) if jitter else None
        self._heavy: dict[int, list[torch.Tensor]] = {}
        for tensor in heavy:
            self._heavy.setdefault(memory_key(tensor), []).append(tensor)
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        for tensor, old in self._copies:
            write_back(tensor, old)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, OpOverload) or "c10d" in func.namespace:
            raise TrialEnded
        schema, kwargs = schema_of(func), kwargs or {}
        written = schema.written(args, kwargs)
        for tensor in written:
            if isinstance(tensor, RemoteTensor):
                raise TrialEnded
            self._copies += [(t, copy_of(t)) for t in self._heavy.pop(memory_key(tensor), ())]
        args, kwargs, without_dropout = _without_dropout(schema, args, kwargs)
        result = passed_on(func, args, kwargs)
        for tensor in leaves(result):
            if torch.is_tensor(tensor) and tensor.is_floating_point():
                self.epsilon = max(self.epsilon, _epsilon(tensor))
        if schema.random and not without_dropout:
            return self._constant(schema, args, kwargs, result)
        if self._jitter is not None and not written and not schema.view:
            self._disturb(result, args, self._jitter)
        return result

    def _constant(self, schema: Schema, args: Any, kwargs: dict[str, Any], drawn: Any) -> Any:
        """A typical value, which is the same for a row whichever share it is in."""

        def given(name: str, default: Any) -> Any:
            value = schema.argument(name, args, kwargs) if name in schema.argument_names else None
            return default if value is None else value

        match schema.base_name.removeprefix("aten::").removesuffix("_").removesuffix("_like"):
            case "bernoulli":
                value = given("p", args[0] if drawn is not args[0] else 0.5)
                value = value if drawn.is_floating_point() else value >= 0.5
            case "normal" | "randn":
                value = given("mean", 0.0) + 0.5 * given("std", 1.0)
            case "uniform" | "rand":
                value = 0.6 * given("from", 0.0) + 0.4 * given("to", 1.0)
            case "exponential":
                value = 1 / given("lambd", 1.0)
            case "random" if drawn.numel() == 1:  # A choice for the whole batch.
                value = given("from", 0)
            case "randint" if isinstance(high := given("high", None), int):
                self.bounds.add(high)
                value = (given("low", 0) + high) // 2
            case "randperm":
                self.bounds.add(len(drawn))
                value = torch.arange(len(drawn), device="cpu")
            case _:
                self.random = True
                return drawn
        return drawn.copy_(value) if torch.is_tensor(value) else drawn.fill_(value)

    def _disturb(self, result: Any, args: Any, generator: torch.Generator) -> None:
        if not any(torch.is_tensor(each) and each.requires_grad for each in args):
            return
        given = {memory_key(each) for each in args if torch.is_tensor(each)}
        for tensor in leaves(result):
            usable = type(tensor) is torch.Tensor and tensor.is_floating_point()
            if usable and tensor.layout is torch.strided and memory_key(tensor) not in given:
                step = _epsilon(tensor) * (1 if _epsilon(tensor) > 1e-4 else 8)
                signs = torch.randint(
                    -1, 2, tensor.shape, generator=generator, dtype=torch.int8, device="cpu"
                )
                tensor.addcmul_(tensor.nan_to_num(), signs.to(tensor), value=step)


def _epsilon(tensor: torch.Tensor) -> float:
    """An accelerator may round the operands of a float32 product to fewer bits."""
    if tensor.dtype is torch.float32 and not tensor.is_cpu:
        return 2.0**-10
    return float(torch.finfo(tensor.dtype).eps)


def _without_dropout(schema: Schema, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, bool]:
    names = ("p",) if "dropout" in schema.base_name else ("dropout_p", "dropout")
    for name in names:
        if name in schema.argument_names:
            at = schema.argument_names.index(name)
            if at < len(args):
                return (*args[:at], 0.0, *args[at + 1 :]), kwargs, True
            return args, {**kwargs, name: 0.0}, True
    return args, kwargs, False


def host_randomness() -> int:
    """A number that changes when Python's or NumPy's global generator is drawn from."""
    _, keys, *rest = np.random.get_state()
    return zlib.crc32(repr((hash(random.getstate()[1]), rest)).encode() + bytes(np.asarray(keys)))


class _MutedStream:
    """Stands in for stdout or stderr, and drops what a trial writes."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return len(text) if leaves_no_trace() else self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class _ProcessPatches:
    """What trials change for the whole process. Replicas that share one overlap in any order."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the fields below.
        self._trials = 0
        self._changes = contextlib.ExitStack()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            self._trials += 1
            if self._trials == 1:
                self._begin()
        try:
            yield
        finally:
            with self._lock:
                self._trials -= 1
                if not self._trials:
                    self._changes.close()

    def _begin(self) -> None:
        for name in ("stdout", "stderr"):
            setattr(sys, name, quiet := _MutedStream(getattr(sys, name)))
            self._changes.callback(_put_back, name, quiet)
        if dynamo.is_loaded():  # Other shapes would have it compile again.
            self._changes.enter_context(torch.compiler.set_stance("force_eager"))


def _put_back(name: str, quiet: _MutedStream) -> None:
    if getattr(sys, name) is quiet:
        setattr(sys, name, quiet.stream)


#: A scope for a trial, which mutes its output and keeps `torch.compile` from compiling for it.
process_patches = _ProcessPatches().applied
