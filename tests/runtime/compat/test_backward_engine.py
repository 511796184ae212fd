"""Every backward pass enters autograd's engine through the function that opmesh wraps."""

import torch

from opmesh_runtime.compat import backward_engine


def test_the_wrapper_sees_each_pass_with_the_arguments_that_a_replica_reads(monkeypatch):
    seen, original = [], torch.autograd.graph._engine_run_backward
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", original)

    def wrap(engine):
        def run(roots, seeds, *options, **keywords):
            inputs = options[2] if len(options) > 2 else keywords["inputs"]
            seen.append((len(roots), seeds[0].item(), len(inputs), keywords["accumulate_grad"]))
            return engine(roots, (2 * seeds[0],), *options, **keywords)

        return run

    assert backward_engine.wrap_once(wrap)
    assert not backward_engine.wrap_once(wrap)
    x = torch.ones((), requires_grad=True)
    (3 * x).backward()
    torch.autograd.backward(3 * x, inputs=[x])
    (alone,) = torch.autograd.grad(3 * x, x)
    assert seen == [(1, 1, 0, True), (1, 1, 1, True), (1, 1, 1, False)]
    assert (x.grad, alone) == (12, 6)
