"""Refuses the requests that are too costly to parse or to keep, and those that do not parse."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from opmesh_protos.v1 import worker_pb2
from opmesh_runtime.base import error_codec, limits
from opmesh_runtime.base.errors import InvalidArgumentError, ResourceExhaustedError

M = TypeVar("M", bound=Message)

_PACKAGE = "/opmesh."
# As in protobuf's own parser.
_DEEPEST = 100
_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
# A list of these grows eightfold when it is parsed. Text, bytes and the other numbers do not grow.
_VARINT_TYPES = frozenset(
    getattr(FieldDescriptor, f"TYPE_{name}")
    for name in ("INT32", "INT64", "UINT32", "UINT64", "SINT32", "SINT64", "BOOL", "ENUM")
)


class RequestValidator(grpc.ServerInterceptor):
    """The wrapper of each of opmesh's RPCs that takes a single request.

    It parses the request on that RPC's thread, and turns the servicer's errors into statuses.
    gRPC would parse on the thread that serves all calls, and answer a bad request with INTERNAL.
    """

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        handler = continuation(details)
        if handler is None or handler.request_streaming or not details.method.startswith(_PACKAGE):
            return handler
        shape = "unary_stream" if handler.response_streaming else "unary_unary"
        behaviour, kind = getattr(handler, shape), _request_class(details.method)

        def unary(data: bytes, context: grpc.ServicerContext) -> Any:
            with error_codec.from_errors(context):
                return behaviour(parse(data, kind), context)

        def stream(data: bytes, context: grpc.ServicerContext) -> Iterator[Any]:
            with error_codec.from_errors(context):
                yield from behaviour(parse(data, kind), context)

        make = getattr(grpc, f"{shape}_rpc_method_handler")
        serve = stream if handler.response_streaming else unary
        return make(serve, response_serializer=handler.response_serializer)


def parse(data: bytes, kind: type[M]) -> M:
    check_fields(data, kind)
    try:
        return kind.FromString(data)
    except DecodeError:
        raise malformed(kind) from None


def parse_hello(data: bytes) -> worker_pb2.Hello:
    """From the first frame of a stream."""
    frame = parse(data, worker_pb2.Frame)
    if not frame.HasField("hello"):
        raise InvalidArgumentError("The first frame of a stream must hold a Hello.")
    check_names(frame.hello)
    return frame.hello


def malformed(kind: type[Message]) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"A {kind.DESCRIPTOR.name} is malformed: its bytes are not such a message, or it nests "
        f"over {_DEEPEST} deep. Build it with stubs that are generated from opmesh's protos."
    )


def check_fields(data: bytes, kind: type[Message]) -> None:
    """Counts without parsing, and only until the rest is too short to pass the limit."""
    left, size = limits.MAX_FIELDS, len(data)
    at, end, fields = 0, size, _costly_fields(kind.DESCRIPTOR)
    outer: list[tuple[int, dict[int, Any]]] = []
    try:
        while 0 <= left < (size - at) // 2:
            if at == end:
                end, fields = outer.pop()
                continue
            left -= 1
            tag, at = _varint(data, at)
            if tag & 7 == _VARINT:
                at = _varint(data, at)[1]
            elif tag & 7 != _DELIMITED:
                at += _FIXED_SIZES[tag & 7]
            else:
                length, at = _varint(data, at)
                if length and fields.get(tag >> 3) is not None and at + length <= end:
                    outer.append((end, fields))
                    end, fields = at + length, _costly_fields(fields[tag >> 3])
                else:
                    left -= length // 2 if tag >> 3 in fields else 0
                    at += length
            if at > end or len(outer) > _DEEPEST:
                raise malformed(kind)
    except LookupError:
        raise malformed(kind) from None
    if left < 0:
        raise ResourceExhaustedError(
            f"A {kind.DESCRIPTOR.name} may hold {limits.MAX_FIELDS:,} fields at most, counting "
            "those of all its parts. Send fewer items, arguments or handles at a time."
        )


def check_names(message: Message) -> None:
    """For a message that is kept or quoted, and in which all text is a name or an address."""
    if message.ByteSize() <= limits.MAX_NAME_CHARACTERS:
        return
    for field, content in message.ListFields():
        if field.type not in (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_MESSAGE):
            continue
        for value in [content] if isinstance(content, str | Message) else content:
            if isinstance(value, Message):
                check_names(value)
            elif len(value) > limits.MAX_NAME_CHARACTERS:
                check_name(value, f"{message.DESCRIPTOR.name}.{field.name}")


def check_name(name: str, what: str) -> None:
    try:
        limits.check_name(name, what)
    except ValueError as problem:
        raise InvalidArgumentError(str(problem)) from None


@functools.cache
def _request_class(path: str) -> type[Message]:
    service, method = path.lstrip("/").split("/")
    found = descriptor_pool.Default().FindServiceByName(service).methods_by_name[method]
    return message_factory.GetMessageClass(found.input_type)


@functools.cache
def _costly_fields(descriptor: Any) -> dict[int, Any]:
    """By number: the type of each that is a message, and None for each that holds varints."""
    return {
        field.number: field.message_type
        for field in descriptor.fields
        if field.message_type is not None or field.type in _VARINT_TYPES
    }


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    if (value := data[at]) < 0x80:
        return value, at + 1
    value &= 0x7F
    for count in range(1, 10):
        value |= (data[at + count] & 0x7F) << 7 * count
        if data[at + count] < 0x80:
            return value, at + count + 1
    raise LookupError
