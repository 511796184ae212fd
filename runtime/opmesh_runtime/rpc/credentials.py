"""A cluster's token and certificates."""

from __future__ import annotations

import functools
import re
import ssl
from dataclasses import dataclass, field

from opmesh_runtime.base.errors import UnauthenticatedError, UnavailableError
from opmesh_runtime.rpc import authority
from opmesh_runtime.rpc.tls import (
    TLS,
    python_context,
    python_server_context,
    server_name,
    unchecked,
)

HEADER = "authorization"
#: Marks the calls of a process whose TLS is off. On loopback nothing else would give it away,
#: until its links failed.
TLS_OFF_HEADER = "opmesh-tls"

_TOKEN = re.compile(r"[!-~]([ -~]{0,1022}[!-~])?")


@dataclass(frozen=True)
class Credentials:
    """What a process shows, and asks to be shown, on each RPC."""

    #: The cluster's, or None for a cluster that runs without one.
    token: str | None = field(repr=False)
    #: The user's own certificates. Without them, the token implies some.
    tls: TLS | None = None
    #: Whether the user has turned encryption off. It never goes with `tls`.
    tls_off: bool = False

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
        if self.token is None:
            return ()
        shown = HEADER, f"Bearer {self.token}"
        return (shown, (TLS_OFF_HEADER, "off")) if self.tls_off else (shown,)

    @functools.cached_property
    def certificates(self) -> TLS | None:
        """Those in use: the user's, or else the token's. None stands for plain text."""
        if self.tls_off:
            return None
        if self.tls is not None or self.token is None:
            return self.tls
        return _implied_by(self.token)

    def dialling(self, host: str) -> tuple[ssl.SSLContext, str] | None:
        """For a TCP socket to a worker: a context and the name to expect. None for plain text."""
        if (certificates := self.certificates) is None:
            return None
        return python_context(certificates), server_name(certificates) or host

    def serving(self, mutual: bool) -> ssl.SSLContext | None:
        """The other end of `dialling`. With `mutual`, it asks the caller for a certificate."""
        if (certificates := self.certificates) is None:
            return None
        return python_server_context(certificates, mutual)

    def __getstate__(self) -> dict[str, object]:
        """With the certificates, so that no process that gets a copy derives them again."""
        return {**vars(self), "certificates": self.certificates}


def bad_token(service: str, given: bool) -> UnauthenticatedError:
    """`service` is like "the coordinator"."""
    problem = "refused the token" if given else "needs a token, and none was given"
    return UnauthenticatedError(
        f"{service[:1].upper()}{service[1:]} {problem}. Set OPMESH_TOKEN to the token that the "
        "cluster's services were started with."
    )


def tls_is_off(service: str) -> UnavailableError:
    return UnavailableError(
        f"Cannot reach {service}: it uses TLS, which is off here. Unset OPMESH_TLS and drop "
        "`--tls off`, or turn it off in every process of the cluster."
    )


@functools.lru_cache(maxsize=16)
def _implied_by(token: str) -> TLS:
    return unchecked(*authority.derive(token), authority.SERVER_NAME)
