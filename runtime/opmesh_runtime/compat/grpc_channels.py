"""The module behind gRPC's channels, which gRPC imports only when it makes the first."""

from __future__ import annotations

import importlib


def preload() -> None:
    """Imports it without starting gRPC, for a process that is to fork."""
    importlib.import_module("grpc._channel")
