"""Which of a context's collectives have been aborted, and how often they have been reset."""

from __future__ import annotations

import threading

from opmesh_protos.v1 import collective_pb2
from opmesh_runtime.base import error_codec
from opmesh_runtime.base.errors import OpmeshError


class EraTracker:
    """One engine's knowledge of one context. News may come in any order, and more than once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards changes of `state`, which is replaced whole.
        self.state = collective_pb2.Eras()

    def learn(self, news: collective_pb2.Eras) -> bool:
        """Says whether that changed anything. Of two aborts of one era, the first counts."""
        with self._lock:
            known = self.state
            if news.current <= known.current and news.aborted_below <= known.aborted_below:
                return False
            aborts = news if news.aborted_below > known.aborted_below else known
            self.state = collective_pb2.Eras(
                current=max(news.current, known.current),
                aborted_below=aborts.aborted_below,
                abort=aborts.abort,
            )
            return True

    def abort_of(self, era: int) -> OpmeshError | None:
        state = self.state
        return error_codec.from_proto(state.abort) if era < state.aborted_below else None
