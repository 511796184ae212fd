"""Every replica gets whole examples of a batch of any layout, or the batch is refused."""

import dataclasses
import enum
import itertools
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn
from torch.utils.data import DataLoader, default_collate

import opmesh as om
from tests.client.training.data.test_distribute import only
from tests.client.training.data.test_state import stored
from tests.support import W0, W1, W2, split_cpu

Color = enum.Enum("Color", "RED GREEN BLUE")


@dataclasses.dataclass
class Sample:
    image: torch.Tensor
    label: int


class Opaque:
    def __init__(self, value):
        self.value = value


@pytest.fixture
def three(fresh):
    split_cpu(3)
    return om.MirroredStrategy()


def plain(value):
    if isinstance(value, rnn.PackedSequence):
        return plain(rnn.unpack_sequence(value))
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.tolist()
    if isinstance(value, Sample | Opaque):
        return plain(vars(value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def image(i, size=8):
    return torch.full((3, size, size + 1), float(i))


def target(i, boxes=3):
    return {"boxes": torch.full((boxes, 4), float(i)), "id": torch.tensor(i)}


def labelled(entry):
    return lambda rows: (torch.tensor(rows), [entry(i) for i in rows])


def collated(example):
    return lambda rows: default_collate([example(i) for i in rows])


#: Each makes the batch of any rows, so it also says what each share should be.
COLLATES = {
    "paths": labelled(lambda i: Path(str(i))),
    "dicts": labelled(lambda i: {"id": i, "tags": ["a", "b", "c"]}),
    "enums": labelled(lambda i: list(Color)[i % 3]),
    "none": labelled(lambda i: None if i % 2 else {"id": i}),
    "pairs of numbers": labelled(lambda i: (i, i + 1)),
    "objects": labelled(lambda i: Opaque(torch.tensor([i]))),
    "scalar tensors": labelled(torch.tensor),
    "ragged": labelled(lambda i: torch.arange(i + 1)),
    "optional masks": labelled(lambda i: torch.full((9, 9), i) if i % 2 else None),
    "grey and color": labelled(lambda i: np.full((9, 9, 3)[: 2 + i % 2], i)),
    "images of many sizes": labelled(lambda i: image(i, 5 + i)),
    "detection": lambda rows: tuple(zip(*[(image(i), target(i)) for i in rows], strict=True)),
    "zipped": lambda rows: list(zip(*[(image(i), i) for i in rows], strict=True)),
    "records": lambda rows: [Sample(torch.ones(9), i) for i in rows],
    "tokens": lambda rows: {"ids": [[i] * 3 for i in rows], "mask": [[1] * 3 for _ in rows]},
    "packed": lambda rows: (
        rnn.pack_sequence([torch.full((1 + i % 3,), i) for i in rows], enforce_sorted=False),
        torch.tensor(rows),
    ),
    "fields": collated(lambda i: (torch.full((3,), i), i, i / 2)),
    "two alike fields": collated(lambda i: (torch.full((2,), i), torch.full((2,), -i))),
    "texts": collated(lambda i: (i, f"text {i}", {"name": f"name {i}"})),
}
#: These cannot be told from others without their loader.
NEED_A_LOADER = {"detection", "records"}


def assert_shares(strategy, batch, collate, rows):
    shares = [share.tolist() for share in np.array_split(rows, strategy.num_replicas)]
    expected = [plain(collate(share)) for share in shares if share]
    assert [plain(om.fetch(value)) for value in batch.values[: len(expected)]] == expected
    assert strategy.run(plain, batch).values[: len(expected)] == expected


@pytest.mark.parametrize("name", COLLATES)
def test_each_replica_gets_its_own_examples(three, name):
    collate = COLLATES[name]
    for rows in ([4, 5, 6, 7], [4, 5, 6], [4, 5]):
        if name not in NEED_A_LOADER:
            assert_shares(three, only(three, collate(rows)), collate, rows)
    for size in (2, 3, 4):
        loader = DataLoader(range(7), size, collate_fn=collate)
        for batch, rows in zip(three.distribute(loader), loader.batch_sampler, strict=True):
            assert_shares(three, batch, collate, rows)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_default_collate_makes_fields_even_if_they_are_as_many_as_the_rows(three, size):
    def example(i):
        return [torch.full((size, 4), i + k) for k in range(size)], [f"{i}{k}" for k in range(size)]

    collate, loader = collated(example), DataLoader(list(map(example, range(size))), size)
    (batch,) = three.distribute(loader)
    assert_shares(three, batch, collate, range(size))
    loader = DataLoader([example(i)[0] for i in range(5)], 5)
    for wrapped in (itertools.islice(loader, 1), (batch for batch in loader)):
        (batch,) = three.distribute(wrapped)
        assert_shares(three, batch, collated(lambda i: example(i)[0]), range(5))


def test_earlier_batches_say_what_a_list_is_also_after_a_restore(three):
    def collate(rows):
        return torch.tensor(rows), [image(i) for i in rows], [0.1, 0.2, 0.3]

    whole = [collate([0, 1, 2, 3]), collate([4, 5, 6])]
    batches = iter(three.distribute(whole, prefetch=0))
    next(batches)
    (restored := three.distribute(whole)).load_state_dict(stored(batches.state_dict()))
    for (last,) in (batches, restored):
        assert_shares(three, last, collate, [4, 5, 6])


def test_a_tokenizers_encodings_follow_their_rows(three):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BatchEncoding

    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    encodings = tokenizer.encode_batch(["a a a", "b b b", "c c c"])
    for convert in (list, torch.tensor):
        batch = only(three, BatchEncoding({"ids": convert([e.ids for e in encodings])}, encodings))
        found = three.run(lambda b: (plain(b["ids"]), b.tokens(0)), batch).values
        assert found == [([[i] * 3], [word] * 3) for i, word in enumerate("abc")]


AMBIGUOUS = {
    "images": [image(i) for i in range(4)],
    "two images": {"images": [image(0), image(1)]},
    "as many images as channels": ([image(i) for i in range(3)], torch.arange(3)),
    "sequences": [torch.arange(5) for _ in range(3)],
    "an object with tensors": (Opaque({"x": torch.ones(3, 2)}), torch.arange(3)),
    "an object with a list": (types.SimpleNamespace(texts=["a", "b", "c"]), torch.arange(3)),
}


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_what_is_ambiguous_is_refused_unless_it_need_not_be_cut(three, name):
    with pytest.raises(om.errors.InvalidArgumentError, match=r"batch.*split="):
        only(three, AMBIGUOUS[name])
    one = om.OneDeviceStrategy("CPU:0")
    assert one.run(plain, only(one, AMBIGUOUS[name])).values == [plain(AMBIGUOUS[name])]


def test_an_object_without_rows_goes_to_every_replica(three):
    batch = only(three, (torch.arange(3), Opaque("settings")))
    assert three.run(lambda b: b[1].value, batch).values == ["settings"] * 3


def test_gather_keeps_examples_whole(three):
    _, images = only(three, (torch.arange(6), [image(i) for i in range(6)]))
    assert torch.equal(three.gather(images), torch.stack([image(i) for i in range(6)]))
    _, ragged = only(three, COLLATES["ragged"](range(6)))
    with pytest.raises(om.errors.InvalidArgumentError, match="ListOfExamples"):
        three.gather(ragged)


@pytest.mark.parametrize("name", ["paths", "detection", "packed"])
def test_a_hosts_batches_are_cut_and_joined_by_examples(cluster, name):
    collate = COLLATES[name]

    def pipeline(ctx):
        rows = [[0, 0, 0, 1, 2, 3], [0, 0, 0, 4, 5, 6]][ctx.input_pipeline_id % 2]
        return DataLoader(rows, 3, collate_fn=collate)

    data = om.MirroredStrategy([W0, W1]).distribute_from_function(pipeline)
    next(iter(data))
    for devices, shares in (([W2], [range(1, 7)]), ([W0, W1, W2], [[1, 2], [3], [4, 5, 6]])):
        other = om.MirroredStrategy(devices)
        (restored := other.distribute_from_function(pipeline)).load_state_dict(data.state_dict())
        (batch,) = restored
        assert other.run(plain, batch).values == [plain(collate(list(rows))) for rows in shares]


@pytest.mark.parametrize(
    "collate",
    [
        lambda rows: [image(i) for i in rows],
        lambda rows: Opaque(torch.tensor(rows)),
        lambda rows: (torch.ones(7, len(rows)), torch.tensor(rows)),
    ],
)
def test_a_hosts_batches_that_cannot_be_cut_weigh_by_their_examples(pair, collate):
    (batch,) = pair.distribute_from_function(lambda ctx: [collate([1] * 4), collate([1] * 2)])
    ranks = pair.run(lambda _: float(om.replica_context().replica_id), batch)
    assert pair.reduce(ranks, "mean").item() == pytest.approx(1 / 3)
