"""What a step changes comes back or is refused, and what the script changes reaches the step."""

import copy
import types

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import opmesh as om
from opmesh.transformers import Trainer
from tests.client.transformers.oracle import Net, compare, long, outcome, points, with_strategy

STRATEGIES = [om.MirroredStrategy, pytest.param(om.ShardedStrategy, marks=long)]
LARGE = 300_000
HISTORY = []


def after_each_step(action):
    class Acting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            action(model, state.global_step)

    return [Acting()]


class Momentum(Net):
    def __init__(self, in_evaluation=False):
        super().__init__()
        self.key = copy.deepcopy(self.body).requires_grad_(False)
        self.in_evaluation = in_evaluation

    def forward(self, x, labels=None):
        if self.training or self.in_evaluation:
            for key, query in zip(self.key.parameters(), self.body.parameters(), strict=True):
                key.data.mul_(0.5).add_(query.data * 0.4)
        return super().forward(x + self.key(x).mean(1, keepdim=True), labels)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_frozen_parameter_written_through_data_comes_back(args, strategy):
    def program(base):
        data = {"train_dataset": points(10), "eval_dataset": points(5)}
        more = with_strategy(base, strategy)
        trainer = base(Momentum(), args(eval_strategy="steps"), **data, **more)
        trainer.train()
        return outcome(trainer)

    compare(program)


@pytest.mark.slow
@pytest.mark.long
def test_writing_it_in_an_evaluation_is_refused(args):
    with pytest.raises(om.errors.InvalidArgumentError, match=r"if self\.training"):
        Trainer(Momentum(in_evaluation=True), args()).evaluate(points(5))


class Noisy(Net):
    def forward(self, x, labels=None):
        return super().forward(x + torch.randn_like(x), labels)


@pytest.mark.slow
def test_each_call_draws_anew_unless_it_is_seeded_again(args):
    def program(base):
        class Sampling(base):
            def prediction_step(self, *args, **kwargs):
                loss, first, labels = super().prediction_step(*args, **kwargs)
                return loss, (first, super().prediction_step(*args, **kwargs)[1]), labels

        trainer = Sampling(Noisy(), args(learning_rate=0.0), train_dataset=points(1))
        draws = []
        for seeds in (True, False, True):
            if seeds:
                torch.manual_seed(3)
            draws += [each.sum() for each in trainer.predict(points(2)).predictions]
        draws += [trainer.train().training_loss for _ in range(2)]
        return [draws.index(each) for each in draws]

    assert compare(program) == [0, 1, 2, 3, 0, 1, 6, 7]


def test_the_loss_may_change_its_arguments_its_state_and_its_own_object(args):
    class Annealed:
        scale = 1.0

        def __call__(self, outputs, labels, num_items_in_batch=None):
            self.scale *= 1.5
            return nn.functional.cross_entropy(outputs["logits"], labels) * self.scale

    def program(base):
        class Doubling(base):
            def compute_loss(self, *args, **kwargs):
                self.args.beta *= 2
                self.state.calls = getattr(self.state, "calls", 0) + 1
                self.total += 1
                self.bank = self.bank + 1
                result = super().compute_loss(*args, **kwargs)
                if isinstance(result, tuple):
                    return result[0] * self.args.beta, result[1]
                return result * self.args.beta

        given, loss = args(), Annealed()
        trainer = Doubling(Net(), given, train_dataset=points(10), compute_loss_func=loss)
        given.beta, trainer.bank = 1.0, torch.zeros(LARGE)
        total = trainer.total = torch.zeros(())
        trainer.train()
        trainer.evaluate(points(9))
        return outcome(trainer), loss.scale, total, trainer.bank, given.beta, trainer.state.calls

    assert compare(program)[-2:] == (32, 5)


def changing(what):
    scales, calls = {"loss": 1.0}, 0

    class Changing(Trainer):
        losses = []  # noqa: RUF012

        def compute_loss(self, model, inputs, **kwargs):
            nonlocal calls
            loss = super().compute_loss(model, inputs, **kwargs)
            match what:
                case "scales":
                    scales["loss"] *= 2
                case "calls":
                    calls += 1
                case "losses":
                    self.losses.append(loss.item())
                case "HISTORY":
                    HISTORY.append(loss.item())
                case "self.bank in place":
                    self.bank += 1
                case "Net.bank in place":
                    model.bank += 1
                case "Linear in self.probe":
                    self.probe = nn.Linear(1, 1)
                case "Net.last another value":
                    model.last = loss.item()
                case "'rows' as an integer":
                    self.log({"rows": len(inputs["x"])})
            return loss

    return Changing


@pytest.mark.parametrize(
    "what",
    [
        "scales",
        pytest.param("calls", marks=long),
        pytest.param("losses", marks=long),
        pytest.param("HISTORY", marks=long),
        "self.bank in place",
        pytest.param("Net.bank in place", marks=long),
        pytest.param("Linear in self.probe", marks=long),
        pytest.param("Net.last another value", marks=long),
        "'rows' as an integer",
    ],
)
def test_a_change_that_cannot_come_back_is_refused(args, what):
    trainer = changing(what)(Net(), args(), train_dataset=points(5))
    trainer.bank, trainer.model.bank = torch.zeros(LARGE), np.zeros(LARGE)
    with pytest.raises(om.errors.InvalidArgumentError, match=what):
        trainer.train()


@pytest.mark.slow
@pytest.mark.long
def test_a_module_may_keep_its_rows_activations_but_not_for_a_later_step(args):
    class Centering(Net):
        center = 0

        def forward(self, x, labels=None):
            shifted = x - self.center if self.carries else x
            self.center = self.body(x)[:, :4].mean(0)
            return super().forward(shifted, labels)

    def program(base, carries=False):
        model = Centering()
        model.carries = carries
        trainer = base(model, args(), train_dataset=points(9))
        trainer.train()
        return outcome(trainer)

    compare(program)
    with pytest.raises(om.errors.InvalidArgumentError, match=r"used Centering\.center"):
        program(Trainer, carries=True)


@pytest.mark.slow
@pytest.mark.long
def test_a_hook_may_hand_values_on_within_a_step(args):
    def program(base):
        features, model = {}, Net()
        model.body.register_forward_hook(lambda _, __, output: features.update(body=output))

        def loss(outputs, labels, num_items_in_batch=None):
            penalty = features.pop("body").square().mean()
            return nn.functional.cross_entropy(outputs["logits"], labels) + penalty

        trainer = base(model, args(), train_dataset=points(10), compute_loss_func=loss)
        trainer.train()
        return outcome(trainer)

    compare(program)


def test_logs_of_numpys_floats_and_of_summed_counts_are_the_whole_batchs(args):
    def program(base):
        class Logging(base):
            def compute_loss(self, model, inputs, **kwargs):
                rows = om.replica_context().all_reduce(len(inputs["x"]), op="sum")
                self.log({"mean": inputs["x"].numpy().mean(), "rows": float(rows)})
                return super().compute_loss(model, inputs, **kwargs)

        trainer = Logging(Net(), args(), train_dataset=points(5))
        trainer.train()
        return [float(trainer.state.log_history[0][name]) for name in ("mean", "rows")]

    assert compare(program)[1] == pytest.approx(5)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_attributes_that_forward_changes_stay_in_step(args, strategy):
    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.calls, self._calls, self.memory = 0, 0, None

        def forward(self, x, labels=None):
            self.calls, self._calls = self.calls + 1, self._calls + 1
            self.memory = torch.ones(4) if self.memory is None else self.memory * 2
            return super().forward(x * self.calls + self._calls / 4 + self.memory / 4, labels)

    def program(base):
        seen = []

        def act(model, step):
            seen.append((model.calls, model._calls))
            if step == 1:
                model.calls, model.memory = 0, None
            if step == 2:
                model.body.requires_grad_(False)

        more = with_strategy(base, strategy) | {"callbacks": after_each_step(act)}
        trainer = base(model := Counting(), args(), train_dataset=points(15), **more)
        trainer.train()
        return seen, outcome(trainer), trainer.predict(points(13)).predictions, model._calls

    assert compare(program)[-1] == 7


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_write_through_a_view_of_a_frozen_tensor_reaches_the_workers(args, strategy):
    def program(base):
        class Distilling(base):
            def compute_loss(self, model, inputs, **kwargs):
                wanted = self.teacher(inputs["x"])["logits"] + 1
                return nn.functional.mse_loss(model(inputs["x"])["logits"], wanted)

        def average(model, step):
            views["head.bias"].add_(1)
            views["norm.running_mean"].add_(0.3)
            views["head.weight"].lerp_(model.head.weight.detach(), 0.9)

        teacher = Net(norm=True).requires_grad_(False).eval()
        views = teacher.state_dict()
        more = with_strategy(base, strategy) | {"callbacks": after_each_step(average)}
        trainer = Distilling(Net(), args(), train_dataset=points(15), **more)
        trainer.teacher = teacher
        trainer.train()
        return outcome(trainer), views

    compare(program)


@pytest.mark.slow
@pytest.mark.long
def test_large_values_travel_only_when_the_script_has_changed_them(args):
    sent = set()

    def program(base):
        class Weighing(base):
            def compute_loss(self, *args, **kwargs):
                weight = float(self.array[0]) * self.rows[7][0] * self.table[7]
                return super().compute_loss(*args, **kwargs) * weight

            def training_step(self, *args, **kwargs):
                if base is Trainer:
                    sent.update(self._opmesh_session._stand_in.values())
                return super().training_step(*args, **kwargs)

        def change(model, step):
            place = (trainer.array, trainer.rows[7], trainer.table, [1] * 8)[step - 1]
            place[7 if step == 3 else 0] *= 2

        trainer = Weighing(
            Net(), args(), train_dataset=points(20), callbacks=after_each_step(change)
        )
        trainer.array, trainer.rows = np.ones(LARGE), [[1.0] for _ in range(4100)]
        trainer.table = dict.fromkeys(range(4100), 1.0)
        trainer.train()
        return outcome(trainer)

    compare(program)
    assert "args" in sent and not sent & {"array", "rows", "table"}


@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
def test_constructors_get_the_trained_values(args):
    def program(base):
        makers = [torch.tensor, nn.Parameter, lambda x: torch.as_tensor(x, dtype=torch.float64)]
        seen = []

        def look(model, step):
            made = makers[step - 1](model.head.bias)
            seen.append((type(made).__name__, made.requires_grad, made.detach().clone()))

        base(Net(), args(), train_dataset=points(15), callbacks=after_each_step(look)).train()
        return seen

    compare(program)


class Keeping(Net):
    """It stores something of each step, and `beside` that a buffer, which later steps may use."""

    def __init__(self, keeps, reads=None, beside=True):
        super().__init__()
        self.keeps, self.reads, self.beside, self.kept = keeps, reads, beside, None
        self.register_buffer("scale", torch.full((4,), 2.0))

    def forward(self, x, labels=None):
        shift = self.reads(self.kept[0]) if self.reads and self.kept is not None else 0
        self.kept = self.keeps(self.body(x)), self.scale if self.beside else None
        return super().forward(x * self.scale - shift, labels)


KEPT = {
    "a large activation": (lambda h: h.repeat(1, LARGE // 4), lambda kept: kept.detach().mean()),
    "an object": (
        lambda h: torch.distributions.Normal(h.detach(), 1),
        lambda kept: kept.loc.mean(),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("what", [pytest.param("a large activation", marks=long), "an object"])
def test_what_stays_on_the_workers_is_not_for_a_later_step_either(args, what):
    def program(base, reads=None):
        trainer = base(Keeping(KEPT[what][0], reads), args(), train_dataset=points(9))
        trainer.train()
        return outcome(trainer)

    compare(program)
    with pytest.raises(om.errors.InvalidArgumentError, match=r"used Keeping\.kept"):
        program(Trainer, KEPT[what][1])


@pytest.mark.slow
@pytest.mark.long
def test_an_object_that_a_step_makes_must_be_alike_on_all_workers(args):
    def program(base, keeps):
        model = Keeping(keeps, lambda kept: kept.mean, beside=False)
        (trainer := base(model, args(), train_dataset=points(9))).train()
        return outcome(trainer)

    compare(lambda base: program(base, lambda _: types.SimpleNamespace(mean=torch.ones(4))))
    with pytest.raises(om.errors.InvalidArgumentError, match=r"Keeping\.kept another value"):
        program(Trainer, lambda h: types.SimpleNamespace(mean=h.mean().item()))


@pytest.mark.slow
def test_an_installed_module_may_not_write_its_state_in_an_evaluation(args):
    model = Net()
    model.norm = torch.ao.quantization.MinMaxObserver()
    with pytest.raises(om.errors.InvalidArgumentError, match=r"if self\.training"):
        Trainer(model, args()).evaluate(points(9))
