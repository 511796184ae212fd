"""One call of the Trainer's `train`, `evaluate` or `predict`, as runs on the replicas."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from opmesh._tensor.transfer import fetch
from opmesh._training.controller.per_replica import PerReplica
from opmesh._training.data.batch import Batch, Destination, FunctionSplitter, RowSplitter, Splitter
from opmesh._training.data.row_inference import LoaderHints
from opmesh._training.strategies.strategy import Strategy
from opmesh._transformers import activations, steps
from opmesh._transformers.changes import Change, assign
from opmesh._transformers.comparing import are_equal, digest, leaves_of
from opmesh._transformers.counts import Counts, Key, Pattern
from opmesh._transformers.lookahead import Dealt, Lookahead, PendingBatch
from opmesh._transformers.mirror import Mirror
from opmesh._transformers.stand_in import StandIn, bare
from opmesh._transformers.steps import SETTINGS, Call, Effects
from opmesh_runtime.base.errors import InvalidArgumentError, UnimplementedError
from opmesh_runtime.compat.dispatch import no_subclass_torch_function
from opmesh_runtime.compat.modules import WRAPPED_BY_SCHEDULER, mark_stepped

_log = logging.getLogger("opmesh")
_PREPROCESS = "preprocess_logits_for_metrics"


@dataclasses.dataclass
class Draws:
    """What makes a Trainer's calls draw other random numbers than its earlier ones did."""

    trainings: int = 0
    #: Those that have left the script's generator as it was. Its state tells the others apart, and
    #: follows `torch.manual_seed` and checkpoints as the stock Trainer's draws do.
    evaluations: int = 0


class Session:
    """The thread that runs the Trainer's loop owns it."""

    def __init__(self, trainer: Any, strategy: Strategy, boundary: type, draws: Draws) -> None:
        self._trainer, self._strategy, self._draws = trainer, strategy, draws
        self._stand_in = StandIn(trainer, boundary)
        self._mirror = Mirror(self._strategy, self._stand_in.roots, self._stand_in.packed)
        self._undo = contextlib.ExitStack()
        self._models: list[nn.Module] = []
        self._stand_in.extras["_opmesh_models"] = self._models
        # Logits may be far larger than what is made of them. But a subclass must see them first.
        self._may_reduce = type(trainer).prediction_step is vars(boundary)["prediction_step"]
        if self._may_reduce:
            self._stand_in.extras[_PREPROCESS] = getattr(trainer, _PREPROCESS)
        self._reduces = False
        self._lookahead: Lookahead | None = None
        self._evaluation: tuple[int, ...] = ()  # The position of the present one.
        self._tries: Counter[int] = Counter()  # How often each of its batches has been predicted.
        self._driven: Any = None  # The optimizer whose steps it has taken over.
        self._passes = 0  # Since the last update.
        self._tried: dict[Key, set[Pattern]] = {}
        self._copies = 0  # As the mirror's were, when those were tried.
        self._has_trained = self._has_warned = False
        self._undo.enter_context(self._mirror.watching())

    def close(self, failure: BaseException | None) -> None:
        """Leaves the trained values in the client's objects, after a failure too if it can."""
        self._draws.trainings += self._has_trained
        try:
            self._mirror.pull()
        except Exception as error:
            if failure is None:
                raise
            failure.add_note(f"The model's latest weights could not be fetched either: {error}")
        finally:
            self._undo.close()
            self._mirror.close()

    # Training.

    def take_over_updates(self) -> None:
        """The stock loop clips and updates through these objects, so it needs no copy of ours."""
        trainer = self._trainer
        handler = trainer.callback_handler
        stock_event = handler.on_optimizer_step

        def on_optimizer_step(*args: Any, **kwargs: Any) -> Any:
            control = stock_event(*args, **kwargs)
            self._zero_gradients()
            return control

        self._replace(trainer.accelerator, "clip_grad_norm_", self._clip)
        self._replace(handler, "on_optimizer_step", on_optimizer_step)

    def training_step(self, model: nn.Module, inputs: Any, items: Any) -> Tensor:
        trainer, mirror = self._trainer, self._mirror
        model.train()
        if callable(getattr(trainer.optimizer, "train", None)):
            trainer.optimizer.train()
        call = self._call(model, trainer.state.global_step, self._passes, self._draws.trainings)
        syncing = trainer.accelerator.sync_gradients
        with mirror.changing():
            result = mirror.run(steps.training_step, call, self._split(inputs), items, syncing)
            mirror.has_gradients = self._has_trained = True
            self._passes += 1
            losses, effects, counts = zip(*_answers(result), strict=True)
            self._check_alike(effects)
            self._note_partial(effects)
            self._check_counts(counts, effects[0])
            mirror.adopt(effects[0].held, everywhere=True)
        self._repeat(effects[0])
        return losses[0].to(trainer.args.device)  # type: ignore[no-any-return]

    def _split(self, inputs: Any) -> Batch:
        splitter: Splitter = RowSplitter(inputs, LoaderHints())
        if splitter.error or not getattr(splitter, "rows", None):
            if not self._has_warned:
                self._has_warned = True
                _log.warning(
                    "One worker computes this batch alone, since its fields do not all have one "
                    "entry for each example on axis 0."
                )
            splitter = FunctionSplitter(lambda batch, n: [batch, *[{}] * (n - 1)], inputs)
        return Batch(splitter, Destination(self._strategy._controller.layout, True))

    def _clip(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        if not self._has_trained:
            raise UnimplementedError(
                f"{type(self._trainer).__name__}.training_step has not called "
                "super().training_step(...), so it would train in this process alone. Call that, "
                "and put a loss of your own in compute_loss."
            )
        self._take_over_optimizer()
        mirror = self._mirror
        mirror.push()
        places = {id(each): index for index, each in enumerate(mirror.known.parameters)}
        given = [parameters] if isinstance(parameters, Tensor) else parameters
        indexes = [places[id(each)] for each in given if id(each) in places]
        with mirror.changing():
            result = mirror.run(steps.clip_gradients, indexes, max_norm, norm_type)
            mirror.has_gradients = True
        return _answers(result)[0]  # type: ignore[no-any-return]

    def _take_over_optimizer(self) -> None:
        if (optimizer := self._trainer.optimizer) is not self._driven:
            self._driven = optimizer

            def step(closure: None = None) -> None:
                self._update()

            setattr(step, WRAPPED_BY_SCHEDULER, True)
            self._replace(optimizer, "step", step)

    def _update(self) -> None:
        trainer, mirror = self._trainer, self._mirror
        mirror.push()
        holders = enumerate(mirror.known.holders)
        owners = [i for i, each in holders if isinstance(each, torch.optim.Optimizer | dict)]
        clears = not any(map(_hears_of_updates, trainer.callback_handler.callbacks))
        with mirror.changing(optimizers=True):
            for edit in _answers(mirror.run(steps.optimizer_step, owners, clears))[0]:
                mirror.known.adopt(*edit)
            if clears:
                self._forget_gradients()
        self._passes = 0
        mark_stepped(trainer.optimizer)
        mark_stepped(bare(trainer.optimizer))

    def _zero_gradients(self) -> None:
        if self._mirror.has_gradients:
            self._mirror.push()
            with self._mirror.changing():
                self._mirror.run(steps.zero_gradients)
                self._forget_gradients()

    def _forget_gradients(self) -> None:
        self._mirror.has_gradients = False
        with no_subclass_torch_function():
            self._trainer.model.zero_grad()

    # Evaluation.

    @contextlib.contextmanager
    def evaluating(self, loader: Any) -> Iterator[Lookahead]:
        """The scope of an evaluation's loop. It gives the loader for that."""
        trainer = self._trainer
        outer = self._lookahead, self._reduces, self._evaluation, self._tries
        start = _generator_state()
        self._evaluation, self._tries = (start, self._draws.evaluations), Counter()
        self._lookahead = Lookahead(loader, lambda: self._strategy.num_replicas)
        if preprocess := getattr(trainer, _PREPROCESS) if self._may_reduce else None:
            self._stand_in.extras[_PREPROCESS], self._reduces = preprocess, True
            setattr(trainer, _PREPROCESS, None)
        try:
            yield self._lookahead
            self._mirror.end_evaluation()
        finally:
            self._lookahead, self._reduces, self._evaluation, self._tries = outer
            self._draws.evaluations += _generator_state() == start
            trainer.callback_handler.eval_dataloader = loader
            if preprocess:
                setattr(trainer, _PREPROCESS, preprocess)

    def prediction_step(self, model: nn.Module, inputs: Any, *options: Any) -> Any:
        pending = list(self._lookahead.pending) if self._lookahead is not None else []
        if not (pending and pending[0].inputs is inputs and pending[0].is_unchanged()):
            pending = [PendingBatch(pending[0].number if pending else 0, inputs)]
        position, mirror = self._evaluation, self._mirror
        if self._lookahead is None:
            self._draws.evaluations += 1
            position = _generator_state(), -self._draws.evaluations
        call = self._call(model, self._trainer.state.global_step, -1, *position)
        values = {k: vars(v) if k in SETTINGS else v for k, v in call.values.items()}
        conditions = [mirror.revision, call.model, options, digest(values)]
        if not are_equal(pending[0].conditions, conditions):
            mirror.begin_evaluation()
            batches = Dealt([((b.number, self._tries[b.number]), b.inputs) for b in pending])
            answers = mirror.read(steps.prediction_step, call, batches, options, self._reduces)
            results = (result for answer in answers for result in answer)
            for batch, result in zip(pending, results, strict=True):
                batch.result, batch.conditions = result, conditions
                mirror.unsettle(result[1].held)
        (outputs, effects), pending[0].conditions = pending[0].result, None
        self._tries[pending[0].number] += 1
        if self._lookahead is None:
            mirror.end_evaluation()
        mirror.adopt(effects.held, everywhere=False)
        self._repeat(effects)
        return outputs

    # Both.

    def _call(self, model: nn.Module, *position: int) -> Call:
        if not any(model is each for each in (self._trainer.model, *self._models)):
            self._models.append(model)
        self._mirror.push()
        if self._mirror.copies != self._copies:  # The holders have other indexes.
            self._copies, self._tried = self._mirror.copies, {}
        index, partial = self._mirror.known.index_of(model), sorted(self._mirror.partial)
        return Call(index, self._stand_in.values(), position, partial, self._tried)

    def _check_alike(self, effects: Sequence[Effects]) -> None:
        first, *others = map(self._to_agree_on, effects)
        for other in others:
            for name in sorted(first.keys() | other.keys()):
                if not are_equal(first.get(name, ...), other.get(name, ...)):
                    raise InvalidArgumentError(
                        f"A step has given {name[0]} another value on each worker, since each has "
                        "its own rows. Keep the whole batch's value instead, from "
                        'om.replica_context().all_reduce(x, op="mean") or all_gather(x). Or pass '
                        "it to self.log as a float, or keep it in a local variable."
                    )

    def _note_partial(self, effects: Sequence[Effects]) -> None:
        mirror, changes = self._mirror, [each.held | each.stayed for each in effects]
        for key in {key for each in effects for key in each.installed} - mirror.partial:
            if activations.differ(
                [each.installed[key] for each in effects if key in each.installed]
            ):
                mirror.partial.add(key)
        for key in changes[0].keys() - mirror.partial - effects[0].installed.keys():
            first, *others = fetch([each.get(key) for each in changes])
            if not all(are_equal(first, other) for other in others):
                mirror.partial.add(key)

    def _check_counts(self, counts: Sequence[Counts], effects: Effects) -> None:
        """What would differ among unequal shares is treated as if it did."""
        own = {path[0] for path, _ in set.intersection(*(each.own for each in counts))}
        for key in sorted(own, key=str):
            if isinstance(key, str):
                name = f"self.{key}"
            elif self._is_scratch(key, effects):
                self._mirror.partial.add(key)
                continue
            else:
                name = f"{type(self._mirror.known.holders[key[0]]).__name__}.{key[1]}"
            raise InvalidArgumentError(
                f"A step has counted one worker's own rows in {name}. Add "
                'om.replica_context().all_reduce(n, op="sum") instead, or keep the number in a '
                "local variable."
            )
        for key, pattern in counts[0].tried.items():
            self._tried.setdefault(key, set()).add(pattern)

    def _is_scratch(self, key: tuple[int, str], effects: Effects) -> bool:
        """Modules hand tensors on within a step in attributes, and installed ones keep caches."""
        if not isinstance(self._mirror.known.holders[key[0]], nn.Module):
            return False
        return key in effects.installed or _has_new_tensors(
            effects.held.get(key) or effects.stayed[key]
        )

    def _to_agree_on(self, effects: Effects) -> dict[tuple[str, int], Any]:
        """By what a message calls each, and a number that tells apart those of one name."""
        found = {(f"self.{path}", 0): each.value for path, each in effects.values.items()}
        stayed = {key: each for key, each in effects.stayed.items() if not _has_new_tensors(each)}
        for (index, name), change in (effects.held | stayed).items():
            if not self._is_scratch((index, name), effects):
                holder = self._mirror.known.holders[index]
                found[f"{type(holder).__name__}.{name}", index] = change.value
        for index, logs in enumerate(effects.logs):
            # Floats are means over the replicas already.
            plain = (pair for pair in logs.items() if isinstance(pair[1], int | str | list | dict))
            found |= {(f"the log's {name!r}", index): value for name, value in plain}
        return fetch(found)  # type: ignore[no-any-return]

    def _repeat(self, effects: Effects) -> None:
        """Does to the Trainer what a replica has done to its stand-in."""
        for path, change in effects.values.items():
            owner, _, name = path.rpartition(".")
            assign(
                vars(getattr(self._trainer, owner) if owner else self._trainer), name, fetch(change)
            )
            self._stand_in.changed.add(path)
        for logs in effects.logs:
            self._trainer.log(logs)

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        own = vars(owner)
        if name in own:
            self._undo.callback(own.__setitem__, name, own[name])
        else:
            self._undo.callback(own.pop, name)
        own[name] = value


def _answers(result: PerReplica) -> list[Any]:
    """Those that have come, from replicas with rows. Each speaks for the whole batch."""
    parts = result._parts()
    return [part.value for part in parts if not part.void] or [part.value for part in parts]


def _hears_of_updates(callback: Any) -> bool:
    """If so, it may look at the gradients after the update."""
    method = getattr(callback.on_optimizer_step, "__func__", None)
    return method is not TrainerCallback.on_optimizer_step


def _has_new_tensors(change: Change) -> bool:
    return not change.in_place and any(isinstance(leaf, Tensor) for leaf in leaves_of(change.value))


def _generator_state() -> int:
    return zlib.crc32(torch.get_rng_state().numpy().data)
