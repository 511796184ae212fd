"""The only code that names private API of PyTorch, gRPC and other libraries.

Each name has a test of its behaviour in `tests/runtime/compat`, which fails when a release moves
it. This file imports nothing, since the coordinator uses the modules that need no torch.
"""
