"""A run's function and arguments on one replica, and what is remembered from run to run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from opmesh._execution.body import present_body
from opmesh._serialization.pickling import PayloadUnpickler
from opmesh._tensor import moves, remote
from opmesh._training.protocol.messages import StepRequest
from opmesh._training.replica import interception, lost_updates
from opmesh._training.replica.backward import BackwardPasses
from opmesh._training.replica.buffers import Buffers
from opmesh._training.replica.drift import DriftCheck
from opmesh._training.replica.exact import trial
from opmesh._training.replica.exact.metrics import MetricSync
from opmesh._training.replica.exact.sandbox import Sandbox
from opmesh._training.replica.lost_updates import CapturedCounters
from opmesh._training.replica.replica_group import ReplicaGroup
from opmesh._training.replica.rollback import StateSnapshot
from opmesh._training.replica.run_context import RunContext
from opmesh._training.replica.state import ReplicaState
from opmesh._training.replica.state_index import StateIndex
from opmesh_runtime.compat.dispatch import only_function_modes
from opmesh_runtime.engine.invocation import users_code
from opmesh_runtime.engine.randomness import RandomStream
from opmesh_runtime.tensors.trees import tree_map


class ReplicaCache:
    """What a replica has learnt from its runs, beside its state. Its lane owns it."""

    def __init__(self, stream: RandomStream) -> None:
        self.stream = stream
        self.trials = trial.TrialCache()
        self.drift = DriftCheck()
        #: Whether its last step drew random numbers, which its buffers may now hold.
        self.drew = False

    def share_trials(self, group: ReplicaGroup, counts: Sequence[int]) -> None:
        """All take the trials of the replica that has seen most. `counts` are those of each."""
        if len(set(counts)) > 1:
            latest = counts.index(max(counts))
            self.trials = group.gather_values(self.trials if group.rank == latest else None)[latest]


class Step:
    """The user's function in one run, with its objects. The thread of the run owns it."""

    def __init__(
        self,
        function: Callable[..., Any],
        request: StepRequest,
        state: ReplicaState,
        cache: ReplicaCache,
    ) -> None:
        self.request, self.name, self.cache = request, request.name, cache
        objects, self.gradients = state.objects, state.gradients
        #: What tells it from other functions, and from the same function on other objects.
        self.identity = (request.name, _line_of(function), request.given)
        #: All that the replica has, and those that the function is given.
        self.objects: list[Any] = list(objects.values())
        self.given = [objects[key] for key in request.given if key in objects]
        #: Whether its objects are on parameter servers. The function then `call`s the user's own.
        self.served = hasattr(getattr(function, "func", None), "_opmesh_served")
        #: The state at its start. It is set if the step may be tried.
        self.start: StateSnapshot
        self._function = function
        self._state_index: StateIndex
        self._metrics: MetricSync | None = None
        self._modes: list[Any] = []
        self._grad_enabled = self._autocast = False

    @property
    def has_process(self) -> bool:
        """Whether no other replica, and no client, draws from this process's generators."""
        return self.cache.stream.is_process_stream

    def prepare(
        self, run: RunContext, state_index: StateIndex, start: StateSnapshot | None
    ) -> None:
        """`start` is the present state, if that has been copied already."""
        interception.install()
        self._state_index = state_index
        if not run.watched:
            return
        run.buffers = Buffers(state_index.modules)
        self.gradients.begin_run(state_index)
        scalers = (each for each in state_index.schedulers if isinstance(each, GradScaler))
        scaled = run.exact and any(each.is_enabled() for each in scalers)
        run.passes = BackwardPasses(self.gradients, self.cache.trials.rule, scaled)
        if run.exact and run.has_batch:
            self.start = start or StateSnapshot(state_index, self.cache.stream)

    def perform(self, run: RunContext) -> Any:
        args, kwargs = arguments_of(self.request)
        if self.served:
            return self._function(*args, **kwargs)
        return self.call(run, self._function, args, kwargs)

    def call(self, run: RunContext, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls the user's own function."""
        if run.trial is not None:
            return self._call_in_group(run, function, args, kwargs)
        counters, body = None, present_body()
        if any(isinstance(each, Optimizer) for each in self.given):
            assert body.call is not None
            counters = CapturedCounters(function, self.objects, names_only=bool(body.call.captures))
        with lost_updates.guarded(self.request, (function, args, kwargs), self.objects):
            if run.watched:
                result = self._call_in_group(run, function, args, kwargs)
            else:
                result = users_code(function, args, kwargs)
        if counters is not None:
            counters.check(self.name)
        return result

    def call_for_trial(self, run: RunContext, contents: list[Any], box: Sandbox) -> None:
        """Calls the function afresh, with other contents in the slots of its arguments."""
        body = present_body()

        def own(value: Any) -> Any:
            if type(value) is torch.Tensor:
                return body.device.adopt(value.detach().clone())
            return value.copy() if isinstance(value, np.ndarray) else value

        function, kind = body.fresh_function().args[0], body.device.torch_device.type
        args, kwargs = arguments_of(self.request._replace(contents=tree_map(own, contents)))
        with contextlib.ExitStack() as outer:
            outer.enter_context(torch.set_grad_enabled(self._grad_enabled))
            outer.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
            torch.set_autocast_enabled(kind, self._autocast)
            outer.enter_context(box)
            if self.served:
                function(*args, **kwargs)
            else:
                self.call(run, function, args, kwargs)

    def before_update(self, run: RunContext) -> None:
        if self._metrics is not None:
            self._metrics.merge(run)  # Now, a loss can still stop the run at no cost.

    def _call_in_group(
        self, run: RunContext, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        device = run.group.device
        if run.trial is None:
            self._modes, self._grad_enabled = interception.current_modes(), torch.is_grad_enabled()
            self._autocast = torch.is_autocast_enabled(device.torch_device.type)
            self._metrics = MetricSync.among(self.given, self._state_index)
        # An accelerator's own mode stays innermost, since it looks at who calls it.
        at = len(self._modes) - (not device.plain)
        metrics = self._metrics if run.trial is None else None
        with metrics or contextlib.nullcontext():
            with only_function_modes([*self._modes[:at], run.mode, *self._modes[at:]]):
                result = users_code(function, args, kwargs)
            run.leave_any_loop()
            if metrics is not None:
                metrics.merge(run, last=True)
        if run.trial is None and (run.buffers or self.cache.drew):
            self.cache.drew = run.mode.drew_random_numbers or (
                self.cache.drew and not run.has_summed
            )
        return result


def arguments_of(request: StepRequest) -> Any:
    def here(value: Any) -> Any:
        return moves.copy_value(value, None) if type(value) is remote.RemoteTensor else value

    return PayloadUnpickler(request.arguments, tree_map(here, request.contents)).unpack()


def _line_of(function: Any) -> int:
    """Tells apart functions of one name, such as lambdas."""
    while isinstance(function, functools.partial):
        function = next(filter(callable, function.args), function.func)
    return getattr(getattr(function, "__code__", None), "co_firstlineno", 0)
