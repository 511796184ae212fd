"""A training step of distilgpt2 by eager ops on one worker, in turns with the same step here."""

import copy
import time
from typing import Any

import torch

import opmesh as om
from benchmarks.distilgpt2 import distilgpt2
from benchmarks.measuring import FEWEST_SAMPLES, plan, publish
from benchmarks.rows import LOCAL, OURS

WORKER = "/job:worker/task:0"


def step(model: Any, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> float:
    optimizer.zero_grad()
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    om.async_wait()
    return float(loss.item())


def main() -> None:
    with om.local_cluster(workers=1):
        here, tokens = distilgpt2(), torch.randint(50_000, (4, 64))
        there = om.to(copy.deepcopy(here), WORKER)
        runs = {
            LOCAL: (here, torch.optim.AdamW(here.parameters(), 1e-5), tokens),
            OURS: (there, torch.optim.AdamW(there.parameters(), 1e-5), om.to(tokens, WORKER)),
        }
        om.async_wait()
        times: dict[str, list[float]] = {system: [] for system in runs}
        deadline = time.monotonic() + 10 * plan().seconds
        while len(times[OURS]) <= FEWEST_SAMPLES or time.monotonic() < deadline:
            losses = {}
            for system, arguments in runs.items():
                start = time.perf_counter()
                losses[system] = step(*arguments)
                times[system].append((time.perf_counter() - start) * 1e3)
            torch.testing.assert_close(losses[OURS], losses[LOCAL], rtol=1e-3, atol=0)
        for system, samples in times.items():
            publish("distilgpt2", samples[1:], system)


if __name__ == "__main__":
    main()
