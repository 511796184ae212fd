"""A cluster's token and certificates."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from opmesh_runtime.rpc.tls import TLS

HEADER = "authorization"

_TOKEN = re.compile(r"[!-~]([ -~]{0,1022}[!-~])?")


@dataclass(frozen=True)
class Credentials:
    """What a process shows, and asks to be shown, on each RPC."""

    #: The cluster's, or None for a cluster that runs without one.
    token: str | None = field(repr=False)
    #: None for a cluster that talks in plain text.
    tls: TLS | None = None

    def __post_init__(self) -> None:
        # gRPC's own complaint about a bad header would quote the token.
        if self.token is not None and not (
            isinstance(self.token, str) and _TOKEN.fullmatch(self.token)
        ):
            raise ValueError(
                "A token must be a string of 1 to 1,024 printable ASCII characters, "
                "with no space or line break around it."
            )

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """Pass this as `metadata=` to every call of a stub."""
        return () if self.token is None else ((HEADER, f"Bearer {self.token}"),)
