"""What a step keeps of one worker's rows must not reach a later step, or pass for the batch's."""

import pytest
import torch
import transformers
from torch import nn

import opmesh as om
from opmesh.transformers import Trainer
from tests.client.transformers.oracle import Net, compare, long, outcome, points, with_strategy

pytestmark = pytest.mark.slow


def fit(kind, args, model, steps=3, passes=1, **more):
    """Every worker has two rows."""
    given = args(per_device_train_batch_size=6, gradient_accumulation_steps=passes)
    trainer = kind(model, given, train_dataset=points(6 * steps), **more)
    trainer.seen, trainer.twos, trainer.stats = 0, 0, {"calls": 0, "rows": 0}
    trainer.train()
    return trainer


def at_step(number, action):
    class Acting(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == number:
                action(model)

    return [Acting()]


def keep(module, inputs, output):
    module.last = output.detach().mean(0)


def center(module, inputs, output):
    return output - getattr(module, "last", 0)


def center_and_keep(module, inputs, output):
    centered = center(module, inputs, output)
    keep(module, inputs, output)
    return centered


def keep_a_number(module, inputs, output):
    module.last = output.mean().item()


def keep_the_batchs(module, inputs, output):
    centered = center(module, inputs, output)
    module.last = om.replica_context().all_reduce(output.detach().mean(0), op="mean")
    return centered


def add_momentum(module, given, outputs):
    earlier, module.last = getattr(module, "last", 0), given[0].sum(0)
    return (given[0] + earlier,)


@pytest.mark.parametrize(
    ("install", "message"),
    [
        (lambda head: head.register_forward_hook(center_and_keep), r"used Linear\.last"),
        (lambda head: head.register_full_backward_hook(add_momentum), r"used Linear\.last"),
        (lambda head: head.register_forward_hook(keep_a_number), r"Linear\.last another value"),
    ],
    ids=["forward", "backward", "number"],
)
def test_a_hook_may_not_use_what_it_has_left_on_an_installed_module(args, install, message):
    with pytest.raises(om.errors.InvalidArgumentError, match=message):
        fit(Trainer, args, Net(), callbacks=at_step(1, lambda model: install(model.head)))


def test_nor_once_the_model_has_been_sent_again(args):
    (model := Net()).body.register_forward_hook(keep)
    install = at_step(1, lambda model: model.body.register_forward_hook(center, prepend=True))
    with pytest.raises(om.errors.InvalidArgumentError, match=r"used Linear\.last"):
        fit(Trainer, args, model, steps=2, callbacks=install)


@pytest.mark.parametrize("hook", [keep, keep_the_batchs])
def test_it_may_leave_that_unused_or_keep_the_whole_batchs(args, hook):
    def program(base):
        (model := Net()).body.register_forward_hook(hook)
        freeze = at_step(1, lambda model: model.head.bias.requires_grad_(False))
        return outcome(fit(base, args, model, callbacks=freeze))

    compare(program)


def test_the_script_may_put_a_value_of_its_own_there(args):
    def replace(model):
        model.body.last = torch.ones(6)
        model.body.register_forward_hook(center, prepend=True)

    def program(base):
        (model := Net()).body.register_forward_hook(keep)
        return outcome(fit(base, args, model, steps=2, callbacks=at_step(1, replace)))

    compare(program)


def installed(cls):
    """The workers get it by value, but it passes for a library's."""
    cls.__module__ = "opmesh_library"
    for member in vars(cls).values():
        if callable(member):
            member.__module__ = cls.__module__
    return cls


@installed
class Router(nn.Module):
    scores = offsets = None

    def forward(self, x):
        if self.offsets is None or self.offsets.shape != x.shape:
            self.offsets = torch.arange(6.0).repeat(len(x), 1) / 6
        self.scores, self.size = x.detach().softmax(1), len(x)
        return x + self.offsets


@installed
class Averaging(nn.Module):
    def forward(self, x):
        earlier = getattr(self, "level", 0)
        self.level = (earlier + x.detach().mean(0)) / 2
        return x - earlier


def test_an_installed_module_may_not_average_its_own_rows_over_steps(args):
    (model := Net()).norm = Averaging()
    with pytest.raises(om.errors.InvalidArgumentError, match=r"used Averaging\.level"):
        fit(Trainer, args, model)


@pytest.mark.parametrize("rows", [6, pytest.param(5, marks=long)])
def test_an_installed_modules_caches_last_but_not_its_activations(args, rows):
    def program(base, earlier=False):
        class Balancing(base):
            def compute_loss(self, model, inputs, **kwargs):
                scores = model.norm.scores
                loss = super().compute_loss(model, inputs, **kwargs)
                scores = scores if earlier and scores is not None else model.norm.scores
                return loss + scores.square().mean() * model.head.bias.sum()

        (model := Net()).norm = Router()
        given = args(per_device_train_batch_size=rows)
        (trainer := Balancing(model, given, train_dataset=points(3 * rows))).train()
        return outcome(trainer)

    compare(program)
    with pytest.raises(om.errors.InvalidArgumentError, match=r"used Router\.scores"):
        program(Trainer, earlier=True)


@installed
class Reusing(nn.Module):
    """Nothing that it has stored reaches a later step."""

    copied = doubled = last = None

    def forward(self, x):
        rows = x.detach()
        if self.last is None:
            self.copied, self.doubled, self.last = (torch.empty_like(rows) for _ in range(3))
        self.copied.copy_(rows)
        torch.mul(rows, 2, out=self.doubled)
        self.last = torch.zeros_like(self.last) + self.last.new_ones(6) * rows
        return x + self.copied * self.doubled - self.last


@installed
class Doubling(nn.Module):
    def forward(self, x):
        self.level = getattr(self, "level", x.detach().clone())
        return x + torch.mul(self.level, 2, out=self.level)


def test_a_step_may_overwrite_what_the_last_has_left_unless_it_reads_that_too(args):
    def program(base, module=Reusing):
        (model := Net()).norm = module()
        return outcome(fit(base, args, model))

    compare(program)
    with pytest.raises(om.errors.InvalidArgumentError, match=r"used Doubling\.level"):
        program(Trainer, Doubling)


def counting(base, count):
    class Counting(base):
        def compute_loss(self, model, inputs, num_items_in_batch=None, **kwargs):
            self.log({"mean": inputs["x"].mean().item()})
            self.twos += 2
            count(self, model, len(inputs["x"]), self.state.global_step == 2)
            return super().compute_loss(model, inputs, **kwargs)

    return Counting


def always(self, model, rows, last):
    self.seen += rows


def in_the_last_step(self, model, rows, last):
    self.seen += rows if last else 1


def beside_a_collective(self, model, rows, last):
    self.seen += rows
    self.stats["rows"] += int(om.replica_context().all_reduce(rows))


def in_a_dict(self, model, rows, last):
    self.stats["calls"] += 1
    self.stats["rows"] += rows * last


def in_a_tensor(self, model, rows, last):
    model.seen += rows


def on_an_installed_module(self, model, rows, last):
    model.body.decay = getattr(model.body, "decay", 1.0) * 0.99**rows


@pytest.mark.parametrize(
    ("count", "name", "strategy"),
    [
        pytest.param(always, r"self\.seen", om.MirroredStrategy, marks=long),
        pytest.param(always, r"self\.seen", om.ShardedStrategy, marks=long),
        (in_the_last_step, r"self\.seen", om.MirroredStrategy),
        (beside_a_collective, r"self\.seen", om.MirroredStrategy),
        (in_a_dict, r"self\.stats", om.MirroredStrategy),
        pytest.param(in_a_tensor, r"Net\.seen", om.MirroredStrategy, marks=long),
        (on_an_installed_module, r"Linear\.decay", om.MirroredStrategy),
    ],
)
def test_a_count_of_rows_is_refused_though_equal_shares_agree_on_it(args, count, name, strategy):
    (model := Net()).seen = torch.tensor(100)
    with pytest.raises(om.errors.InvalidArgumentError, match=f"own rows in {name}"):
        fit(counting(Trainer, count), args, model, strategy=strategy())


def test_so_is_a_count_of_the_items_that_the_loss_is_given(args):
    class Counting(Trainer):
        def compute_loss(self, model, inputs, num_items_in_batch=None, **kwargs):
            self.seen += int(num_items_in_batch) * (self.state.global_step == 2)
            return super().compute_loss(model, inputs, False, num_items_in_batch)

    def loss(outputs, labels, num_items_in_batch):
        total = nn.functional.cross_entropy(outputs["logits"], labels, reduction="sum")
        return total / num_items_in_batch

    with pytest.raises(om.errors.InvalidArgumentError, match=r"own rows in self\.seen"):
        fit(Counting, args, Net(), compute_loss_func=loss)


@pytest.mark.parametrize(
    "strategy", [om.MirroredStrategy, pytest.param(om.ShardedStrategy, marks=long)]
)
def test_counts_of_the_whole_batch_and_of_calls_are_kept(args, strategy):
    def count(self, model, rows, last):
        context = om.replica_context()
        self.seen += int(context.all_reduce(rows))
        self.stats["rows"] += rows * context.num_replicas
        self.stats[f"step {self.state.global_step}"] = 2
        model.body.calls = getattr(model.body, "calls", 0) + 2

    def program(base):
        more = with_strategy(base, strategy)
        trainer = fit(counting(base, count), args, Net(norm=True), passes=2, **more)
        return trainer.twos, trainer.seen, trainer.stats, trainer.model.body.calls, outcome(trainer)

    assert compare(program, tolerance=2e-4)[:2] == (6, 18)
