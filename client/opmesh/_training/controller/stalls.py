"""When a function has run for too long, and where it is stuck."""

from __future__ import annotations

import statistics
from collections import OrderedDict, deque
from collections.abc import Hashable

import torch

from opmesh._functions.calls import Call
from opmesh._session.ambient import current_client
from opmesh._session.peer import PeerDevice
from opmesh._tensor import scope
from opmesh._training.controller.calls import shipment_of
from opmesh_runtime.base.errors import OpmeshError
from opmesh_runtime.engine.report import RunningCall, running_calls

#: No call is a stall before this many seconds.
STALL_SECONDS = 20.0
#: Nor before this many of its function's usual durations. The rest of ten is for the report.
_USUAL_DURATIONS = 9
_DURATIONS_KEPT = 15
_FUNCTIONS_KEPT = 256
#: How long a task gets to say where its calls are, in seconds.
_ANSWER_SECONDS = 3.0


class StallPolicy:
    """Learns how long each function usually takes. It has no clock, and its owner guards it."""

    def __init__(self) -> None:
        # The function that finished longest ago is first.
        self._durations: OrderedDict[Hashable, deque[float]] = OrderedDict()

    def finished(self, function: Hashable, seconds: float) -> None:
        """Notes the duration of a call that has returned."""
        durations = self._durations.pop(function, None) or deque(maxlen=_DURATIONS_KEPT)
        durations.append(seconds)
        self._durations[function] = durations
        if len(self._durations) > _FUNCTIONS_KEPT:
            self._durations.popitem(last=False)

    def threshold(self, function: Hashable) -> float:
        """After how many seconds a call of that function is reported."""
        return max(STALL_SECONDS, _USUAL_DURATIONS * self.usual(function))

    def usual(self, function: Hashable) -> float:
        """The low median, since a first call that compiles is no guide to the second."""
        return statistics.median_low(self._durations.get(function) or (0.0,))


def calls_on(device: PeerDevice) -> list[RunningCall] | None:
    """This client's running calls there, the longest first. None if the task does not answer."""
    try:
        with torch.no_grad(), scope.entered(None):
            call = Call(shipment_of(_list_calls), (), {}, device)
            calls: list[RunningCall] = call.run_outside_lanes(_ANSWER_SECONDS)
    except OpmeshError:
        return None
    return [each for each in calls if each.device == device.name and each.name != call.name]


def stack_of(call: Call) -> str:
    """Indented lines for a log or an error. It waits for a few seconds at most."""
    calls = calls_on(call.device)
    if calls is None:
        return "  Its task does not answer: it may be frozen, or in C code that holds the GIL."
    its = (each.stack for each in calls if each.request == call._request.id)
    return next(its, "  It is not running there: it waits for earlier work, or has just ended.")


def _list_calls() -> list[RunningCall]:
    return running_calls(current_client().context)
