"""A `Tensor` message is refused by name, or gives a tensor that travels on unchanged."""

import warnings

import torch

from opmesh_protos.v1.tensor_pb2 import Tensor
from opmesh_runtime.base.errors import InvalidArgumentError, UnimplementedError
from opmesh_runtime.rpc import validation
from opmesh_runtime.tensors import codec
from opmesh_runtime.tensors.meta import dtype_name
from tests.fuzz import mutation

DTYPES = sorted({dtype_name(v) for v in vars(torch).values() if isinstance(v, torch.dtype)})
_SAMPLES = [
    torch.arange(6.0).view(2, 3).t(),
    torch.ones(1, 2, 1, 2, dtype=torch.int8).contiguous(memory_format=torch.channels_last),
    torch.tensor(True),
    torch.ones(0, 3, dtype=torch.complex64),
    torch.eye(2).to_sparse(),
    torch.ones(2, 2).to_sparse(1),
    torch.zeros(0, 2).to_sparse(1),
    torch.tensor(2.0).to_sparse(),
]
SEEDS = [codec.Encoder().tensor(sample).SerializeToString() for sample in _SAMPLES]
mutate = mutation.of_message(Tensor, [*DTYPES, "", "Tensor"])


def check(data):
    with warnings.catch_warnings(action="ignore"):  # That some dtypes are experimental.
        try:
            message = validation.parse(data, Tensor)
            tensor = codec.decode(message)
        except (InvalidArgumentError, UnimplementedError):
            return
        _compare(message, tensor)
        again = codec.Encoder().tensor(tensor)
        _compare(again, codec.decode(again))
    for ours, theirs in zip(_dense_parts(again), _dense_parts(message), strict=True):
        assert ours.data == theirs.data


def _compare(message, tensor):
    assert list(tensor.shape) == message.meta.shape
    assert dtype_name(tensor.dtype) == message.meta.dtype
    assert tensor.is_sparse == message.meta.sparse
    if not tensor.is_sparse:
        assert tensor.untyped_storage().nbytes() == len(message.data)


def _dense_parts(message):
    return [message.indices, message.values] if message.meta.sparse else [message]
