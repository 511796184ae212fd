"""What the command says to one who does not know it yet."""

import importlib.metadata

import pytest

from tests.client.cli.harness import Shell


def test_with_no_command_it_lists_them():
    with Shell().start() as process:
        assert "run a script" in process.communicate()[1]
    assert process.returncode == 2


def test_it_knows_its_version():
    assert Shell().run("--version") == f"opmesh {importlib.metadata.version('opmesh')}\n"


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("status --adress x", "Unknown argument --adress. See `opmesh status --help`."),
        ("status --token=secret", "Set OPMESH_TOKEN, or pass --token-file."),
        ("run python train.py", "Leave out `python`."),
    ],
)
def test_a_mistyped_line_gets_one_line_of_advice(line, advice):
    refusal = Shell().refusal(*line.split(), code=2)
    assert refusal.endswith(advice) and "secret" not in refusal
