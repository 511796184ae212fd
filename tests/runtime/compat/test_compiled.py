"""What opmesh relies on in the results of `torch.compile`."""

import torch

from opmesh_runtime.compat import compiled


def double(x):
    return 2 * x


def test_a_compiled_function_gives_back_its_original_and_its_options():
    options = {"backend": "eager", "fullgraph": True, "dynamic": True}
    function = torch.compile(double, **options)
    assert compiled.is_compiled_function(function) and not compiled.is_compiled_function(double)
    assert compiled.compiled_parts(function) == (double, options)
    assert compiled.compiled_parts(torch.compiler.disable(double)) == (double, None)


def test_a_compiled_module_gives_back_its_original():
    module = torch.nn.ReLU()
    wrapper = torch.compile(module, backend="eager")
    assert compiled.is_compiled_module(wrapper) and not compiled.is_compiled_module(module)
    assert compiled.original_module(wrapper) is compiled.compiled_parts(wrapper)[0] is module
    module.compile(backend="eager")
    assert compiled.is_compiled_function(vars(module)[compiled.COMPILED_FORWARD])
