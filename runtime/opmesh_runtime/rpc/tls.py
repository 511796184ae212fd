"""The certificates with which a process dials and serves."""

from __future__ import annotations

import functools
import os
import re
import ssl
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import grpc

from opmesh_runtime.base.errors import InvalidArgumentError

Pem = str | bytes | os.PathLike[str]

_MAX_BYTES = 4 << 20
_BEGINNING = b"-----BEGIN "
# Nearly a line of PEM, and more than a path has between two marks of punctuation.
_ENCODED = re.compile(r"[A-Za-z0-9+/]{60}")
_OWN_NAMES = {name: f"`{name}`" for name in ("ca", "cert", "key")}


class TLS:
    """How to reach a cluster that has certificates of its own, instead of those of its token.

    Each of the first three arguments is a PEM file, or its text.

    Args:
        ca: The authority that signed the services' certificates. None trusts the system's.
        cert: This client's certificate, for a cluster that asks for one.
        key: The certificate's private key, not encrypted.
        server_name: The name to expect in every service's certificate, instead of the host that
            is dialled. Give it where workers have no lasting addresses.

    Example:
        >>> om.connect("cluster:7470", tls=om.TLS("ca.pem", "client.pem", "client.key"))
    """

    def __init__(
        self,
        ca: Pem | None,
        cert: Pem | None = None,
        key: Pem | None = None,
        *,
        server_name: str | None = None,
    ) -> None:
        self._load({"ca": ca, "cert": cert, "key": key}, _OWN_NAMES, server_name)

    def __repr__(self) -> str:
        return f"<TLS {'with' if self._cert else 'without'} a certificate>"

    def _load(
        self, given: Mapping[str, Pem | None], names: Mapping[str, str], server_name: str | None
    ) -> None:
        self._ca, self._cert, self._key = (_read(given[n], names[n]) for n in _OWN_NAMES)
        self._server_name = server_name or None
        if (self._cert is None) != (self._key is None):
            have, lack = ("cert", "key") if self._cert else ("key", "cert")
            raise InvalidArgumentError(f"{names[have]} needs {names[lack]} too.")
        for name, pem in (("ca", self._ca), ("cert", self._cert)):
            if pem is not None and not _holds_certificates(pem):
                raise InvalidArgumentError(f"Bad {names[name]}: it holds no certificate in PEM.")
        try:
            python_context(self)
        except (ssl.SSLError, PermissionError) as problem:
            raise InvalidArgumentError(f"Bad {names['key']}: {_fault(problem, names)}") from None


def named(
    given: Mapping[str, Pem | None], names: Mapping[str, str], server_name: str | None
) -> TLS:
    """Like `TLS(...)`, but errors use those names for "ca", "cert" and "key"."""
    tls = TLS.__new__(TLS)
    tls._load(given, names, server_name)
    return tls


def unchecked(ca: bytes, cert: bytes, key: bytes, server_name: str) -> TLS:
    """For PEM that opmesh has made itself. Checking it would delay a client's first result."""
    tls = TLS.__new__(TLS)
    tls._ca, tls._cert, tls._key, tls._server_name = ca, cert, key, server_name
    return tls


def has_authority(tls: TLS) -> bool:
    return tls._ca is not None


def has_certificate(tls: TLS) -> bool:
    return tls._cert is not None


def server_name(tls: TLS) -> str | None:
    return tls._server_name


def for_dialling(tls: TLS) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(_trusted(tls), tls._key, tls._cert)


def for_serving(tls: TLS, mutual: bool) -> grpc.ServerCredentials:
    assert tls._key is not None and tls._cert is not None
    return grpc.ssl_server_credentials([(tls._key, tls._cert)], tls._ca if mutual else None, mutual)


@functools.lru_cache(maxsize=4)
def python_context(tls: TLS) -> ssl.SSLContext:
    """The same for Python's `ssl`, which says what is wrong where gRPC only logs it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    _load_into(context, tls, _trusted(tls))
    return context


@functools.lru_cache(maxsize=4)
def python_server_context(tls: TLS, mutual: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0  # No caller resumes a session.
    context.verify_mode = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE
    _load_into(context, tls, tls._ca if mutual else None)
    return context


def _load_into(context: ssl.SSLContext, tls: TLS, trusted: bytes | None) -> None:
    if trusted is not None:
        context.load_verify_locations(cadata=trusted.decode("ascii"))
    if tls._cert is not None and tls._key is not None:
        with tempfile.TemporaryFile() if not hasattr(os, "memfd_create") else _in_memory() as file:
            file.write(tls._cert + tls._key)
            file.flush()
            file.seek(0)
            context.load_cert_chain(f"/dev/fd/{file.fileno()}", password=_no_password)


def _in_memory() -> BinaryIO:
    """A file that needs no writable folder, which a container may lack."""
    return open(os.memfd_create("opmesh-tls"), "r+b")


def _trusted(tls: TLS) -> bytes | None:
    """With no authority: the system's, and its own certificate, which the others may share."""
    if tls._ca is not None:
        return tls._ca
    path = ssl.get_default_verify_paths().cafile
    system = _ascii(Path(path).read_bytes()) if path else b""
    return system + (tls._cert or b"") or None


def _read(source: Pem | None, name: str) -> bytes | None:
    if source is None:
        return None
    if isinstance(source, str) and _BEGINNING.decode() in source:
        source = source.encode()
    if isinstance(source, bytes):
        return _ascii(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"{name} is a path or PEM text, not a {type(source).__name__}.")
    try:
        with Path(source).expanduser().open("rb") as file:
            return _ascii(file.read(_MAX_BYTES))
    except OSError as cause:
        path = os.fspath(source)
        if _ENCODED.search(path):  # Even its start may hold a whole key, so it is not quoted.
            raise InvalidArgumentError(
                f"Bad {name}: it is neither a file that can be read nor text with a "
                "-----BEGIN line. If it is PEM that was encoded in base64, decode it."
            ) from None
        raise InvalidArgumentError(
            f"Bad {name}: Cannot read {path[:200]}: {cause.strerror}."
        ) from None


def _ascii(pem: bytes) -> bytes:
    """As an editor may have saved it: with a byte order mark, CRLF, indents or comments."""
    wide = pem.startswith((b"\xff\xfe", b"\xfe\xff"))
    lines = pem.decode("utf-16" if wide else "ascii", errors="ignore").splitlines()
    return "".join(f"{line.strip()}\n" for line in lines).encode("ascii", errors="ignore")


def _holds_certificates(pem: bytes) -> bool:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode())
    except (ssl.SSLError, ValueError):
        return False
    return _BEGINNING in pem


def _no_password() -> str:
    raise PermissionError


def _fault(problem: Exception, names: Mapping[str, str]) -> str:
    if isinstance(problem, PermissionError):
        return "it is encrypted. Remove its passphrase, as with `openssl pkey -in OLD -out NEW`."
    if getattr(problem, "reason", None) in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
        return f"it is not the key of the certificate in {names['cert']}."
    return "it holds no private key in PEM."
