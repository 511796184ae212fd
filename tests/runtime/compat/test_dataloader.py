import pytest
from torch.utils.data import DataLoader

from opmesh_runtime.compat import dataloader as compat


def test_an_iterator_batches_as_its_loader_does():
    loader = DataLoader(range(4), batch_size=2, collate_fn=tuple)
    assert isinstance(iter(loader), compat.DataLoaderIterator)
    for each in (loader, iter(loader)):
        assert compat.batching_of(each) == (tuple, loader.batch_sampler)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_whose_iterator_is_dropped_starts_new_workers():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    assert not compat.has_iterator(loader)
    first = iter(loader)
    assert compat.has_iterator(loader)
    assert iter(loader) is first
    compat.drop_iterator(loader)
    assert iter(loader) is not first
