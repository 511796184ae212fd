"""How a command talks to a running cluster."""

from __future__ import annotations

import argparse
from typing import Any, Self

from opmesh._cli import options
from opmesh_protos.v1 import coordinator_pb2, coordinator_pb2_grpc
from opmesh_runtime.base.errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    UnavailableError,
    UnimplementedError,
)
from opmesh_runtime.membership.directory import diagnose, not_a_coordinator
from opmesh_runtime.membership.spec import ServerDef, server_def_from_proto, server_def_to_proto
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.rpc.calls import unary_call
from opmesh_runtime.rpc.channel import open_channel
from opmesh_runtime.service.flags import Flag
from opmesh_runtime.service.settings import TLS_CLIENT_FLAGS, read_credentials

_ADDRESS: Flag[Address | None] = Flag(
    "--address", "HOST:PORT", Address.parse, None, "the coordinator (default: OPMESH_ADDRESS)"
)
_ANSWER_SECONDS = 60.0


class CoordinatorChannel:
    """A channel to the coordinator that the flags name. It opens no context."""

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(_ADDRESS.name, metavar=_ADDRESS.value, help=_ADDRESS.help)
        options.add_token_file(parser)
        for flag in TLS_CLIENT_FLAGS:
            described = f"{flag.help} [{flag.variable}]"
            parser.add_argument(flag.name, metavar=flag.value, help=described)
        options.add_json(parser)

    def __init__(self, arguments: argparse.Namespace) -> None:
        given = options.given(arguments)
        address = given.get(_ADDRESS)
        if address is None:
            raise InvalidArgumentError(
                "No cluster is named. Pass --address HOST:PORT, or set OPMESH_ADDRESS. "
                "`opmesh up` starts a cluster and prints its address."
            )
        self.address = str(address)
        self._credentials = read_credentials(given)
        self._channel = open_channel(self.address, self._credentials)
        self._stub = coordinator_pb2_grpc.CoordinatorStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def status(self) -> coordinator_pb2.GetStatusResponse:
        request = coordinator_pb2.GetStatusRequest()
        response: coordinator_pb2.GetStatusResponse = self._call(self._stub.GetStatus, request)
        return response

    def server_def(self) -> ServerDef:
        request = coordinator_pb2.GetServerDefRequest()
        return server_def_from_proto(self._call(self._stub.GetServerDef, request).server_def)

    def update(self, wanted: ServerDef, if_version: int | None) -> ServerDef:
        request = coordinator_pb2.UpdateServerDefRequest(
            server_def=server_def_to_proto(wanted), if_version=if_version
        )
        return server_def_from_proto(self._call(self._stub.UpdateServerDef, request).server_def)

    def detach(self, context: int) -> None:
        self._call(self._stub.Detach, coordinator_pb2.DetachRequest(context=context))

    def _call(self, method: Any, request: Any) -> Any:
        peer = f"the coordinator at {self.address}"
        try:
            return unary_call(method, request, self._credentials, peer, _ANSWER_SECONDS)
        except UnimplementedError:
            raise not_a_coordinator(self.address) from None
        except UnavailableError:
            diagnose(self.address, self._credentials)
            raise
        except DeadlineExceededError:
            raise UnavailableError(
                f"Cannot reach {peer}: no answer in {_ANSWER_SECONDS:g} s. "
                "Check that it is running."
            ) from None
