"""The TLS settings that services, commands and clients share."""

from __future__ import annotations

from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.rpc import tls
from opmesh_runtime.service.flags import Flag, FlagValues, switch

_FILES: dict[str, Flag[str | None]] = {
    name: Flag(f"--tls-{name}", "FILE", str.strip, None, help)
    for name, help in (
        ("ca", "trust this authority's certificates (default: the system's)"),
        ("cert", "this process's certificate, with any intermediate ones"),
        ("key", "the certificate's private key"),
    )
}
_SERVER_NAME: Flag[str | None] = Flag(
    "--tls-server-name",
    "NAME",
    str.strip,
    None,
    "expect this name in services' certificates (default: the host that is dialled)",
)
_MUTUAL: Flag[bool | None] = Flag(
    "--tls-mutual",
    "yes|no",
    switch,
    None,
    "ask callers for a certificate (default: a coordinator does if it has --tls-ca, and a worker "
    "if its coordinator does)",
)
TLS_CLIENT_FLAGS: tuple[Flag[object], ...] = (*_FILES.values(), _SERVER_NAME)
TLS_SERVICE_FLAGS = (*TLS_CLIENT_FLAGS, _MUTUAL)
TLS_VARIABLES = tuple(flag.variable for flag in TLS_SERVICE_FLAGS)


def read_tls(given: FlagValues) -> tls.TLS | None:
    """None if no setting asks for TLS."""
    files = {name: given.get(flag) for name, flag in _FILES.items()}
    server_name = given.get(_SERVER_NAME)
    if server_name is None and all(path is None for path in files.values()):
        return None
    names = {name: given.source(flag) for name, flag in _FILES.items()}
    return tls.named(files, names, server_name)


def read_mutual_tls(given: FlagValues, certificates: tls.TLS | None) -> bool | None:
    """Also checks that a service has all that it needs."""
    wanted = given.get(_MUTUAL)
    if certificates is not None and not tls.has_certificate(certificates):
        raise InvalidArgumentError("To use TLS, a service needs --tls-cert and --tls-key.")
    if wanted and not (certificates and tls.has_authority(certificates)):
        raise InvalidArgumentError(
            f"{given.source(_MUTUAL)} needs --tls-ca, to check callers' certificates with."
        )
    return False if certificates is None else wanted
