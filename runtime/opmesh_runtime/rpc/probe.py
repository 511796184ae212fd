"""Finds out what is behind a port, where gRPC's status codes do not tell.

The probes of HTTP/2 and TLS send no token.
"""

from __future__ import annotations

import socket
import ssl
from typing import NamedTuple

from opmesh_protos.v1 import worker_pb2, worker_pb2_grpc
from opmesh_runtime.base.errors import (
    OpmeshError,
    UnauthenticatedError,
    UnavailableError,
)
from opmesh_runtime.rpc import tls as certificates
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.authority import ISSUER
from opmesh_runtime.rpc.calls import unary_call
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.rpc.credentials import Credentials, bad_token, tls_is_off
from opmesh_runtime.rpc.options import REFUSAL
from opmesh_runtime.rpc.tls import TLS

_SETTINGS = 4
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, _SETTINGS, 0, 0, 0, 0, 0])


def speaks_http2(address: Address, tls: TLS | None, timeout: float) -> bool | None:
    """Says whether the answer to an HTTP/2 greeting is HTTP/2, or None if there is no answer.

    Silence proves nothing: a port forwarder accepts connections before the service is up.
    """
    try:
        with _connect(address, tls, timeout) as connection:
            return _greet(connection)
    except OSError:
        return None


def tls_mismatch(
    address: Address, credentials: Credentials, peer: str, timeout: float
) -> OpmeshError | None:
    """The reason why no call can get through, if that is certain to be TLS."""
    try:
        shown = _look_at(address, timeout)
    except OSError:
        return None
    if shown is None:
        if credentials.certificates is None or not speaks_http2(address, None, timeout):
            return None
        return UnavailableError(
            f"Cannot reach {peer}: it does not use TLS. Start it with a token and without "
            "`--tls off`, or on a trusted network connect with OPMESH_TLS=off and no certificates. "
            "If it was started with --insecure, connect with no token."
        )
    if credentials.tls_off:
        return tls_is_off(peer)
    if not shown.from_token and credentials.tls is None:
        return UnavailableError(
            f"Cannot reach {peer}: it uses TLS with a certificate of its own. Name the authority "
            f"that signed that {_how('ca')}."
        )
    if (tls := credentials.certificates) is None:
        return bad_token(peer, given=False)
    try:
        with _connect(address, tls, timeout) as connection:
            refused = shown.asks and _greet(connection) is None
    except ssl.SSLCertVerificationError as problem:
        if credentials.tls is None:
            return bad_token(peer, given=True)
        advice = (
            "It derives that from its token. Connect with no `tls` and no OPMESH_TLS_* variable, "
            "or start it with --tls-cert and --tls-key."
            if shown.from_token
            else f"Check the authority {_how('ca')}, and the name to expect {_how('server-name')}."
        )
        reason = problem.verify_message.rstrip(".")
        return UnauthenticatedError(
            f"The TLS certificate of {peer} is not trusted: {reason}. {advice}"
        )
    except TimeoutError:
        return None
    except OSError:
        refused = shown.asks
    try:  # A service that is just stopping hangs up too.
        if not refused or _look_at(address, timeout) != shown:
            return None
    except OSError:
        return None
    if certificates.has_certificate(tls):
        return UnauthenticatedError(
            f"Cannot reach {peer}: it refused this process's TLS certificate. That must be in "
            "date, allow client authentication, and be signed by the authority in its --tls-ca."
        )
    return UnauthenticatedError(
        f"Cannot reach {peer}: it asks for a TLS client certificate. Give one {_how('cert')}."
    )


class _Shown(NamedTuple):
    """What a server shows to anyone. None of it is trusted."""

    #: Whether its certificate is one that some token implies.
    from_token: bool
    #: Whether it asks its callers for a certificate.
    asks: bool


def _look_at(address: Address, timeout: float) -> _Shown | None:
    """None if it answers, but not in TLS. Raises OSError if it does not answer."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with socket.create_connection((address.host, address.port), timeout) as plain:
        try:
            connection = context.wrap_socket(plain)
        except ssl.SSLError as problem:
            if type(problem) is not ssl.SSLError:  # Its subclasses are for a hang-up.
                raise
            return None
    with connection:
        from_token = ISSUER.encode() in (connection.getpeercert(binary_form=True) or b"")
        # In TLS 1.3, a server judges its client only after the client has finished the handshake.
        try:
            return _Shown(from_token, _greet(connection) is None)
        except OSError as problem:
            return _Shown(from_token, not isinstance(problem, TimeoutError))


def _connect(address: Address, tls: TLS | None, timeout: float) -> socket.socket:
    plain = socket.create_connection((address.host, address.port), timeout)
    if tls is None:
        return plain
    with plain:
        name = certificates.server_name(tls) or address.host
        return certificates.python_context(tls).wrap_socket(plain, server_hostname=name)


def _greet(connection: socket.socket) -> bool | None:
    connection.sendall(_GREETING)
    answer = connection.recv(len(REFUSAL))
    return answer[3] == _SETTINGS if len(answer) >= 4 and answer != REFUSAL else None


def _how(setting: str) -> str:
    return f"in om.TLS, or with --tls-{setting} or OPMESH_TLS_{setting.upper().replace('-', '_')}"


def identify(address: str, credentials: Credentials, timeout: float, incarnation: int = 0) -> int:
    """The process's id. With an `incarnation`, it first waits for the worker to serve as that."""
    request = worker_pb2.IdentifyRequest(incarnation=incarnation)
    with open_channel(address, credentials) as channel:
        method = worker_pb2_grpc.WorkerStub(channel).Identify
        return int(unary_call(method, request, credentials, address, timeout).process)
