"""This process's configuration. `om.config` changes it, and `om.reset` forgets it."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field

from opmesh_runtime.devices.configuration import Configuration


@dataclass
class ClientSettings:
    """The settings of this process. Any thread may set a field, and none depends on another."""

    devices: Configuration = field(default_factory=Configuration)
    soft_placement: bool = False
    log_placement: bool = False
    explicit_copies: bool = False
    xla_initialized: bool = False

    def forget(self) -> None:
        vars(self).update(vars(ClientSettings()))


settings = ClientSettings()


def log_placement(what: str, device: str) -> None:
    """For callers that have found `settings.log_placement` set."""
    print(f"Executing {what} in device {device}", file=sys.stderr)
