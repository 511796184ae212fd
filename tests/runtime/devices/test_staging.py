import pytest
import torch

from opmesh_runtime.devices import cuda

LAYOUTS = {
    "plain": lambda t: t,
    "permuted": lambda t: t.permute(2, 0, 1),
    "at an offset": lambda t: t[1:],
    "with gaps": lambda t: t[:, ::2],
    "conjugate": lambda t: t.conj(),
    "one piece": lambda t: t[0, :2],
    "empty": lambda t: t[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_in_pieces_keeps_values_and_order_and_waits_for_each_fence(monkeypatch, layout):
    monkeypatch.setattr(cuda, "_PIECE_BYTES", 100)
    monkeypatch.setattr(cuda, "_SMALL_BYTES", 1)
    open_fences = []

    def fence():
        open_fences.append(None)
        assert len(open_fences) <= 2
        return open_fences.pop

    source = LAYOUTS[layout](torch.randn(3, 7, 5, dtype=torch.complex64))
    copy = cuda.staged_copy(source, torch.device("cpu"), fence, pin=False)
    assert torch.equal(copy, source) and copy.stride() == source.clone().stride()
    assert not open_fences
