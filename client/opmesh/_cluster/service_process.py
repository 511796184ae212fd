"""One service that runs as a subprocess."""

from __future__ import annotations

import os
import select
import signal
import sys
import time
from collections.abc import Mapping, Sequence

from opmesh._cluster.process_group import ProcessGroup
from opmesh_runtime.base.cancellation import check_cancelled
from opmesh_runtime.base.errors import DeadlineExceededError, OpmeshError, UnavailableError
from opmesh_runtime.base.promise import WAIT_SLICE
from opmesh_runtime.service import readiness

START_SECONDS = 300.0


class ServiceProcess:
    """Starts when it is made. Its maker must then call `wait_ready` or `abandon`.

    Attributes:
        ready: What it reported, once `wait_ready` has returned.
    """

    ready: readiness.Ready

    def __init__(
        self,
        group: ProcessGroup,
        role: str,
        arguments: Sequence[str],
        environ: Mapping[str, str],
    ) -> None:
        self._role = role
        read_end, write_end = os.pipe()
        self._pipe = open(read_end, "rb", buffering=0)  # noqa: SIM115
        # -P keeps files in the current folder from shadowing what the service imports.
        command = [sys.executable, "-P", "-m", f"opmesh_{role}", f"--ready-fd={write_end}"]
        try:
            self._process = group.start([*command, *arguments], environ, write_end)
        except BaseException:
            self._pipe.close()
            raise
        finally:
            os.close(write_end)
        self.pid = self._process.pid
        self.title = f"process {self.pid}"

    def wait_ready(self) -> None:
        """Raises the service's own reason if it cannot start, and leaves it dead."""
        try:
            outcome = self._read_report()
            if isinstance(outcome, OpmeshError):
                raise type(outcome)(f"The local {self._role} could not start. {outcome.message}")
            self.ready = outcome
            self._pipe.close()
        except BaseException:
            self.abandon()
            raise

    def how_it_ended(self) -> str | None:
        """A clause such as "exited with code 1", or None while it runs."""
        code = self._process.poll()
        return None if code is None else describe_exit(code)

    def abandon(self) -> None:
        self._pipe.close()
        self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def _read_report(self) -> readiness.Ready | OpmeshError:
        deadline = time.monotonic() + START_SECONDS
        poller = select.poll()
        poller.register(self._pipe, select.POLLIN)
        line = b""
        while not line.endswith(b"\n"):
            check_cancelled()
            # The pipe's end alone would not do: a fork in another thread may hold it open.
            exited = self._process.poll() is not None
            if poller.poll(WAIT_SLICE * 1000) and (more := self._pipe.read(65536)):
                line += more
            elif exited:
                return UnavailableError(
                    f"It {describe_exit(self._process.returncode)}. "
                    f"Anything that it printed is above."
                )
            elif time.monotonic() > deadline:
                return DeadlineExceededError(
                    f"It was not ready after {START_SECONDS:g} s. "
                    f"Set OPMESH_LOG_LEVEL=info to see what it waits for."
                )
            else:
                time.sleep(0.001)  # The pipe may end well before the process does.
        return readiness.decode(line)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was ended by signal {-code} ({signal.strsignal(-code)})"
