"""What opmesh relies on in `torch.compile` and in its results."""

import pytest
import torch

from opmesh_runtime.compat import dynamo


def graphs_of(function, **options):
    """The number of ops in each graph that is compiled."""
    sizes = []

    def count(graph, inputs):
        sizes.append(sum(node.op == "call_function" for node in graph.graph.nodes))
        return graph

    x = torch.ones(2)
    assert torch.equal(torch.compile(function, backend=count, **options)(x), function(x))
    return sizes


def test_an_untraced_function_stays_out_of_the_graphs():
    inner = dynamo.untraced(lambda x: x * 2 * 3)
    assert graphs_of(lambda x: inner(x + 1) + 1) == [1, 1]
    assert dynamo.is_loaded()


def test_code_that_is_never_compiled_makes_no_graph_of_its_own():
    def skipped(x):
        return x + 1

    dynamo.never_compile(skipped.__code__)
    assert graphs_of(skipped) == []


def test_a_graph_break_cuts_the_graph_and_gives_its_reason():
    def broken(x):
        y = x + 1
        dynamo.graph_break("for a reason")
        return y + 1

    with pytest.raises(Exception, match="for a reason"):
        graphs_of(broken, fullgraph=True)
    assert graphs_of(broken) == [1, 1]


def double(x):
    return 2 * x


def test_a_compiled_function_gives_back_its_original_and_its_options():
    options = {"backend": "eager", "fullgraph": True, "dynamic": True}
    function = torch.compile(double, **options)
    assert dynamo.is_compiled_function(function) and not dynamo.is_compiled_function(double)
    assert dynamo.compiled_parts(function) == (double, options)
    assert dynamo.compiled_parts(torch.compiler.disable(double)) == (double, None)


def test_a_compiled_module_gives_back_its_original():
    module = torch.nn.ReLU()
    wrapper = torch.compile(module, backend="eager")
    assert dynamo.is_compiled_module(wrapper) and not dynamo.is_compiled_module(module)
    assert dynamo.original_module(wrapper) is dynamo.compiled_parts(wrapper)[0] is module
    module.compile(backend="eager")
    assert dynamo.is_compiled_function(vars(module)[dynamo.COMPILED_FORWARD])
