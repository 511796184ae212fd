"""Sending code to workers, and getting back its results, exceptions and output."""

import collections
import contextvars
import dataclasses
import importlib
import platform
import sys
import textwrap
import traceback
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opmesh as om
from opmesh_protos.v1 import common_pb2
from tests.stopping import worker_pid
from tests.support import W0, W1, W2, full, metric

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("cluster")]

Pair = collections.namedtuple("Pair", "left right")
FACTOR = 2


@dataclasses.dataclass
class Record:
    value: object

    def scaled(self):
        return self.value * FACTOR


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Makes modules that only this process can import."""
    before = set(sys.modules)

    def write(name, source, folder="project"):
        path = tmp_path / folder / f"{name.replace('.', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path / folder)
        return importlib.import_module(name)

    yield write
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__spec__", "")):
            del sys.modules[name]


def test_lambdas_and_closures_run_in_the_workers_process(cluster):

    offset = 10
    assert om.remote_call(lambda x: (x + offset, worker_pid()), 1, target=W1) == (
        11,
        cluster.pid(W1),
    )


def test_a_notebook_cell_runs():
    cell = {"__name__": "__main__", "om": om}
    source = "k = 3\nclass Scale:\n  def __call__(self, x): return k * x\nf = om.function(Scale())"
    exec(compile(source, "<cell 1>", "exec"), cell)
    with om.device(W0):
        assert cell["f"](torch.ones(2)).tolist() == [3, 3]


def test_the_users_own_uninstalled_modules_travel(write_module):
    write_module("own_package.numbers", "GAIN = 4\ndef gain(x): return GAIN * x")
    models = write_module(
        "own_models",
        """
        import torch
        from own_package import numbers

        class Net(torch.nn.Module):
            def forward(self, x):
                return numbers.gain(x)

        def apply(net, x):
            return net(x), net
        """,
    )
    result, net = om.remote_call(models.apply, models.Net(), torch.ones(1), target=W0)
    assert result.item() == 4
    assert type(net) is models.Net
    apply = om.function(models.apply)
    with om.device(W0):
        assert apply(net, 1)[0] == 4
        models.numbers.GAIN = 5
        assert apply(net, 1)[0] == 5


def test_nested_arguments_and_results_keep_their_structure():
    x = om.to(torch.ones(2), W0)

    @om.function
    def echo(nest, *, extra):
        assert type(nest["pair"].left) is torch.Tensor
        assert nest["pair"].left is nest["again"]
        return nest, [extra, {1, 2}]

    nest = collections.OrderedDict(pair=Pair(x, Record(torch.zeros(1))), again=x, none=None)
    with om.device(W0):
        back, rest = echo(nest, extra="text")
    assert (type(back), list(back), rest) == (type(nest), list(nest), ["text", {1, 2}])
    assert (type(back["pair"]), type(back["pair"].right)) == (Pair, Record)
    assert om.device_of(back["pair"].right.value) == full(W0)
    assert om.fetch(back)["pair"].right.value.tolist() == [0]


def test_a_body_writes_its_arguments_and_its_results_alias_them():
    x = om.to(torch.zeros(4), W0)
    for task in (W0, W1):
        with om.device(task):
            tail = om.function(lambda t: t.add_(1)[2:])(x)
        tail.mul_(10)
    assert x.tolist() == [2, 2, 110, 110]


def test_a_function_is_sent_once_to_each_worker(cluster):
    table = bytes(4 << 20)
    look_up = om.function(lambda i: table[i])
    for task in (W0, W1):
        before = metric(cluster, task, "opmesh_received_bytes_total")
        with om.device(task):
            assert [look_up(i) for i in range(5)] == [0] * 5
        assert om.remote_call(look_up, 7, target=task) == 0
        sent = metric(cluster, task, "opmesh_received_bytes_total") - before
        assert len(table) < sent < 1.1 * len(table)


def test_a_rebound_name_is_seen_at_the_next_call(monkeypatch):
    def helper():
        return 1

    weights = torch.zeros(1)
    total = om.function(lambda: FACTOR + Record(10).scaled() + helper() + int(weights))
    with om.device(W0):
        assert total() == 23
        assert om.remote_call(lambda: Record(1), target=W0) == Record(1)
        monkeypatch.setitem(globals(), "FACTOR", 3)
        assert total() == 34

        def helper():
            return 2

        assert total() == 35
        weights.add_(100)
        assert total() == 135


class Picky(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}: {detail}")
        self.code = code


def explode(error):
    raise error()


@pytest.mark.parametrize(
    "make",
    [lambda: KeyError("k"), lambda: Picky(7, detail="no"), lambda: FileNotFoundError(2, "x")],
)
def test_an_exception_comes_back_as_its_class_with_the_remote_traceback(make):
    expected = make()
    with pytest.raises(type(expected)) as raised:
        om.remote_call(explode, make, target=W0)
    assert (type(raised.value), str(raised.value)) == (type(expected), str(expected))
    assert vars(raised.value) == vars(expected)
    text = "".join(traceback.format_exception(raised.value))
    assert "in explode" in text
    assert full(W0) in text


def test_what_cannot_be_pickled_is_refused_by_name():
    import threading

    lock = threading.Lock()
    with pytest.raises(om.errors.InvalidArgumentError, match=r"lambda.*cannot be sent.*lock"):
        om.remote_call(lambda: lock, target=W0)
    with pytest.raises(om.errors.InvalidArgumentError, match=r"The result of .*lock"):
        om.remote_call(lambda: threading.Lock(), target=W0)


def test_a_workers_print_shows_in_the_client_with_its_task(capsys):
    def talk():
        print("one", "two")
        om.remote_call(print, "nested", target=W0)
        print("careful", end="", file=sys.stderr)

    om.remote_call(talk, target=W1)
    out, err = capsys.readouterr()
    assert out == "[/job:worker/task:1] one two\n[/job:worker/task:0] nested\n"
    assert err == "[/job:worker/task:1] careful\n"


def names_both_sides(error):
    return str(error).count(platform.python_version()) == str(error).count(torch.__version__) == 2


def test_a_missing_package_says_how_to_install_it(write_module):
    library = write_module("only_here", "def f(): return 1", folder="site-packages")
    for function in (lambda: library.f(), lambda: importlib.import_module("only_here")):
        with pytest.raises(ModuleNotFoundError, match="only_here") as raised:
            om.remote_call(function, target=W0)
        assert "pip=[...]" in str(raised.value) and torch.__version__ not in str(raised.value)


def test_an_op_that_the_worker_lacks_names_both_sides_versions():
    with torch.library._scoped_library("only_client", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x.clone(), "CompositeExplicitAutograd")
        with pytest.raises(om.errors.NotFoundError, match="only_client::twice") as raised:
            torch.ops.only_client.twice(om.to(torch.ones(1), W0)).item()
    assert names_both_sides(raised.value)


def test_a_worker_imports_the_library_of_an_op_that_it_lacks(write_module, tmp_path):
    library = write_module(
        "triple_ops",
        """
        import torch

        @torch.library.custom_op("triple_ops::triple", mutates_args=())
        def triple(x: torch.Tensor) -> torch.Tensor:
            return 3 * x
        """,
    )
    om.remote_call(lambda: sys.path.append(str(tmp_path / "project")), target=W2)
    assert library.triple(om.to(torch.ones(1), W2)).item() == 3


def test_another_python_runs_ops_but_no_functions(monkeypatch):
    older = common_pb2.Versions(python="3.7.1", torch="2.9.0")
    monkeypatch.setattr("opmesh_runtime.engine.links.own_versions", lambda: older)
    assert om.to(torch.ones(1), W0).item() == 1
    with pytest.raises(om.errors.FailedPreconditionError, match=r"3\.7\.1") as raised:
        om.remote_call(types.SimpleNamespace, target=W0)
    assert platform.python_version() in str(raised.value)


def test_equal_functions_do_not_share_what_they_captured():
    def make():
        tensor, items = torch.zeros(1), []
        return lambda: (tensor.add_(1).item(), items.append(0) or len(items))

    functions = [om.function(make()) for _ in range(3)]
    plain = make()
    with om.device(W0):
        assert [f() for f in functions] == [(1, 1)] * 3
    assert [om.remote_call(plain, target=W0) for _ in range(2)] == [(1, 1)] * 2


def test_a_result_that_the_client_cannot_take_is_an_error():
    with pytest.raises(om.errors.InvalidArgumentError, match="dimensions"):
        om.remote_call(lambda: torch.empty([1] * 65), target=W0)


def test_functions_on_other_devices_use_a_tensor_in_program_order():
    x = om.to(torch.zeros(1), W0)
    bump = om.function(lambda t: t.mul_(2).add_(1).item())
    futures = []
    for task in (W1, W2, W0, W2, W1):
        with om.device(task):
            futures.append(bump.submit(x))
    x.neg_()
    assert [future.result() for future in futures] == [1, 3, 7, 15, 31]
    assert x.item() == -31


def test_gradients_of_calls_that_were_queued_together_add_up():
    w = om.to(torch.ones(1), W0).requires_grad_()
    backward = om.function(lambda w: (w * 2).sum().backward())
    with om.device(W0):
        for future in [backward.submit(w), backward.submit(w)]:
            future.result()
        backward(w)
    assert w.grad.item() == 6


def test_a_body_may_replace_an_arguments_data_but_not_its_shape():
    @om.function
    def descend(p):
        p.data = p.data - 1

    x = om.to(torch.zeros(2, 3), W0)
    descend.submit(x), descend.submit(x)
    assert x.sum().item() == -12
    with pytest.raises(om.errors.UnimplementedError, match="shape"):
        om.function(lambda t: t.t_())(x)


def test_a_captured_module_is_followed_when_it_moves():
    norm = om.to(torch.nn.BatchNorm1d(1), W0)
    forward = om.function(lambda: norm(torch.rand(4, 1)))
    for task in (W0, W1, W1):
        om.to(norm, task)
        with om.device(task), torch.no_grad():
            forward()
    assert norm.num_batches_tracked.item() == 3


def test_a_thread_in_a_body_is_told_to_take_the_context_along():
    def body(wrap):
        def work():
            return om.to(torch.ones(1), W1).item()

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(
                *([contextvars.copy_context().run, work] if wrap else [work])
            ).result()

    assert om.remote_call(body, True, target=W0) == 1
    with pytest.raises(om.errors.FailedPreconditionError, match="copy_context"):
        om.remote_call(body, False, target=W0)


def test_two_devices_do_not_share_what_a_function_captured(pair):
    seen = []

    @om.function
    def note():
        seen.append(None)
        return len(seen)

    assert [om.remote_call(note, target=device) for device in pair] == [1, 1]
