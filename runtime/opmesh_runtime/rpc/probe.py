"""Finds out what is behind a port, where gRPC's status codes do not tell.

The probes of HTTP/2 and TLS send no token.
"""

from __future__ import annotations

import socket
import ssl

from opmesh_protos.v1 import worker_pb2, worker_pb2_grpc
from opmesh_runtime.base.errors import (
    OpmeshError,
    UnauthenticatedError,
    UnavailableError,
)
from opmesh_runtime.rpc import tls as certificates
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.calls import unary_call
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.tls import TLS

_SETTINGS = 4
_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, _SETTINGS, 0, 0, 0, 0, 0])


def speaks_http2(address: Address, tls: TLS | None, timeout: float) -> bool | None:
    """Says whether the answer to an HTTP/2 greeting is HTTP/2, or None if there is no answer.

    gRPC's own threads answer, without the GIL. Silence proves nothing: a port forwarder accepts
    connections before the service behind it is up.
    """
    try:
        with _connect(address, tls, timeout) as connection:
            return _greet(connection)
    except OSError:
        return None


def tls_mismatch(
    address: Address, tls: TLS | None, peer: str, timeout: float
) -> OpmeshError | None:
    """The reason why no call can get through, if that is certain to be TLS."""
    asks = _asks_for_certificate(address, timeout)
    if tls is None:
        if asks is None:
            return None
        return UnavailableError(
            f"Cannot reach {peer}: it uses TLS. Name the authority that signed its certificate "
            f"{_how('ca')}."
        )
    if asks is None:
        if not speaks_http2(address, None, timeout):
            return None
        return UnavailableError(
            f"Cannot reach {peer}: it does not use TLS. Start it with --tls-cert and --tls-key, "
            "or connect without TLS, and with no OPMESH_TLS_* variable set."
        )
    try:
        with _connect(address, tls, timeout) as connection:
            refused = asks and _greet(connection) is None
    except ssl.SSLCertVerificationError as problem:
        return UnauthenticatedError(
            f"The TLS certificate of {peer} is not trusted: {problem.verify_message.rstrip('.')}. "
            f"Check the authority {_how('ca')}, and the name to expect {_how('server-name')}."
        )
    except TimeoutError:
        return None
    except OSError:
        refused = asks
    # A service that is just stopping hangs up too.
    if not refused or not _asks_for_certificate(address, timeout):
        return None
    if certificates.has_certificate(tls):
        return UnauthenticatedError(
            f"Cannot reach {peer}: it refused this process's TLS certificate. That must be in "
            "date, allow client authentication, and be signed by the authority in its --tls-ca."
        )
    return UnauthenticatedError(
        f"Cannot reach {peer}: it asks for a TLS client certificate. Give one {_how('cert')}."
    )


def _asks_for_certificate(address: Address, timeout: float) -> bool | None:
    """None unless it speaks TLS. Nothing that it says here is trusted, so it is not verified."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with socket.create_connection((address.host, address.port), timeout) as plain:
            connection = context.wrap_socket(plain)
    except OSError:
        return None
    # In TLS 1.3, a server judges its client only after the client has finished the handshake.
    with connection:
        try:
            return _greet(connection) is None
        except OSError as problem:
            return not isinstance(problem, TimeoutError)


def _connect(address: Address, tls: TLS | None, timeout: float) -> socket.socket:
    plain = socket.create_connection((address.host, address.port), timeout)
    if tls is None:
        return plain
    with plain:
        name = certificates.server_name(tls) or address.host
        return certificates.python_context(tls).wrap_socket(plain, server_hostname=name)


def _greet(connection: socket.socket) -> bool | None:
    connection.sendall(_GREETING)
    answer = connection.recv(4)
    return answer[3] == _SETTINGS if len(answer) == 4 else None


def _how(setting: str) -> str:
    return f"in om.TLS, or with --tls-{setting} or OPMESH_TLS_{setting.upper().replace('-', '_')}"


def identify(address: str, credentials: Credentials, timeout: float, incarnation: int = 0) -> int:
    """The process's id. With an `incarnation`, it first waits for the worker to serve as that."""
    request = worker_pb2.IdentifyRequest(incarnation=incarnation)
    with open_channel(address, credentials) as channel:
        method = worker_pb2_grpc.WorkerStub(channel).Identify
        return int(unary_call(method, request, credentials, address, timeout).process)
