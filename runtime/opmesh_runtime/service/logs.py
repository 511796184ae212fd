"""A service's log: lines for people to read, or one JSON object a line."""

from __future__ import annotations

import json
import logging
from datetime import UTC, datetime

_PACKAGES = ("opmesh", "opmesh_coordinator", "opmesh_runtime", "opmesh_worker")
# Hiding a shorter token would garble ordinary words, and so give it away.
_SHORTEST_HIDDEN = 8


class LogFormatter(logging.Formatter):
    """The format of a service's log. The main thread sets its attributes.

    A worker's registration also sets `task`, whenever that changes.
    """

    def __init__(self, role: str) -> None:
        super().__init__(f"%(asctime)s opmesh-{role} %(levelname)s %(message)s")
        self._service = f"opmesh-{role}"
        self.as_json = False
        #: The task that a worker holds.
        self.task: str | None = None
        #: opmesh never logs it, but the text of an exception may hold anything.
        self.token: str | None = None

    def install(self) -> None:
        handler = logging.StreamHandler()
        handler.setFormatter(self)
        # The root logger is left to the functions that a worker runs.
        for package in _PACKAGES:
            logger = logging.getLogger(package)
            logger.addHandler(handler)
            logger.propagate = False

    def set_level(self, level: int) -> None:
        for package in _PACKAGES:
            logging.getLogger(package).setLevel(level)

    def format(self, record: logging.LogRecord) -> str:
        if not self.as_json:
            return self._hide(super().format(record))
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "task": self.task,
            "message": self._hide(record.getMessage()),
        }
        if record.exc_info:
            fields["exception"] = self._hide(self.formatException(record.exc_info))
        return json.dumps(fields)

    def _hide(self, text: str) -> str:
        if self.token is None or len(self.token) < _SHORTEST_HIDDEN:
            return text
        return text.replace(self.token, "<token>")
