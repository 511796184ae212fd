"""An op with its constant arguments, decoded once and then run on any number of operands."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

import torch

from opmesh_protos.v1 import common_pb2, tensor_pb2, worker_pb2
from opmesh_runtime.base import error_codec, versions
from opmesh_runtime.base.errors import (
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    OpmeshError,
)
from opmesh_runtime.base.limits import MAX_NAME_CHARACTERS, MAX_OPERANDS
from opmesh_runtime.devices import rewrites
from opmesh_runtime.devices.device import Device
from opmesh_runtime.engine.randomness import RandomStream
from opmesh_runtime.engine.settings_gate import gate
from opmesh_runtime.tensors import codec, shared_state, values  # noqa: F401 - It defines ops.
from opmesh_runtime.tensors import schema as schemas
from opmesh_runtime.tensors.meta import Meta


class _Operand:
    """Stands for an operand: the tensors, then the integers and reals, and last the device."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class CompiledOp:
    """Its fields only settle, so lanes share it with no lock. A fault is raised in its turn."""

    def __init__(
        self,
        signature: worker_pb2.Signature,
        claim: codec.Claim | None,
        task: str,
        caller: common_pb2.Versions,
    ) -> None:
        self.name = signature.operation.name[:200]
        self.tensors, self.integers = signature.tensors, signature.integers
        self.reals, self.outputs = signature.reals, len(signature.outputs)
        if max(self.tensors, self.integers, self.reals, self.outputs) > MAX_OPERANDS:
            raise InvalidArgumentError(
                f"An op may have {MAX_OPERANDS:,} operands of a kind at most."
            )
        #: The handles that the message itself names. They are its tensor operands.
        self.handles: list[int] = []
        #: Which tensor operands it writes.
        self.written: list[int] = []
        self.view = False
        #: Its one result has been as predicted, and depends on nothing that can differ next time.
        self.proven = False
        #: Whether its result may have the default dtype. None until it has seen its operands.
        self._by_default: bool | None = None if gate.open else False
        self._fault: OpmeshError | None = None
        self._library = signature.operation.library[:MAX_NAME_CHARACTERS]
        self._task, self._caller = task, caller
        try:
            self._decode(signature, claim)
            self._bind()
        except OpmeshError as error:
            self._fault = error_codec.fresh(error)

    def run(
        self, operands: list[Any], device: Device, stream: RandomStream, gated: bool = False
    ) -> Any:
        if self._fault is not None:
            self._import_library()
        if self._by_default is not False and not gated and self._needs_default_dtype(operands):
            return gate.with_own_dtype(lambda: self.run(operands, device, stream, True))
        if self._flat is not None:
            args, kwargs = self._args.copy(), self._kwargs
            for position, index in self._flat:
                args[position] = operands[index]
        else:
            operands = [*operands, device.torch_device]
            args = _fill(self._args, operands)
            kwargs = {name: _fill(value, operands) for name, value in self._kwargs.items()}
        if not device.plain:
            kernel = stream.draw if self.schema.random else _call
            return device.compute(self.schema, args, kwargs, kernel)
        if self.schema.random:
            return stream.draw(self.schema, args, kwargs)
        return self._kernel(*args, **kwargs)

    def store(
        self, result: Any, first: int, table: dict[int, torch.Tensor], device: Device
    ) -> None:
        """Keeps the outputs under ids from `first`, laid out as the sender predicted."""
        if self._single is not None:
            table[first] = kept = self._conform(result, self._single, device)
            self.proven = kept is result and self._pointwise and device.plain
            return
        outputs = self.schema.outputs(result)
        if len(outputs) != len(self._expected):
            raise _mispredicted(f"{len(outputs)} results", str(len(self._expected)))
        for index, (output, meta) in enumerate(zip(outputs, self._expected, strict=True)):
            # Kernels and their meta kernels differ on the gradients that nobody asked for.
            if meta is None or output is None:
                continue
            if not device.plain and rewrites.is_private(self.schema, index):
                table[first + index] = device.adopt(output)
            else:
                table[first + index] = self._conform(output, meta, device)

    def _needs_default_dtype(self, operands: list[Any]) -> bool:
        """A body that is running beside it may have been given another."""
        if self._by_default is None:
            given = schemas.leaves([operands, self._args, list(self._kwargs.values())])
            dtypes = [t.dtype for t in given if isinstance(t, torch.Tensor)]
            results = [meta.dtype for meta in self._expected if meta is not None]
            self._by_default = not (
                any(isinstance(value, torch.dtype) for value in given)
                or any(map(_is_inexact, dtypes))
                or (results and not any(map(_is_inexact, results)))
            )
        return self._by_default

    def _conform(self, tensor: torch.Tensor, meta: Meta, device: Device) -> torch.Tensor:
        if tensor.shape != meta.shape or tensor.dtype is not meta.dtype:
            got = f"{tensor.dtype} {tuple(tensor.shape)}"
            raise _mispredicted(got, f"{meta.dtype} {meta.shape}")
        if device.plain:
            return self._restride(tensor, meta)
        tensor = device.adopt(tensor)
        if not device.assume(tensor, meta):
            device.hold(tensor := self._restride(tensor, meta))
        return tensor

    def _restride(self, tensor: torch.Tensor, meta: Meta) -> torch.Tensor:
        strides = tensor.stride()
        if strides == meta.strides:
            return tensor
        axes = zip(meta.shape, strides, meta.strides, strict=True)
        if not meta.nbytes or all(size == 1 or ours == theirs for size, ours, theirs in axes):
            return tensor.as_strided(meta.shape, meta.strides)
        if self.view or meta.compact().strides != meta.strides:
            raise _mispredicted(f"strides {strides}", str(meta.strides))
        return tensor.new_empty_strided(meta.shape, meta.strides).copy_(tensor)

    def _import_library(self) -> None:
        """In the op's turn, because an import may be slow, and the link's reader must not be."""
        assert self._fault is not None
        if not isinstance(self._fault, NotFoundError) or not self._library:
            raise error_codec.fresh(self._fault)
        with contextlib.suppress(ImportError):
            importlib.import_module(self._library)
        self._bind()
        self._fault = None

    def _decode(self, signature: worker_pb2.Signature, claim: codec.Claim | None) -> None:
        spans = {
            "tensor_operand": (0, self.tensors),
            "integer_operand": (self.tensors, self.integers),
            "real_operand": (self.tensors + self.integers, self.reals),
        }

        def operand(kind: str, value: tensor_pb2.Value) -> Any:
            if kind == "tensor":
                return codec.decode(value.tensor, claim)
            if kind == "own_device":
                return _Operand(-1)
            if kind == "handle" and not signature.id:
                self.handles.append(value.handle.id)
                return _Operand(len(self.handles) - 1)
            if kind not in spans or getattr(value, kind) >= spans[kind][1]:
                raise InvalidArgumentError(f"An argument is a {kind} that has no place there.")
            return _Operand(spans[kind][0] + getattr(value, kind))

        operation = signature.operation
        self._args = [values.decode(value, operand) for value in operation.args]
        self._kwargs = {k: values.decode(value, operand) for k, value in operation.kwargs.items()}
        self._expected = [Meta.from_proto(m) if m.dtype else None for m in signature.outputs]

    def _bind(self) -> None:
        schema = schemas.find(self.name)
        if schema is None:
            task, caller = self._task, self._caller
            raise NotFoundError(
                f"{task} has no op {self.name!r}. {versions.comparison(task, caller)} Install the "
                "same torch on both, with any library that defines the op."
            )
        self.schema, self.view, self._kernel = schema, schema.view, schema.op._op
        self._pointwise = torch.Tag.pointwise in schema.op.tags
        tensors = self.tensors or len(self.handles)
        self.written = [
            leaf.index
            for leaf in schema.written(self._args, self._kwargs)
            if isinstance(leaf, _Operand) and 0 <= leaf.index < tensors
        ]
        flat = [(i, a.index) for i, a in enumerate(self._args) if isinstance(a, _Operand)]
        everywhere = schemas.leaves([self._args, list(self._kwargs.values())])
        indexes = [leaf.index for leaf in everywhere if isinstance(leaf, _Operand)]
        self._flat = flat if len(flat) == len(indexes) and -1 not in indexes else None
        single = schema.returns == (None,) and str(schema.op._schema.returns[0].type) == "Tensor"
        self._single = self._expected[0] if single and self.outputs == 1 else None


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _call(schema: schemas.Schema, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return schema.op._op(*args, **kwargs)


def _fill(value: Any, operands: list[Any]) -> Any:
    if type(value) is _Operand:
        return operands[value.index]
    if type(value) is list:
        return [_fill(item, operands) for item in value]
    return value


def _mispredicted(got: str, predicted: str) -> InternalError:
    return InternalError(
        f"it gave {got}, where its meta kernel predicted {predicted}. Run it inside an "
        "om.function, and report this to opmesh"
    )
