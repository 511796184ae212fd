"""Saved input resumes where it was, in the same order."""

import io
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

import opmesh as om


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand(())


class Shuffled:
    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        order = list(range(12))
        self.shuffle(order)
        return iter(torch.tensor(order).split(3))


class OwnNumpy(Shuffled):
    def __init__(self):
        self.rng = np.random.default_rng(5)
        super().__init__(self.rng.shuffle)


class Carrying:
    """Each epoch depends on those before it."""

    def __init__(self):
        self.epoch, self.rows, self.order = 0, [[i] for i in range(12)], np.arange(12)

    def __iter__(self):
        self.epoch += 1
        random.shuffle(self.rows)
        np.random.default_rng(self.epoch).shuffle(self.order)
        return iter(torch.tensor(self.rows)[self.order].split(3))


class Lazy:
    """Its flag must not be restored without what it has opened."""

    def __init__(self):
        self.opened, self.file = False, None

    def __iter__(self):
        if not self.opened:
            self.opened, self.file = True, io.BytesIO(bytes(range(12)))
        return iter(torch.tensor(list(self.file.getvalue())).split(3))


class Reshuffling:
    """It draws only now and then."""

    def __iter__(self):
        for _ in range(2):
            yield from torch.randperm(9).split(3)


class DrawsLate:
    def __iter__(self):
        yield from torch.arange(12).split(3)
        yield from torch.randperm(9).split(3)


def generator():
    return torch.Generator().manual_seed(3)


ROWS = range(12)
LOADERS = {
    "global": lambda: DataLoader(ROWS, 3, shuffle=True),
    "own": lambda: DataLoader(ROWS, 3, shuffle=True, generator=generator()),
    "replacement": lambda: DataLoader(ROWS, 3, sampler=RandomSampler(ROWS, True, 12, generator())),
    "set_epoch": lambda: DataLoader(ROWS, 3, sampler=DistributedSampler(ROWS, 1, 0)),
    "augmented": lambda: DataLoader(Noisy(), 3, shuffle=True),
    "python": lambda: Shuffled(random.shuffle),
    "numpy": lambda: Shuffled(np.random.shuffle),
    "own numpy": OwnNumpy,
    "carrying": Carrying,
    "lazy": Lazy,
    "reshuffling": Reshuffling,
    "draws late": DrawsLate,
}


def seed(value):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def stored(state):
    """Only plain values and tensors survive this."""
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train(loader, data, rows_of, first_epoch=0, saves=None):
    """The loop draws too. It saves after every batch and after every epoch."""
    seen = []

    def save(epoch):
        if saves is not None:
            saves.append((epoch, len(seen), stored(data.state_dict()), torch.get_rng_state()))

    for epoch in range(first_epoch, 3):
        if hasattr(getattr(loader, "sampler", None), "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in data:
            seen.append((epoch, rows_of(batch).tolist(), torch.rand(()).item()))
            save(epoch)
        save(epoch + 1)
    return seen


def check_resuming(strategy, make, points):
    seed(0)
    loader, saves = make(), []
    expected = train(loader, loader, lambda batch: batch)
    seed(0)
    loader = make()
    assert train(loader, strategy.distribute(loader), strategy.gather, saves=saves) == expected
    for epoch, count, state, generator_state in (saves[point] for point in points):
        seed(99)
        loader = make()
        data = strategy.distribute(loader)
        torch.set_rng_state(generator_state)
        data.load_state_dict(state)
        assert data.state_dict()["position"]["taken"] == state["position"]["taken"]
        assert train(loader, data, strategy.gather, epoch) == expected[count:]


@pytest.mark.parametrize("kind", LOADERS)
def test_it_gives_what_a_plain_loop_would_and_resumes_anywhere(pair, kind):
    check_resuming(pair, LOADERS[kind], [0, 3, 4, 5, 6])


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", ["distribute", "distribute_from_function"])
def test_every_format_resumes(fresh, kind, version):
    """Never write a fixture again. Each was saved after the first batch of a shuffled epoch."""
    path = Path(__file__).with_name(f"state_format_{version}.pt")
    saved = torch.load(path, weights_only=True)[kind]
    make, strategy = LOADERS["own"], om.OneDeviceStrategy("CPU:0")
    data = getattr(strategy, kind)(make() if kind == "distribute" else lambda ctx: make())
    data.load_state_dict(saved)
    assert [strategy.gather(batch).tolist() for batch in data] == [b.tolist() for b in make()][1:]


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("persistent", [False, True])
def test_a_loader_with_workers_resumes(pair, persistent):
    def make():
        return DataLoader(ROWS, 3, shuffle=True, num_workers=1, persistent_workers=persistent)

    check_resuming(pair, make, [4, 6])


def test_an_iterator_has_a_state_and_a_generator_resumes(pair):
    def make():
        return pair.distribute(iter(torch.arange(8).split(2)))

    first = iter(used := make())
    start = first.state_dict()
    next(first), next(first)
    second = iter(make())
    second.load_state_dict(stored(first.state_dict()))
    assert [pair.gather(batch).tolist() for batch in second] == [[4, 5], [6, 7]]
    with pytest.raises(om.errors.FailedPreconditionError, match="cannot go back"):
        used.load_state_dict(start)


def test_a_state_that_does_not_fit_is_refused(pair):
    data = pair.distribute(torch.arange(8).split(2))
    for index, _ in enumerate(data):
        if index == 2:
            break
    with pytest.raises(om.errors.InvalidArgumentError, match="not a state"):
        data.load_state_dict({"weight": 1})
    shorter = pair.distribute([torch.ones(2)])
    shorter.load_state_dict(data.state_dict())
    with pytest.raises(om.errors.FailedPreconditionError, match="ended after 1"):
        list(shorter)
