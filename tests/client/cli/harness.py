"""Runs the `opmesh` command as a user does."""

import contextlib
import json
import subprocess
import sys

from tests.coordinator.harness import environment

# As `python -m opmesh`, but importing torch is an error.
OPMESH = [
    sys.executable,
    "-c",
    "import runpy, sys; sys.modules['torch'] = None; "
    "runpy.run_module('opmesh', run_name='__main__')",
]


class Shell:
    def __init__(self, address="", token="", **variables):
        self.environ = environment(OPMESH_ADDRESS=address, OPMESH_TOKEN=token, **variables)

    @contextlib.contextmanager
    def start(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*OPMESH, *map(str, arguments)]
        with subprocess.Popen(command, env=self.environ, text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, *arguments, stdin=""):
        with self.start(*arguments) as process:
            out, err = process.communicate(stdin)
        assert (process.returncode, err) == (0, ""), err
        return out

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json"))

    def refusal(self, *arguments, code=1, stdin=""):
        """The one line that a failing command prints."""
        with self.start(*arguments) as process:
            out, err = process.communicate(stdin)
        assert (process.returncode, out) == (code, ""), err
        [line] = err.splitlines()
        return line
