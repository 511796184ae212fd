"""Flags that several commands share, and the channel to the coordinator that they name."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from opmesh_protos.v1 import (
    coordinator_pb2,
    coordinator_pb2_grpc,
    report_pb2,
    worker_pb2,
    worker_pb2_grpc,
)
from opmesh_runtime.base.device_spec import parse_devices, short_task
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
from opmesh_runtime.rpc.options import RELAY_HEADER
from opmesh_runtime.service.flags import Flag, FlagValues
from opmesh_runtime.service.settings import (
    TLS_CLIENT_FLAGS,
    TOKEN_FILE,
    TOKEN_VARIABLE,
    read_credentials,
)

if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[argparse.ArgumentParser]


T = TypeVar("T")

_ADDRESS: Flag[Address | None] = Flag(
    "--address", "HOST:PORT", Address.parse, None, "the coordinator (default: OPMESH_ADDRESS)"
)
_ANSWER_SECONDS = 60.0
_STACKS_SECONDS = 20.0


def checked(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Has argparse show the ValueError's own message."""

    def check(text: str) -> T:
        try:
            return parse(text)
        except ValueError as problem:
            raise argparse.ArgumentTypeError(str(problem)) from None

    return check


def add_cluster_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", metavar="N", type=_count, default=2, help="default 2")
    parser.add_argument(
        "--ps", metavar="N", type=_count, default=0, help="parameter servers (default 0)"
    )
    parser.add_argument(
        "--devices",
        metavar="SPEC",
        type=checked(_devices),
        default="cpu:1",
        help="each task's devices, like cpu:2, gpu or xla:4 (default cpu:1)",
    )


def add_flag(parser: argparse.ArgumentParser, flag: Flag[object]) -> None:
    parser.add_argument(flag.name, metavar=flag.value, help=f"{flag.help} [{flag.variable}]")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")


def add_token_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        TOKEN_FILE.name, metavar="FILE", help=f"{TOKEN_FILE.help} (default: {TOKEN_VARIABLE})"
    )


def given(arguments: argparse.Namespace) -> FlagValues:
    """For reading the token and TLS from the same places as a service does."""
    texts = {name: text for name, text in vars(arguments).items() if isinstance(text, str)}
    return FlagValues({f"--{n.replace('_', '-')}": text for n, text in texts.items()}, os.environ)


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def _devices(text: str) -> str:
    parse_devices(text)
    return text


class CoordinatorChannel:
    """A channel to the coordinator that the flags name. It opens no context."""

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(_ADDRESS.name, metavar=_ADDRESS.value, help=_ADDRESS.help)
        add_token_file(parser)
        for flag in TLS_CLIENT_FLAGS:
            add_flag(parser, flag)
        add_json(parser)

    def __init__(self, arguments: argparse.Namespace) -> None:
        flags = given(arguments)
        address = flags.get(_ADDRESS)
        if address is None:
            raise InvalidArgumentError(
                "No cluster is named. Pass --address HOST:PORT, or set OPMESH_ADDRESS. "
                "`opmesh up` starts a cluster and prints its address."
            )
        self.address = str(address)
        self._credentials = read_credentials(flags)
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

    def stacks(self, task: str, context: int) -> Sequence[report_pb2.ProcessReport]:
        """Asks a worker through the coordinator's relay, which works from wherever a user is."""
        method = worker_pb2_grpc.WorkerStub(self._channel).GetStacks
        request, relay = worker_pb2.GetStacksRequest(context=context), ((RELAY_HEADER, task),)
        peer = f"{short_task(task)} through the coordinator"
        response = unary_call(method, request, self._credentials, peer, _STACKS_SECONDS, relay)
        return list(response.processes)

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
