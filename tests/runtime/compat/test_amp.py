"""What opmesh relies on in the private state of mixed precision."""

import torch

from opmesh_runtime.compat import amp


def test_a_disabled_scaler_can_keep_its_arguments_and_be_enabled():
    class Scaler(torch.amp.GradScaler):
        pass

    calls = []
    amp.after_disabled(Scaler, lambda scaler, call: calls.append(call))
    assert not amp.is_disabled_for_cuda(Scaler("cpu")) and not calls
    scaler = Scaler("cuda", 8.0, enabled=False)
    assert calls[0].keywords["enabled"] is False
    amp.keep_arguments(scaler, lambda **options: calls[0](**options, enabled=True))
    assert amp.is_disabled_for_cuda(scaler) and not scaler.is_enabled()
    amp.enable(scaler)
    assert scaler.get_scale() == 8


def test_a_disabled_autocast_can_be_enabled():
    amp.enable(region := torch.autocast("cpu", enabled=False))
    with region:
        assert torch.is_autocast_enabled("cpu")
