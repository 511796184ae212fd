"""The gradients of a served model are on the workers, and a checkpoint has them too."""

import pytest

from tests.checkpoint.test_resuming import check_accumulation


@pytest.mark.parametrize("sync", [True, False])
def test_it_resumes_in_an_accumulation(strategy, tmp_path, sync):
    check_accumulation(tmp_path, strategy, sync)
