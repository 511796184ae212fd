"""What the client needs to know about an op before it has seen any arguments."""

from __future__ import annotations

import sys

import torch
from torch._ops import OpOverload

from opmesh_runtime.devices import rewrites
from opmesh_runtime.tensors.schema import schema_of

# The values of their scalars decide their results' shapes.
_SHAPED_BY_SCALARS = {"aten::arange", "aten::range"}

# Their meta kernels predict other shapes or strides than the real kernels give, so they wait for
# the device's answer.
_MISPREDICTED = {
    "aten::_embedding_bag",
    "aten::_embedding_bag_forward_only",
    "aten::_fft_c2c",
    "aten::_fft_c2r",
    "aten::_fft_r2c",
    "aten::_linalg_svd",
    "aten::_pack_padded_sequence",
    "aten::linalg_eig",
    "aten::max_unpool2d",
    "aten::max_unpool3d",
    "aten::mkldnn_rnn_layer",
    "aten::mkldnn_rnn_layer_backward",
}

_ALSO_REHEARSABLE = {
    "opmesh::read",
    "opmesh::update",
    "aten::copy_",
    "aten::mm",
    "aten::addmm",
    "aten::bmm",
    "aten::mv",
    "aten::dot",
}


class Op:
    """Immutable. There is one for each overload, and it compares by identity."""

    def __init__(self, func: OpOverload) -> None:
        self.func = func
        self.schema = schema = schema_of(func)
        name, tags = schema.base_name, func.tags
        arguments = func._schema.arguments
        #: For each argument, whether numbers in it are sent with each use. If they were part of
        #: the signature, a learning rate that changes would miss the cache at every step.
        self.varying = tuple(
            name not in _SHAPED_BY_SCALARS and ("number" in str(a.type) or "Tensor" in str(a.type))
            for a in arguments
        )
        self.varying_by_name = dict(zip(schema.argument_names, self.varying, strict=True))
        self.writes = any(a.alias_info and a.alias_info.is_write for a in arguments)
        returns = [str(result.type) for result in func._schema.returns]
        #: It only tells something about its inputs, so it runs where they are.
        self.query = not self.writes and not any("Tensor" in kind for kind in returns)
        #: It runs where its first argument, or the one that it writes, lives.
        self.anchored = self.writes or schema.view or self.query
        #: It is a backward op, and runs where its forward op has left this argument.
        self.saved = rewrites.private_argument(schema)
        #: Its results cannot be predicted.
        self.waits = (
            name in _MISPREDICTED
            or self.query  # Even one that only checks, since it has no result to poison.
            or name.startswith("aten::quantize")
            or torch.Tag.data_dependent_output in tags
            or any("Tensor" not in kind for kind in returns)
        )
        #: It changes a tensor's shape or strides, and none of its data.
        self.reshapes = torch.Tag.inplace_view in tags
        #: It takes random numbers. The CPU's attention kernel is tagged so, but never does.
        self.draws = schema.random and "attention" not in name
        #: Its results are no larger than its inputs broadcast, and ones are valid inputs.
        self.rehearsable = not schema.random and (
            name in _ALSO_REHEARSABLE or any(tag.name in ("pointwise", "reduction") for tag in tags)
        )
        #: The module that a worker imports if it lacks the op.
        self.library = "" if func.namespace == "aten" else _library_of(func, name)
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        #: It is made of other ops. It gets this far only where autograd is off altogether.
        self.composite = (
            torch._C._dispatch_has_kernel(schema.name)
            and has_kernel(schema.name, "CompositeImplicitAutograd")
            and not has_kernel(schema.name, "CPU")
            and not has_kernel(schema.name, "CompositeExplicitAutograd")
        )


def _library_of(func: OpOverload, name: str) -> str:
    """That of a `torch.library.custom_op`, and else the namespace, as for torchvision."""
    definition = torch._library.custom_ops.OPDEFS.get(name)
    module = str(definition._init_fn.__module__ if definition else func.namespace)
    return module if module != "__main__" and module in sys.modules else ""
