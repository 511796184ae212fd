"""Fine-tunes DistilGPT2 on padded lines of Python's built-in help, data-parallel on every worker.

    python examples/finetune_gpt2.py

starts three workers, kills one and adds another as it trains, and then checks the weights and the
held-out perplexity against those of one process. Dropout is off, so that they can be compared.

    opmesh run --workers 2 examples/finetune_gpt2.py --checkpoint /tmp/gpt2

trains on the cluster that it is given. Stop it at any moment and start it again: it goes on from
its last checkpoint. Both need `transformers`, which downloads the model, and `torchmetrics`.
"""

import argparse
import contextlib
import copy
import os
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LinearLR, LRScheduler
from torch.utils.data import DataLoader
from torchmetrics.text import Perplexity
from transformers import AutoModelForCausalLM, AutoTokenizer

import opmesh as om

MODEL = "distilbert/distilgpt2"
IGNORED = -100

Batch = dict[str, Tensor]


def step(model: nn.Module, opt: Optimizer, schedule: LRScheduler, batch: Batch) -> Tensor:
    """Plain PyTorch. The loss is a mean over the tokens that are not padding."""
    opt.zero_grad()
    loss: Tensor = model.train()(**batch).loss
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    schedule.step()
    return loss.detach()


@torch.no_grad()
def evaluate(model: nn.Module, perplexity: Perplexity, batch: Batch) -> None:
    logits = model.eval()(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    perplexity.update(logits[:, :-1], batch["labels"][:, 1:])


def load_text(args: argparse.Namespace) -> tuple[DataLoader[Batch], DataLoader[Batch]]:
    """The lines to train on, and those that are held out."""
    text = " ".join(topics[name] for name in sorted(topics))
    lines = [line.strip() for line in text.splitlines() if line[:1].isalpha() and len(line) > 20]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    encoded = tokenizer(lines[: 2 * args.batch + args.lines], padding=True, return_tensors="pt")
    rows: Any = [
        {"input_ids": row, "attention_mask": mask, "labels": row.masked_fill(mask == 0, IGNORED)}
        for row, mask in zip(encoded["input_ids"], encoded["attention_mask"], strict=True)
    ]
    held_out, training = rows[: 2 * args.batch], rows[2 * args.batch :]
    order = torch.Generator().manual_seed(0)
    return DataLoader(training, args.batch, True, generator=order), DataLoader(held_out, args.batch)


def build(args: argparse.Namespace, steps: int) -> tuple[Any, Optimizer, LRScheduler]:
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), args.dropout)
    gpt: Any = AutoModelForCausalLM.from_pretrained(MODEL, **dropouts)
    del gpt.transformer.h[args.layers :]
    gpt.transformer.wte.requires_grad_(not args.freeze_embeddings)
    adamw = torch.optim.AdamW(gpt.parameters(), lr=1e-4, eps=1e-6)
    return gpt, adamw, LinearLR(adamw, 1.0, 0.0, steps)


def train(args: argparse.Namespace, after_step: Callable[[int, int], None]) -> tuple[Any, float]:
    """On the cluster. Returns the model and its perplexity."""
    loader, held_out = load_text(args)
    steps = args.epochs * len(loader)
    strategy = om.MirroredStrategy()
    model, opt, schedule = strategy.replicate(*build(args, steps))
    batches = strategy.distribute(loader)
    state = {"model": model, "opt": opt, "schedule": schedule, "batches": batches}
    state |= {"epoch": 0, "step": 0}
    if args.checkpoint:
        with contextlib.suppress(om.errors.NotFoundError):
            om.restore(args.checkpoint, state)
            print(f"Resumed after step {state['step']} of {steps}.")

    while state["epoch"] < args.epochs:
        for batch in batches:
            loss = strategy.reduce(strategy.run(step, model, opt, schedule, batch), op="mean")
            state["step"] += 1
            print(f"Step {state['step']}: loss {loss:.4f} on {strategy.num_replicas} replicas")
            if args.checkpoint and state["step"] % args.save_every == 0:
                om.save(args.checkpoint, state)
            after_step(state["step"], steps)
        state["epoch"] += 1

    perplexity = strategy.replicate(Perplexity(IGNORED))
    for batch in strategy.distribute(held_out):
        strategy.run(evaluate, model, perplexity, batch)
    result = float(om.fetch(perplexity).compute())
    print(f"Held-out perplexity: {result:.4f}")
    if args.checkpoint:
        om.save(args.checkpoint, state)
    return om.fetch(model), result


def check_against_one_process(args: argparse.Namespace, trained: Any, result: float) -> None:
    loader, held_out = load_text(args)
    model, opt, schedule = build(args, args.epochs * len(loader))
    start, perplexity = copy.deepcopy(model), Perplexity(IGNORED)
    for _ in range(args.epochs):
        for batch in loader:
            step(model, opt, schedule, batch)
    for batch in held_out:
        evaluate(model, perplexity, batch)

    def distance(other: nn.Module) -> float:
        pairs = zip(model.parameters(), other.parameters(), strict=True)
        return float(torch.stack([(a - b).detach().norm() for a, b in pairs]).norm())

    expected, apart = float(perplexity.compute()), distance(trained) / distance(start)
    print(f"One process gives {expected:.4f}. The weights differ by {apart:.1e} of their change.")
    if apart > 1e-3 or abs(result / expected - 1) > 1e-4:
        raise SystemExit("That is more than rounding explains.")


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--checkpoint", help="a folder that all workers see")
    parser.add_argument("--save-every", type=int, default=5, help="in steps")
    parser.add_argument("--stop-after", type=int, help="stop after this step")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lines", type=int, default=36, help="how many lines to train on")
    parser.add_argument("--batch", type=int, default=8, help="lines in a global batch")
    parser.add_argument("--layers", type=int, default=6, help="keep only the first so many")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--freeze-embeddings", action="store_true")
    return parser.parse_args()


def main() -> None:
    args = options()

    def stop_if_asked(done: int, steps: int) -> None:
        if done == args.stop_after:
            raise SystemExit

    if os.environ.get("OPMESH_ADDRESS"):
        om.connect()
        om.manual_seed(0)
        train(args, stop_if_asked)
        return

    with om.local_cluster(workers=3) as cluster:

        def disturb(done: int, steps: int) -> None:
            stop_if_asked(done, steps)
            if done == max(1, steps // 3):
                print("Killing a worker.")
                cluster.kill("/job:worker/task:1")
            if done == max(1, 2 * steps // 3):
                print("Adding a worker.")
                cluster.add_worker()

        trained, result = train(args, disturb)
    if not args.dropout:
        check_against_one_process(args, trained, result)


if __name__ == "__main__":
    main()
