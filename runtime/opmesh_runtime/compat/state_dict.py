"""The private parts of PyTorch that a checkpoint needs in order to rebuild a `state_dict()`."""

from __future__ import annotations

import torch

#: The attribute of a module's `state_dict()` that tells `load_state_dict` each submodule's version.
METADATA = "_metadata"

#: These make a quantized tensor from its `int_repr()`. Quantizing floats again could round them.
make_per_tensor_quantized = torch._make_per_tensor_quantized_tensor
make_per_channel_quantized = torch._make_per_channel_quantized_tensor
