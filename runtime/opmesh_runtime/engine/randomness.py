"""Gives each logical device a random stream of its own, though PyTorch has one per hardware."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from opmesh_runtime.base.errors import ResourceExhaustedError
from opmesh_runtime.base.ids import RecentIds
from opmesh_runtime.compat.dispatch import (
    DispatchMode,
    dispatch_modes,
    no_dispatch,
    no_torch_function,
)
from opmesh_runtime.compat.dynamo import never_compile
from opmesh_runtime.compat.ops import function_schema
from opmesh_runtime.devices.device import Device, GeneratorLike
from opmesh_runtime.engine.invocation import passed_on
from opmesh_runtime.tensors.schema import Schema, schema_of

# Held while the process's generator stands in for a device's.
_borrowing = threading.Lock()
# Each is 5 KB.
_STATES_KEPT = 2048


class RandomStream:
    """One context's stream on one device. PyTorch's generators lock themselves."""

    def __init__(self, device: Device, is_process_stream: bool) -> None:
        self._device = device
        #: It is the generator that a worker's ops use anyway, so functions need no help.
        self.is_process_stream = is_process_stream
        self.seeded = False
        self._default = device.default_generator()
        self._generator = self._default if is_process_stream else device.new_generator()
        if not is_process_stream:
            self._generator.seed()
        self._lock = threading.Lock()  # Guards the two fields below.
        self._states: dict[int, torch.Tensor] = {}
        self._forgotten = RecentIds()
        self._next = threading.local()  # What `prepare` has asked of each lane's next draw.

    @staticmethod
    def from_seed(device: Device, seed: int) -> RandomStream:
        """A stream apart from the device's."""
        stream = RandomStream(device, is_process_stream=False)
        stream.seed(seed)
        return stream

    @property
    def _serves_functions(self) -> bool:
        return self.seeded or self.is_process_stream

    def copy(self) -> RandomStream:
        """A stream that will draw what this one would from now on."""
        stream = RandomStream(self._device, is_process_stream=False)
        stream.restore(self._generator.get_state(), own=True)
        return stream

    def seed(self, seed: int) -> None:
        digest = hashlib.sha256(f"{seed} {self._device.name}".encode()).digest()
        self._generator.manual_seed(int.from_bytes(digest[:8], "little"))
        self.seeded = True

    def state(self) -> tuple[torch.Tensor, bool]:
        """Its generator's, and whether functions draw from that one as ops do."""
        return self._generator.get_state(), self._serves_functions

    def restore(self, state: torch.Tensor, own: bool) -> None:
        """Goes on from a `state`."""
        self._generator.set_state(state)
        self.seeded = own

    def mark(self) -> torch.Tensor | None:
        """For `rewind`. None while functions share the process's generator with other devices."""
        return self._generator.get_state() if self._serves_functions else None

    def rewind(self, mark: torch.Tensor | None) -> None:
        if mark is not None:
            self._generator.set_state(mark)

    def fork(self, seed: int) -> None:
        """Has functions draw from that seed, if they draw from it at all. `mark` it first."""
        if self._serves_functions:
            self._generator.manual_seed(seed)

    def prepare(self, ticket: int, again: bool) -> None:
        """Has this thread's next draw remembered under the ticket, or made as it was then."""
        with self._lock:
            state = self._states.get(ticket) if again else None
            if again and state is None and ticket in self._forgotten:
                raise ResourceExhaustedError(
                    f"{self._device.name} has made over {_STATES_KEPT} checkpointed random draws "
                    "since the one that is being recomputed. Call backward() sooner."
                )
        self._next.request = (ticket, state)

    def draw(self, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a random op on this stream, unless the call names a generator."""
        ticket, state = vars(self._next).pop("request", (0, None))
        if state is not None:
            again = self._device.new_generator()
            again.set_state(state)
            return self._draw(again, schema, args, kwargs)
        if ticket:
            with self._lock:
                self._states.pop(ticket, None)
                self._states[ticket] = self._generator.get_state()
                if len(self._states) > _STATES_KEPT:
                    self._forgotten.add(oldest := next(iter(self._states)))
                    del self._states[oldest]
        return self._draw(self._generator, schema, args, kwargs)

    def _draw(
        self, generator: GeneratorLike, schema: Schema, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if generator is self._default:
            return schema.op(*args, **kwargs)
        # In an accelerator's body the op may be on the CPU, which would refuse this generator.
        if not self._device.plain:
            return _draw_borrowing(generator, self._default, schema, args, kwargs)
        return draw_on_cpu(generator, schema, args, kwargs)


class _StreamMode(DispatchMode):
    """The mode that has a thread's draws come from a stream. A thread has one at most."""

    def __init__(self, stream: RandomStream) -> None:
        super().__init__()
        self.stream = stream

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """It sees only what compiled code runs. Otherwise PyTorch would not compile under it."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = schema_of(func)
        if not schema.random:
            return passed_on(func, args, kwargs or {})
        # A subclass goes first, and what it draws on plain tensors then comes here.
        return NotImplemented if types else self.stream.draw(schema, args, kwargs or {})


# It runs inside compiled functions too, where the compiler would take it for the user's code.
never_compile(_StreamMode.__torch_dispatch__.__code__)


def _active_mode() -> _StreamMode | None:
    return next((mode for mode in dispatch_modes() if type(mode) is _StreamMode), None)


def active_stream() -> RandomStream | None:
    """That of this thread's innermost `drawing_from`."""
    return None if (mode := _active_mode()) is None else mode.stream


@contextlib.contextmanager
def drawing_from(stream: RandomStream) -> Iterator[None]:
    """A scope in which this thread's ops draw from that stream. It slows every op."""
    if (mode := _active_mode()) is None:
        with _StreamMode(stream):
            yield
        return
    outer, mode.stream = mode.stream, stream
    try:
        yield
    finally:
        mode.stream = outer


def draw_ticket() -> int:
    """A number that a checkpoint draws again when it recomputes, and so can name another draw."""
    stream = active_stream()
    generator: Any = stream._generator if stream and stream._device.plain else None
    with no_dispatch(), no_torch_function():
        return int(torch.randint(1, 1 << 62, (), generator=generator, device="cpu"))


def draw_on_cpu(generator: GeneratorLike, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a random op on that generator, unless the call names one."""
    if not schema.draws:
        return schema.op(*args, **kwargs)
    if (seeded := _with_generator(schema)) is None:
        return _draw_borrowing(generator, torch.default_generator, schema, args, kwargs)
    if seeded.argument("generator", args, kwargs) is not None:
        return schema.op(*args, **kwargs)
    if (position := seeded.argument_names.index("generator")) >= len(args):
        return seeded.op(*args, **{**kwargs, "generator": generator})
    return seeded.op(*args[:position], generator, *args[position + 1 :], **kwargs)


def _draw_borrowing(
    generator: GeneratorLike, default: GeneratorLike, schema: Schema, args: Any, kwargs: Any
) -> Any:
    with _borrowing:
        kept = default.get_state()
        default.set_state(generator.get_state())
        try:
            return schema.op(*args, **kwargs)
        finally:
            generator.set_state(default.get_state())
            default.set_state(kept)


@functools.cache
def _with_generator(schema: Schema) -> Schema | None:
    """The overload that takes the same arguments, and a generator."""
    if "generator" in schema.argument_names:
        return schema

    def arguments(of: Schema) -> list[tuple[str, str]]:
        declared = function_schema(of.op).arguments
        return [(a.name, str(a.type)) for a in declared if a.name != "generator"]

    packet = schema.op.overloadpacket
    for overload in packet.overloads():
        other = schema_of(getattr(packet, overload))
        if "generator" in other.argument_names and arguments(other) == arguments(schema):
            return other
    return None
