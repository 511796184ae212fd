"""Dials a service."""

from __future__ import annotations

import functools
import ipaddress
from typing import cast

import grpc

from opmesh_runtime.rpc import forking, tls
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.credentials import Credentials
from opmesh_runtime.rpc.options import channel_options
from opmesh_runtime.rpc.renewing import ReopeningChannel


def open_channel(address: str, credentials: Credentials) -> grpc.Channel:
    """Makes a channel that connects when first used. Raises ValueError for a malformed address.

    gRPC attaches no credentials to a channel in plain text, so each call must pass
    `credentials.metadata` itself.
    """
    target = Address.parse(address)
    forking.dialled_ports.add(target.port)
    # The scheme keeps a host that is called "unix" or "dns" from being read as one.
    open_one = functools.partial(_open, f"dns:///{target}", credentials.tls)
    try:
        ipaddress.ip_address(target.host)
    except ValueError:
        return cast(grpc.Channel, ReopeningChannel(open_one))
    return open_one()


def _open(target: str, certificates: tls.TLS | None) -> grpc.Channel:
    options: list[tuple[str, int | str]] = [*channel_options()]
    if certificates is None:
        return grpc.insecure_channel(target, options)
    if (name := tls.server_name(certificates)) is not None:
        options.append(("grpc.ssl_target_name_override", name))
    return grpc.secure_channel(target, tls.for_dialling(certificates), options)
