"""The coordinator's flags."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from opmesh_runtime.rpc.options import LIVENESS_TIMEOUT
from opmesh_runtime.service.flags import Flag, FlagValues, seconds
from opmesh_runtime.service.settings import SHARED_FLAGS, ServiceSettings, listen_flag

_LISTEN = listen_flag(7470)
_STATE: Flag[Path | None] = Flag(
    "--state", "FILE", Path, None, "keep the server_def in this SQLite file (default: in memory)"
)
_LIVENESS = Flag(
    "--liveness-timeout",
    "S",
    seconds(1, 86400),
    LIVENESS_TIMEOUT,
    f"declare a silent worker lost within this many seconds (default {LIVENESS_TIMEOUT:g})",
)
FLAGS: tuple[Flag[object], ...] = (_LISTEN, _STATE, _LIVENESS, *SHARED_FLAGS)


@dataclass(frozen=True)
class CoordinatorSettings:
    service: ServiceSettings
    state: Path | None
    liveness_timeout: float

    @staticmethod
    def read(given: FlagValues) -> CoordinatorSettings:
        return CoordinatorSettings(
            state=given.get(_STATE),
            liveness_timeout=given.get(_LIVENESS),
            service=ServiceSettings.read(given, _LISTEN),
        )
