"""Each of PyTorch's process-wide settings can be read, described and written."""

import json
import subprocess
import sys

import pytest
import torch

from opmesh_runtime.compat import torch_settings


def test_the_defaults_are_pytorchs():
    """In a new process, since other tests leave settings that are equal but spelt out."""
    code = f"import {torch_settings.__name__} as s; print(s.describe(s.read()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "{}\n"


@pytest.mark.filterwarnings("ignore:Please use the new API settings")
def test_settings_that_are_written_show_in_the_public_api_and_can_be_undone():
    before = torch_settings.read()
    wanted = {"dtype": "float64", "cudnn_benchmark": True, "cuda.matmul": "tf32"}
    try:
        torch_settings.write(torch_settings.parse(json.dumps(wanted), before), before)
        assert json.loads(torch_settings.describe(torch_settings.read())).items() >= wanted.items()
        assert torch.get_default_dtype() is torch.float64 and torch.backends.cudnn.benchmark
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch_settings.write(before, torch_settings.read())
    assert torch_settings.read() == before
