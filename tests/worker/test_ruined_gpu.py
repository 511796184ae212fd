import os

import pytest

import opmesh as om
from opmesh_runtime.devices import cuda
from tests.support import W0, eventually


class FaultedStream:
    def synchronize(self):
        raise RuntimeError("CUDA error: device-side assert triggered\nPass some flag.")


def test_a_process_whose_cuda_context_is_ruined_says_so_and_is_replaced(cluster):
    def is_replaced():
        try:
            return om.remote_call(os.getpid, target=W0) != pid
        except om.errors.UnavailableError:
            return False

    pid, ref = om.remote_call(os.getpid, target=W0), om.place([], W0)
    with pytest.raises(om.errors.InternalError, match=r"ruined.*device-side assert"):
        om.remote_call(cuda._wait, FaultedStream(), target=W0)
    eventually(is_replaced)
    with pytest.raises(om.errors.UnavailableError, match=r"(?s)code 1.*must be restarted"):
        om.remote_call(len, ref, target=W0)
