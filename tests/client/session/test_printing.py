"""What a prompt or a notebook shows of each object, and of a function's failure."""

import linecache
import re

import pytest
import torch

import opmesh as om
from tests.support import W0, W1, full


def test_objects_say_what_they_are_and_where(cluster):
    with om.device(W0):
        x, variable = torch.ones(2), om.Variable(1.0, name="v")
        queue, generator = om.FIFOQueue(1), om.Generator(0)
        waiting = om.function(lambda: queue.dequeue()).submit()
    om.publish("size", len, device=W0)
    ref, published = om.place([], W1), om.lookup("size", device=W0)
    assert repr(waiting).endswith(f"on {full(W0)}: pending>")
    queue.enqueue(torch.ones(1))
    waiting.result()
    assert repr(x) == str(x) == f"{x}" == f"tensor([1., 1.], device='{full(W0)}')"
    assert repr(variable) == str(variable) == f"Variable('v', tensor(1., device='{full(W0)}'))"
    assert repr(queue) == f"<FIFOQueue on {full(W0)}>"
    assert repr(generator) == f"<Generator on {full(W0)}>"
    assert repr(ref) == f"<Ref to an object on {full(W1)}>"
    assert repr(published) == f"<om.function published as 'size' on {full(W0)}>"
    assert repr(om.connect()) == f"<Connection at {cluster.address}: 3 of /job:worker up>"
    assert repr(om.device("/job:worker")) == "om.device('/job:worker')"
    assert re.fullmatch("<OrderingToken [0-9a-f]{16}>", repr(om.collective.OrderingToken()))
    manager = om.CancellationManager()
    manager.cancel()
    assert repr(manager) == "<CancellationManager, cancelled>"


def test_every_public_class_has_a_repr_of_its_own():
    modules = (om, om.collective, om.xla)
    public = [getattr(module, name) for module in modules for name in module.__all__]
    classes = [each for each in public if isinstance(each, type) and each is not om.PerReplica]
    assert len(classes) > 20
    assert [each for each in classes if each.__repr__ is object.__repr__] == []


def test_repr_shows_a_failed_tensor_and_print_raises(cluster):
    with om.device(W0):
        bad = torch.tensor([3]) // torch.tensor([0])
    shown = repr({"bad": bad})
    assert f"torch.int64 [1] on {full(W0)}" in shown and "division by zero" in shown
    with pytest.raises(om.errors.InvalidArgumentError, match="division by zero"):
        print(bad)


def test_what_has_been_closed_says_so(cluster):
    connection = om.connect()
    with om.device(W0):
        x, variable, queue = torch.ones(2), om.Variable(1.0), om.FIFOQueue(1)
    packed, ref = om.pack([x, om.to(x, W1)]), om.place([], W0)
    om.reset()
    for value in (x, variable, packed):
        assert full(W0) in repr(value) and "has been closed" in repr(value)
        with pytest.raises(om.errors.FailedPreconditionError, match="has been closed"):
            print(value)
    assert repr(ref).endswith(", closed>") and repr(queue).endswith(", closed>")
    assert repr(connection).endswith(": not connected>")


def test_a_remote_traceback_names_the_file_and_quotes_the_line(cluster):
    def divide(x):
        return x / 0

    with pytest.raises(ZeroDivisionError) as raised:
        om.remote_call(divide, 1, target=W0)
    line = divide.__code__.co_firstlineno + 1
    trace = str(raised.value.__cause__)
    assert f'File "{__file__}", line {line}, in divide\n    return x / 0\n' in trace
    assert trace.count("return x / 0") == 1


def test_a_remote_traceback_quotes_a_cell_that_only_the_client_has(cluster, monkeypatch):
    source, names = "def divide(x):\n    return x / 0\n", {"__name__": "__main__"}
    # This is how IPython keeps a cell's source.
    monkeypatch.setitem(linecache.cache, "cell.py", (0, None, source.splitlines(True), "cell.py"))
    exec(compile(source, "cell.py", "exec"), names)
    with pytest.raises(ZeroDivisionError) as raised:
        om.remote_call(names["divide"], 1, target=W0)
    assert 'File "cell.py", line 2, in divide\n    return x / 0\n' in str(raised.value.__cause__)
