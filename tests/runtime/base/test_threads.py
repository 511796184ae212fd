"""A process that the system gives no more threads."""

import threading

import pytest

from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import ResourceExhaustedError


def test_work_that_gets_no_thread_is_refused_unless_it_may_wait(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pool, go_on, ran = threads._Pool(), threading.Event(), threading.Event()
    pool.spawn(go_on.wait, "first", may_wait=False)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(ResourceExhaustedError, match="cannot start another thread"):
            pool.spawn(ran.set, "refused", may_wait=False)
        pool.spawn(ran.set, "postponed", may_wait=True)
    assert not ran.is_set()
    go_on.set()
    assert ran.wait(60)
    pool.join(60)
