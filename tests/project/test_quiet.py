"""A normal run prints nothing of its own, and nothing from gRPC or absl."""

import pytest

from tests.client.training.strategies.launching import Launcher, outcome


@pytest.mark.parametrize("shared_memory", [pytest.param("1", marks=pytest.mark.slow), "0"])
def test_training_with_a_forked_loader_prints_only_what_the_script_does(tmp_path, shared_memory):
    """The services write to the script's own streams, until it exits without closing them."""
    with Launcher(tmp_path) as launcher:
        script = launcher.python("-m", "tests.project.quiet", OPMESH_SHARED_MEMORY=shared_memory)
        assert outcome(script) == (0, "trained\n")
