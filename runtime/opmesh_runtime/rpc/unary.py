"""Makes a unary call whose wait ends like any other in opmesh."""

from __future__ import annotations

import math
from typing import Any

import grpc

from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.rpc.credentials import Credentials


def unary_call(
    method: Any, request: Any, credentials: Credentials, peer: str, timeout: float
) -> Any:
    """Calls a stub's method and returns its response, or raises an opmesh error about `peer`."""
    try:
        future = method.future(
            request,
            metadata=credentials.metadata,
            timeout=None if math.isinf(timeout) else timeout,
        )
    except ValueError:
        raise UnavailableError(f"The connection to {peer} has been closed.") from None
    finished: Promise[None] = Promise()
    future.add_done_callback(lambda _: finished.resolve(None))
    try:
        finished.wait()
        return future.result()
    except grpc.RpcError as failure:
        raise error_codec.from_rpc(failure, peer) from None
    finally:
        future.cancel()
