"""The settings that both services have. Commands and clients share those for TLS and the token."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass
from pathlib import Path

from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.rpc import tls
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.service.flags import Flag, FlagValues, integer, one_of, switch

_FILES: dict[str, Flag[str | None]] = {
    name: Flag(f"--tls-{name}", "FILE", str.strip, None, help)
    for name, help in (
        ("ca", "trust this authority's certificates (default: the one that the token implies)"),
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
TLS_MODE = Flag(
    "--tls",
    "on|off",
    one_of({"on": "on", "off": "off"}),
    "on",
    "off talks in plain text, on a trusted network; every process must agree (default on)",
)
TLS_CLIENT_FLAGS: tuple[Flag[object], ...] = (TLS_MODE, *_FILES.values(), _SERVER_NAME)
TLS_SERVICE_FLAGS = (*TLS_CLIENT_FLAGS, _MUTUAL)
CERTIFICATE_VARIABLES = tuple(flag.variable for flag in TLS_SERVICE_FLAGS if flag is not TLS_MODE)

TOKEN_VARIABLE = "OPMESH_TOKEN"

_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
}


def _read_certificates(given: FlagValues) -> tls.TLS | None:
    """None if no setting is about the user's own."""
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
        raise InvalidArgumentError(
            "To use certificates of your own, a service needs --tls-cert and --tls-key. "
            "With no --tls-* setting, it derives its certificate from the token."
        )
    if wanted and not (certificates and tls.has_authority(certificates)):
        raise InvalidArgumentError(
            f"{given.source(_MUTUAL)} needs --tls-ca, to check callers' certificates with."
        )
    return False if certificates is None else wanted


def _read_token(path: str) -> Credentials:
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            token = file.read(4096).strip()
    except OSError as cause:
        raise ValueError(f"Cannot read {path}: {cause.strerror}.") from None
    if not token or "\0" in token:
        raise ValueError(f"{path} {'is not UTF-8 text' if token else 'is empty'}.")
    return Credentials(token)


METRICS_PORT: Flag[int | None] = Flag(
    "--metrics-port",
    "N",
    integer(0, 65535),
    None,
    "serve /metrics, /healthz and /readyz on this port of the listening host; 0 picks one",
)
TOKEN_FILE: Flag[Credentials | None] = Flag(
    "--token-file", "FILE", _read_token, None, "read the cluster's token from this file"
)
INSECURE = Flag("--insecure", None, switch, False, "start without a token, and serve any caller")
LOG_LEVEL = Flag(
    "--log-level", "LEVEL", one_of(_LEVELS), logging.INFO, "debug, info (default), warning or error"
)
#: Its value says whether to write JSON.
LOG_FORMAT = Flag(
    "--log-format",
    "FORMAT",
    one_of({"text": False, "json": True}),
    False,
    "text (default), or json for one object a line",
)
READY_FD: Flag[int | None] = Flag(
    "--ready-fd",
    "N",
    integer(1, 2**30),
    None,
    "say in one line of JSON on this file descriptor that it is ready, or why it cannot start",
)
SHARED_FLAGS: tuple[Flag[object], ...] = (
    METRICS_PORT,
    TOKEN_FILE,
    INSECURE,
    *TLS_SERVICE_FLAGS,
    LOG_LEVEL,
    LOG_FORMAT,
    READY_FD,
)


def listen_flag(default_port: int) -> Flag[Address]:
    default = Address("127.0.0.1", default_port)
    parse = functools.partial(Address.parse, any_port=True)
    help = f"where to serve; port 0 picks one (default {default})"
    return Flag("--listen", "HOST:PORT", parse, default, help)


@dataclass(frozen=True)
class ServiceSettings:
    listen: Address
    credentials: Credentials
    metrics: Address | None
    #: Whether callers must show a certificate. None leaves it to the service.
    mutual_tls: bool | None

    @staticmethod
    def read(given: FlagValues, listen: Flag[Address]) -> ServiceSettings:
        address, port = given.get(listen), given.get(METRICS_PORT)
        metrics = None if port is None else Address(address.host, port)
        insecure, credentials = given.get(INSECURE), read_credentials(given)
        if credentials.token is None and not insecure:
            raise InvalidArgumentError(
                "No token is set. Give every process of the cluster the same secret, as with "
                "`export OPMESH_TOKEN=$(openssl rand -hex 32)` or --token-file. Or pass "
                "--insecure, which lets anyone who can reach the port run code on the workers."
            )
        mutual_tls = read_mutual_tls(given, credentials.tls)
        return ServiceSettings(address, credentials, metrics, mutual_tls)


def read_credentials(given: FlagValues) -> Credentials:
    """The token is None if neither a file nor the environment gives one."""
    return credentials_for(read_token(given), given)


def credentials_for(token: str | None, given: FlagValues) -> Credentials:
    """With the settings for TLS."""
    certificates, off = _read_certificates(given), given.get(TLS_MODE) == "off"
    if off and certificates is not None:
        raise InvalidArgumentError(
            f"{given.source(TLS_MODE)} is off, but certificates are given too. Turn it on, or drop "
            "the other --tls-* flags and OPMESH_TLS_* variables."
        )
    return Credentials(token, certificates, off)


def read_token(given: FlagValues) -> str | None:
    token = given.environ.get(TOKEN_VARIABLE, "").strip()
    if token and given.environ.get(TOKEN_FILE.variable) and TOKEN_FILE.name not in given.arguments:
        raise InvalidArgumentError(
            f"{TOKEN_VARIABLE} and {TOKEN_FILE.variable} are both set. Unset one of them."
        )
    if (from_file := given.get(TOKEN_FILE)) is not None:
        return from_file.token
    try:
        return Credentials(token or None).token
    except ValueError as problem:
        raise InvalidArgumentError(f"Bad {TOKEN_VARIABLE}: {problem}") from None
