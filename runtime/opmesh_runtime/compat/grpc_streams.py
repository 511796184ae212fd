"""gRPC's experimental form of streaming handler, which writes its responses through a callback."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import grpc


def writable_stream_handler(
    serve: Callable[[Iterator[bytes], grpc.ServicerContext, Any], None],
    deserialize: Callable[[bytes], bytes],
) -> Any:
    """A handler that calls the function `serve(requests, context, write)`, instead of iterating.

    Any thread may call `write(response)`, one at a time. `write(None)` ends the stream.
    """
    vars(serve)["experimental_non_blocking"] = True
    return grpc.stream_stream_rpc_method_handler(serve, deserialize)
