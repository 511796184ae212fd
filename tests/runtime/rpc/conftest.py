import contextlib

import pytest

from tests.runtime.rpc.echo import Echo


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def echo(cleanup):
    return Echo(cleanup)
