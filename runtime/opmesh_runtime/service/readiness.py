"""The one line in which a service tells whoever started it how its start went."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass

from opmesh_protos.v1 import common_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import OpmeshError


@dataclass(frozen=True)
class Ready:
    """What a service reports once it serves."""

    #: A worker's full task name, or "coordinator".
    task: str
    address: str
    metrics_url: str | None


def encode(outcome: Ready | OpmeshError) -> bytes:
    if isinstance(outcome, Ready):
        fields = dataclasses.asdict(outcome)
    else:
        message = error_codec.to_proto(outcome)
        fields = {"error": message.message, "code": message.code}
    return json.dumps(fields).encode() + b"\n"


def decode(line: bytes) -> Ready | OpmeshError:
    fields = json.loads(line)
    if "error" in fields:
        error = common_pb2.Error(code=fields["code"], message=fields["error"])
        return error_codec.from_proto(error)
    return Ready(**fields)
