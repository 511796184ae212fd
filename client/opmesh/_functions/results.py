"""Turns a call's reply into its value, and joins that to the caller's autograd graph."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from opmesh._execution.runner import SavedGraph
from opmesh._functions import calls
from opmesh._functions.reference import Ref
from opmesh._functions.serialized import CallArguments, SerializedFunction
from opmesh._serialization import reducers
from opmesh._serialization.pickling import PayloadUnpickler, is_plain
from opmesh._session.client import Client
from opmesh._session.peer import Handle, PeerDevice
from opmesh._tensor import moves, remote, scope
from opmesh_protos.v1 import tensor_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import FailedPreconditionError, OpmeshError, UnimplementedError
from opmesh_runtime.compat.autograd import backward_accumulates
from opmesh_runtime.compat.tensor import get_grad, set_grad, version
from opmesh_runtime.transport.link import DecodedReply


class CallersGraph:
    """The caller's tensors as they were at the call, which its result must be joined to."""

    gradients: Sequence[torch.Tensor | None] = ()

    def __init__(self, arguments: CallArguments, name: str) -> None:
        self.name, self.device = name, arguments.device
        self.leaves, self._tensors = arguments.leaves, arguments.tensors
        self._cut_off = arguments.cut_off
        if self.leaves:
            self.gradients = [get_grad(leaf) if leaf.is_leaf else None for leaf in self.leaves]
        # The saved graph has these only as handles, so its device cannot see later writes to them.
        self._lent: dict[int, tuple[remote.RemoteTensor, int]] = {}
        for index, tensor in self._tensors.items() if arguments.grad_enabled else ():
            if _is_lent(tensor, self.device):
                self._lent[index] = (tensor, version(tensor))

    def queue(self) -> None:
        """A queued call writes before all that is done next, so it invalidates none of that."""
        self._tensors = {}

    def note_written(self, slots: list[int]) -> None:
        for index in self._tensors.keys() & slots if slots else ():
            tensor = self._tensors[index]
            torch.autograd.graph.increment_version(tensor)
            if index in self._lent:
                self._lent[index] = (tensor, version(tensor))
        self._tensors = {}

    def check_unchanged(self) -> None:
        if self._cut_off:
            raise reducers.no_gradient(self._cut_off)
        if any(version(tensor) != then for tensor, then in self._lent.values()):
            raise FailedPreconditionError(
                f"An input of {self.name} has been modified by an inplace operation since the "
                "call, so its gradients would be wrong. Call backward() first, or pass a clone."
            )


def _is_lent(tensor: remote.RemoteTensor, device: PeerDevice) -> bool:
    handle = tensor._handle
    return tensor.requires_grad if handle.storage.shared else handle.device is not device


class CallResult:
    """An immutable reply, which holds its handles from the moment that it arrives."""

    handles: Sequence[Handle] = ()

    def __init__(self, reply: DecodedReply, client: Client, arguments: list[Handle]) -> None:
        """A result that is a view of one of the `arguments` shares its record of uses."""
        assert reply.payload is not None
        self.payload, self.sets_gradients = reply.payload, reply.message.sets_gradients
        if self.payload.slots:
            self.handles = self._take_handles(client, arguments)

    def _take_handles(self, client: Client, arguments: list[Handle]) -> list[Handle]:
        handles: list[Handle] = []
        storages = {handle.storage.id: handle.storage for handle in arguments}
        problem = None
        for message, _ in self.payload.slots:
            assert isinstance(message, tensor_pb2.Handle)
            try:
                handles.append(client.handle(message, storages.get(message.storage)))
            except OpmeshError as error:
                problem = error_codec.fresh(error)
                message.ClearField("meta")
                handles.append(client.handle(message))  # To be released with the rest.
            storages[message.storage] = handles[-1].storage
        if problem is not None:
            handles.clear()
            raise problem
        return handles

    def unpack(self, call: CallersGraph) -> Any:
        if not self.handles:
            value, gradients, written = self._load(call, [])
        else:
            with scope.entered(None), torch.inference_mode(False), torch.enable_grad():
                value, gradients, written = self._load(call, self._contents(call))
        for index, gradient in gradients.items():
            if call.leaves[index].is_leaf:
                _set_gradient(call.leaves[index], call.gradients[index], gradient)
        call.note_written(written)
        call.gradients = ()
        return value

    @property
    def differentiable_slots(self) -> list[int]:
        """The slots through which gradients flow back."""
        return [index for index, slot in enumerate(self.payload.slots) if slot.requires_grad]

    def outputs(self, call: CallersGraph) -> Sequence[torch.Tensor]:
        """The tensors of those slots, joined to the caller's graph."""
        if not (handles := [self.handles[index] for index in self.differentiable_slots]):
            return ()
        # A graph that only the parameters of a Ref's object feed still needs an input here.
        inputs = call.leaves or [torch.empty(0, requires_grad=True, device="cpu")]
        return _RemoteGraph.apply(Ref(self.handles[-1]), handles, call, *inputs)  # type: ignore[no-untyped-call,no-any-return]

    def _contents(self, call: CallersGraph) -> list[Any]:
        contents: list[Any] = list(self.handles)
        for index, tensor in zip(self.differentiable_slots, self.outputs(call), strict=True):
            contents[index] = tensor
        return contents

    def _load(self, call: CallersGraph, contents: list[Any]) -> Any:
        try:
            if is_plain(data := self.payload.pickle):
                return pickle.loads(data)
            return PayloadUnpickler(data, contents).unpack()
        except OpmeshError:
            raise
        except Exception as error:
            raise FailedPreconditionError(
                f"The result of {call.name} could not be loaded here: {error!r}. Install the "
                f"packages that {call.device.name} has, or return plainer values."
            ) from error


def _set_gradient(leaf: torch.Tensor, sent: torch.Tensor | None, new: torch.Tensor | None) -> None:
    with scope.entered(None), torch.no_grad():
        new = None if new is None else moves.bring(new, moves.location(leaf)).to(leaf.device)
        # Calls that were queued together each began with no gradient, and theirs add up.
        now = get_grad(leaf)
        set_grad(leaf, now + new if sent is None and now is not None and new is not None else new)


class _RemoteGraph(torch.autograd.Function):
    """One autograd node for all that a call did. The device's saved graph lives as long as it."""

    @staticmethod
    def forward(
        ctx: Any,
        saved_graph: Ref[SavedGraph],
        outputs: list[Handle],
        call: CallersGraph,
        *inputs: torch.Tensor,
    ) -> Any:
        ctx.saved_graph, ctx.homes = saved_graph, [(moves.location(t), t.device) for t in inputs]
        ctx.call = call
        ctx.set_materialize_grads(False)
        return tuple(remote.wrap(handle) for handle in outputs)

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise UnimplementedError(
                "Only first derivatives flow through an om.function. Take higher ones inside it."
            )
        ctx.call.check_unchanged()
        gradients: Sequence[torch.Tensor | None] = [None] * len(ctx.homes)
        if any(seed is not None for seed in seeds):
            arguments = (ctx.saved_graph, seeds, backward_accumulates())
            gradients = calls.Call(_backward(), arguments, {}).run() or gradients
        pairs = zip(gradients, ctx.homes, strict=True)
        back = (g if g is None else moves.bring(g, home).to(on) for g, (home, on) in pairs)
        return None, None, None, *back


@functools.cache
def _backward() -> SerializedFunction:
    return SerializedFunction(
        SavedGraph.backward, "the backward pass of a function", users_code=True
    )
