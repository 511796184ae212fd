import pytest

import opmesh as om
from tests.support import split_cpu


@pytest.fixture
def pair(fresh):
    """Two replicas in this process."""
    split_cpu(2)
    return om.MirroredStrategy()
