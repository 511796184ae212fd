"""A loader with a state of its own resumes through it."""

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import opmesh as om
from tests.client.training.data.test_state import check_resuming, stored
from tests.support import W0, W1, W2

pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|fork|worker processes)")


class Counted(torch.utils.data.Dataset):
    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.reads += 1
        return index


class Cursor:
    """Its state is in no attribute that could be saved for it."""

    def __init__(self):
        self.rows, self.state = Counted(), np.zeros(2)

    def __iter__(self):
        while self.state[1] < 12:
            first = int(self.state[1])
            self.state[1] += 3
            yield torch.tensor([self.rows[first + i] for i in range(3)]) + 100 * self.state[0]
        self.state += (1, -12)

    def state_dict(self):
        return {"state": self.state.copy()}

    def load_state_dict(self, state):
        self.state = state["state"]


class EpochOnly:
    """Its state does not say where in an epoch it is."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        yield from (torch.arange(12) + 100 * self.epoch).split(3)

    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


LOADERS = {
    "torchdata": lambda: StatefulDataLoader(Counted(), 3, shuffle=True),
    "workers": lambda: StatefulDataLoader(Counted(), 3, shuffle=True, num_workers=1),
    "cursor": Cursor,
    "epoch only": EpochOnly,
}


@pytest.mark.parametrize("kind", LOADERS)
def test_it_gives_what_a_plain_loop_would_and_resumes_anywhere(pair, kind):
    check_resuming(pair, LOADERS[kind], [4, 6] if kind == "workers" else [0, 1, 3, 4, 6])


@pytest.mark.parametrize("saved", ["the loader", "the input", "both"])
@pytest.mark.parametrize("kind", ["torchdata", "cursor"])
def test_no_batch_is_skipped_or_read_again(pair, tmp_path, kind, saved):
    def start():
        data = pair.distribute(loader := LOADERS[kind]())
        state = {"the loader": loader, "the input": data}
        return loader, data, state if saved == "both" else {saved: state[saved]}

    _, data, state = start()
    batches = iter(data)
    next(batches), next(batches)
    om.save(tmp_path, state)
    rest = [pair.gather(batch).tolist() for batch in batches]
    loader, data, state = start()
    om.restore(tmp_path, state)
    assert [pair.gather(batch).tolist() for batch in data] == rest
    assert (loader.rows if kind == "cursor" else loader.dataset).reads == 6


def test_a_pipeline_resumes_through_its_loader(cluster):
    class Tallied(Counted):
        def __getitem__(self, index):
            return super().__getitem__(index), self.reads

    def pipeline(ctx):
        return StatefulDataLoader(Tallied(), 3, shuffle=True)

    strategy = om.MirroredStrategy([W0, W1])
    batches = iter(strategy.distribute_from_function(pipeline))
    next(batches), next(batches)
    state = stored(batches.state_dict())
    rest = [strategy.gather(rows).tolist() for rows, _ in batches]
    other = om.OneDeviceStrategy(W2)
    (data := other.distribute_from_function(pipeline)).load_state_dict(state)
    found = [other.gather(batch) for batch in data]
    assert [rows.tolist() for rows, _ in found] == rest
    assert found[0][1].tolist() == [1, 2, 3] * 2
