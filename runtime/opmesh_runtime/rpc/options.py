"""The gRPC options, headers and health names on which both ends of a connection must agree."""

from __future__ import annotations

from opmesh_runtime.base.limits import MAX_MESSAGE_BYTES

#: Within how many seconds a silent peer is noticed, unless the coordinator is told otherwise.
LIVENESS_TIMEOUT = 10.0

Options = list[tuple[str, int]]

#: On a `Worker` RPC that is sent to the coordinator, the full name of the task to relay it to.
RELAY_HEADER = "opmesh-relay-to"
#: How a port's answer begins for a caller that is wrong about TLS. gRPC quotes the status.
REFUSAL = b"HTTP/1.1 426"


def channel_options() -> Options:
    return [
        *_shared(LIVENESS_TIMEOUT),
        ("grpc.enable_http_proxy", 0),
        # Otherwise a new channel inherits the backoff of an old one to the same address.
        ("grpc.use_local_subchannel_pool", 1),
        # `min_reconnect_backoff_ms` is left alone: despite its name, it is the connect timeout.
        ("grpc.initial_reconnect_backoff_ms", 100),  # The least that gRPC accepts.
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ]


def server_options(liveness_timeout: float) -> Options:
    return [
        *_shared(liveness_timeout),
        ("grpc.so_reuseport", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 500),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def _shared(liveness_timeout: float) -> Options:
    # No ping waits for a GIL that a user's code can hold. Most of the timeout goes to waiting for
    # the answer, so that a busy machine is not taken for a dead one. A tenth is left as a margin.
    interval, ping_timeout = int(liveness_timeout * 200), int(liveness_timeout * 700)
    return [
        ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", interval),
        ("grpc.keepalive_timeout_ms", ping_timeout),
        # This one bounds the wait for the answer to a ping. gRPC publishes no name for it.
        ("grpc.http2.ping_timeout_ms", ping_timeout),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def health_name(process: int) -> str:
    """A service that only that process reports as healthy."""
    return f"opmesh.process.{process:x}"
