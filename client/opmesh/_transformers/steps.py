"""What a replica does for the Trainer. The stock Trainer's own methods do the computing."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import random
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import DistributedType, extract_model_from_parallel
from torch import Tensor, nn

from opmesh._execution.body import present_body
from opmesh._training.replica import interception
from opmesh._training.replica.context import replica_context
from opmesh._training.replica.current import current_run
from opmesh._training.replica.tensor_bytes import checksum
from opmesh._transformers import activations
from opmesh._transformers.activations import Outline
from opmesh._transformers.changes import Change, SharedVariables, Snapshot
from opmesh._transformers.comparing import ATOMS, are_equal, is_data, leaves_of
from opmesh._transformers.counts import Counts, Key, Pattern, RowCounter, rows_of_the_batch
from opmesh._transformers.inventory import OPTIMIZERS_OWN, Edit, attributes
from opmesh._transformers.transfers import Objects, is_activation, takes_edits
from opmesh_runtime.base.errors import InvalidArgumentError, UnimplementedError
from opmesh_runtime.compat.dispatch import only_function_modes
from opmesh_runtime.compat.transformers import set_device
from opmesh_runtime.tensors.trees import tree_map

#: The Trainer's attributes whose own attributes go to the replicas, and come back, one by one.
SETTINGS = ("args", "state")
_MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}


class Call(NamedTuple):
    """What goes with each run of one of the Trainer's steps."""

    #: The index of the model among the holders.
    model: int
    #: The Trainer's small attributes.
    values: dict[str, Any]
    #: Where in the training it is. With the replica, that seeds dropout.
    position: tuple[int, ...]
    #: The attributes in which an earlier step has left tensors from one replica's rows.
    partial: list[tuple[int, str]]
    #: The changes to numbers that earlier steps have found to be no counts of one replica's rows.
    tried: dict[Key, set[Pattern]]


class Effects(NamedTuple):
    """What a step has done beside computing, for the client to repeat."""

    #: The Trainer's attributes that it has changed, by a path such as "seen" or "args.beta".
    values: dict[str, Change]
    #: Those of the model and the other holders, by the holder's index and their name.
    held: dict[tuple[int, str], Change]
    #: Those of the user's own whose values stay on the replica, each as an outline.
    stayed: dict[tuple[int, str], Change]
    #: Those that installed code keeps for itself, whether they are `held` or stay.
    installed: dict[tuple[int, str], list[Outline]]
    #: What it has given to `self.log`.
    logs: list[dict[str, Any]]


class _Accelerator:
    """Stands for Accelerate's, as it is in one process that has the whole batch."""

    parallelism_config = scaler = None
    distributed_type = DistributedType.NO
    num_processes = 1
    process_index = local_process_index = 0
    is_main_process = is_local_main_process = True

    def __init__(self, device: torch.device, mixed_precision: str) -> None:
        #: It ends with the forward pass.
        self.forward = contextlib.ExitStack()
        self.device, self.mixed_precision = device, mixed_precision
        self.sync_gradients = current_run().syncing

    def backward(self, loss: Tensor, **options: Any) -> None:
        self.forward.close()
        loss.backward(**options)

    def unwrap_model(self, model: nn.Module, *_: Any, **options: Any) -> Any:
        return extract_model_from_parallel(model, True, options.get("keep_torch_compile", True))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.mixed_precision == "bf16")

    def print(self, *args: Any, **kwargs: Any) -> None:
        if replica_context().replica_id == 0:
            print(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UnimplementedError(
            f"compute_loss runs on the workers, where self.accelerator has no {name!r}. For the "
            "other workers' rows, use om.replica_context().all_gather(x) or all_reduce(x)."
        )


@takes_edits
def training_step(
    objects: Objects, call: Call, inputs: Any, items: Any, syncing: bool
) -> tuple[Tensor, Effects, Counts]:
    """Returns the whole batch's loss."""
    run, context = current_run(), replica_context()
    rows, whole_rows = max(run.rows[run.group.rank], 1), rows_of_the_batch()
    if items is not None and rows != whole_rows:
        # A sum over the batch, divided by its items, so becomes a mean over the rows. Such a term
        # then weighs as the loss's other terms do, with or without a trial.
        items = items * (rows / whole_rows)
    if run.passes is not None and run.trial is None:
        run.means.operands = {}
    accumulation = contextlib.nullcontext() if syncing else context.no_sync()
    counter = RowCounter(functools.partial(_value_of, objects), call.tried)
    with accumulation, _acting(objects, call, run.replica_id) as effects, counter.reading():
        model = objects["holders"][call.model]
        loss = objects["root"]._opmesh_stock().training_step(model, inputs, items)
    if run.passes is not None:
        whole = run.passes.whole_loss
        loss = context.all_reduce(loss, op="mean") if whole is None else loss.new_tensor(whole)
    changed: dict[Key, Any] = {path: change.value for path, change in effects.values.items()}
    own = (effects.held.keys() | effects.stayed.keys()) - effects.installed.keys()
    changed |= {key: _value_of(objects, key) for key in own.difference(call.partial)}
    return loss, effects, counter.check(changed)


@takes_edits
def clip_gradients(objects: Objects, indexes: Sequence[int], *options: Any) -> Tensor:
    return nn.utils.clip_grad_norm_([objects["parameters"][i] for i in indexes], *options)


@takes_edits
def optimizer_step(objects: Objects, owners: Sequence[int], clears: bool) -> list[Edit]:
    """Returns the settings that it has changed. `owners` are the optimizers and their groups."""

    def settings() -> dict[tuple[int, str], Any]:
        return {
            (index, name): copy.deepcopy(value)
            for index in owners
            for name, value in attributes(objects["holders"][index]).items()
            if name not in OPTIMIZERS_OWN and is_data(value, most=64)
        }

    before = settings()
    objects["root"].optimizer.step()
    if clears:
        objects["root"].model.zero_grad()
    changed = (pair for pair in settings().items() if not are_equal(before.get(pair[0]), pair[1]))
    return [(*key, value) for key, value in changed]


@takes_edits
def zero_gradients(objects: Objects) -> None:
    objects["root"].model.zero_grad()


@takes_edits
def prediction_step(
    objects: Objects, call: Call, batches: Sequence[tuple[Any, Any]], options: Any, reduces: bool
) -> list[tuple[Any, Effects]]:
    """Each replica has whole batches, so any loss and any output is that of one process."""
    trainer, results = objects["root"], []
    current_run().independent = True
    with only_function_modes(interception.current_modes()):
        for stream, inputs in batches:
            with _acting(objects, call, stream) as effects:
                model = objects["holders"][call.model]
                loss, logits, labels = trainer._opmesh_stock().prediction_step(
                    model, inputs, *options
                )
                if reduces and logits is not None:
                    logits = trainer.preprocess_logits_for_metrics(logits, labels)
            results.append(((loss, logits, labels), effects))
    return results


@contextlib.contextmanager
def _acting(objects: Objects, call: Call, stream: Any) -> Iterator[Effects]:
    """A scope in which the stand-in has all its attributes. It fills the effects as it ends."""
    run, own = current_run(), vars(objects["root"])
    values = copy.deepcopy({k: v for k, v in call.values.items() if k not in SETTINGS})
    args, device = call.values["args"], present_body().device.torch_device
    set_device(args, device)
    if run.trial is None:
        _seed(zlib.crc32(repr((args.seed, call.position, stream)).encode()))
    effects, kept = Effects({}, {}, {}, {}, []), dict(own)

    def log(logs: dict[str, Any], start_time: float | None = None) -> None:
        has_combined = run.has_combined
        effects.logs.append({name: _over_the_batch(name, value) for name, value in logs.items()})
        run.has_combined = has_combined  # The step does not see those means.

    given = {"args": args, "state": call.values["state"], "log": log}
    accelerator = given["accelerator"] = _Accelerator(
        device, getattr(args, "mixed_precision", "no")
    )
    own.update(values | given)
    try:
        if run.trial is not None:
            yield effects
            return
        unread = activations.unread(objects["holders"], call.partial)
        with _noting(objects, kept, call, effects), accelerator.forward as forward:
            # Between the two passes there may be a trial, which copies every tensor.
            forward.enter_context(unread())
            if run.passes is not None:
                run.passes.scope = unread
            yield effects
    finally:
        own.clear()
        own.update(kept)


def _value_of(objects: Objects, key: Key) -> Any:
    if isinstance(key, tuple):
        return attributes(objects["holders"][key[0]]).get(key[1])
    owner, dot, name = key.rpartition(".")
    return _trainers_own(objects)[owner + dot].get(name)


def _trainers_own(objects: Objects) -> dict[str, dict[str, Any]]:
    """Its attributes and those of its settings, by how their paths begin."""
    own = vars(objects["root"])
    return {"": own} | {f"{name}.": vars(own[name]) for name in SETTINGS}


@contextlib.contextmanager
def _noting(
    objects: Objects, replicated: dict[str, Any], call: Call, effects: Effects
) -> Iterator[None]:
    """Puts what is changed in its scope among the effects, or refuses that."""
    owners, holders = _trainers_own(objects), objects["holders"]
    apart = set(map(id, holders))
    of_trainer = {
        prefix: Snapshot(owner, apart, () if prefix else SETTINGS)
        for prefix, owner in owners.items()
    }
    of_holders = {
        index: Snapshot(attributes(each), apart, _MODULE_TABLES)
        for index, each in enumerate(holders)
        if not isinstance(each, torch.optim.Optimizer)
    }
    shared = SharedVariables(objects["code"], apart)
    yield
    shared.check()
    for prefix, snapshot in of_trainer.items():
        for name, change in snapshot.changes(owners[prefix]).items():
            if change.in_place and not prefix and name in replicated:
                raise InvalidArgumentError(
                    f"compute_loss has changed self.{name} in place, which is too large or too "
                    "complex to come back from the workers. Assign it a new value instead, or "
                    "keep it in a buffer of the model."
                )
            if not _can_be_sent(change.value, objects=True):
                raise InvalidArgumentError(
                    f"compute_loss has put a {type(change.value).__name__} in self.{prefix}{name}, "
                    "which cannot come back from the workers. Make it before the training, or "
                    "keep it in a local variable."
                )
            effects.values[prefix + name] = tree_map(_detached, change)
    authorship = activations.Authorship(objects["code"])
    for index, snapshot in of_holders.items():
        for name, change in snapshot.changes(attributes(holders[index])).items():
            if change.in_place and _is_large_array(change.value):
                # A trial of the step may have changed it too, and keeps no copy of one so large.
                raise InvalidArgumentError(
                    f"A step has changed {type(holders[index]).__name__}.{name} in place, which is "
                    "too large to come back from the workers. Assign it a new value instead, or "
                    "keep it in a buffer of the model."
                )
            outlines = authorship.outlines(holders[index], name, change)
            if outlines is not None:
                effects.installed[index, name] = outlines
            if _can_be_sent(change.value) and not any(map(is_activation, leaves_of(change.value))):
                effects.held[index, name] = tree_map(_detached, change)
            elif outlines is None and (index, name) not in call.partial:
                effects.stayed[index, name] = change._replace(value=_outline(change.value))


def _outline(value: Any) -> list[Any]:
    """Enough of it to tell whether replicas differ: its numbers, and its tensors' checksums."""
    return [
        torch.tensor(checksum(leaf), device="cpu") if type(leaf) is Tensor else leaf
        for leaf in leaves_of(value)
        if type(leaf) is Tensor or type(leaf) in ATOMS
    ]


def _is_large_array(value: Any) -> bool:
    return type(value) in (Tensor, np.ndarray) and not is_data(value)


def _can_be_sent(value: Any, objects: bool = False) -> bool:
    return value is ... or is_data(value, objects, most=math.inf)


def _seed(seed: int) -> None:
    """So that `seed` repeats a training, and a resumed one draws what it would have."""
    step = current_run().step
    step.cache.stream.fork(seed)
    if step.has_process:
        random.seed(seed)
        np.random.seed(seed ^ 1)  # It would draw the same bits as PyTorch's.


def _over_the_batch(name: str, value: Any) -> Any:
    if current_run().independent:
        return _detached(value)
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "fiu":
        own = torch.tensor(
            np.asarray(value),
            dtype=torch.float64 if value.dtype.kind == "f" else torch.int64,
            device="cpu",
        )
        return _over_the_batch(name, own).cpu().numpy().astype(value.dtype)[()]
    if type(value) is int or (isinstance(value, Tensor) and not value.is_floating_point()):
        # Workers with as many rows each agree on a count too, so comparing them would not tell.
        raise InvalidArgumentError(
            f"compute_loss has logged {name!r} as an integer, which may be a count of one worker's "
            'rows. For a count, log float(om.replica_context().all_reduce(n, op="sum")). For any '
            "other number, log float(n), which gives the whole batch's mean."
        )
    if not isinstance(value, float | Tensor) or replica_context().num_replicas == 1:
        return _detached(value)
    with torch.no_grad():
        mean = replica_context().all_reduce(value, op="mean")
    return mean if isinstance(value, Tensor) else mean.item()


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value
