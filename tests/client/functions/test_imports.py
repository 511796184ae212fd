"""A body imports the program's own modules, and gets what it would get in one process.

The modules are in a temporary folder that is on no worker's path.
"""

import concurrent.futures
import contextlib
import importlib
import inspect
import os
import pickle
import pkgutil
import runpy
import sys
import textwrap
import threading
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import opmesh as om
from opmesh._execution import modules
from tests.support import W0, W1, eventually

HELPERS = """
    import dataclasses, enum

    SCALE = 2
    CALLS = []

    class Color(enum.Enum):
        RED = 1

    class Failure(Exception):
        pass

    @dataclasses.dataclass
    class Box:
        value: int

        def scaled(self):
            return self.value * SCALE

    def scale(x):
        CALLS.append(x)
        return x * SCALE
    """


@pytest.fixture
def write(tmp_path, monkeypatch, cluster):
    """Writes files, by name without `.py`, in a folder that joins the path after connecting."""

    def write(**sources):
        for name, source in sources.items():
            path = tmp_path / f"{name.replace('__init__', '@').replace('__', '/')}.py"
            path = path.with_name(path.name.replace("@", "__init__"))
            path.parent.mkdir(parents=True, exist_ok=True)
            data = source if isinstance(source, bytes) else textwrap.dedent(source).encode()
            path.write_bytes(data)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__spec__")):
            del sys.modules[name]


def on_worker(function, *args):
    return om.remote_call(function, *args, target=W0)


def load(name):
    importlib.invalidate_caches()
    return importlib.import_module(name)


def test_modules_that_the_client_never_imported(write, tmp_path):
    write(
        helpers=HELPERS,
        pkg____init__="from .a import A",
        pkg__a="from . import b\nA = 'a'",
        pkg__b="import pkg.a\nfrom .inner.c import C",
        pkg__inner__c="from ..d import D\nC = 'c' + D",
        pkg__d="D = 'd'",
        space__deep__leaf="LEAF = 1",
        marked="\ufeffTEXT = 'é'".encode(),
        latin="# coding: latin-1\nTEXT = 'é'".encode("latin-1"),
        tabnanny="MINE = True",
        unused="SECRET = 1",
    )

    def body(computed):
        import tabnanny

        import helpers
        import latin
        import marked
        import pkg
        from space.deep import leaf

        assert importlib.import_module(computed) is helpers
        assert helpers.__loader__.__module__.startswith("opmesh") and str(tmp_path) not in sys.path
        assert [each.name for each in pkgutil.iter_modules(pkg.__path__)] == ["a", "b", "d"]
        assert "return x * SCALE" in inspect.getsource(helpers.scale)
        found = helpers.scale(2), pkg.A, pkg.b.C, leaf.LEAF, marked.TEXT, latin.TEXT, tabnanny.MINE
        return found, sorted(modules.held)

    found, sent = on_worker(body, "helpers")
    assert found == (4, "a", "cd", 1, "é", "é", True)
    assert "helpers" in sent and "unused" not in sent and "helpers" not in sys.modules
    write(later="VALUE = 5")
    assert on_worker(lambda: __import__("later").VALUE) == 5


def test_classes_are_the_clients_own_whoever_imports_first(write):
    write(helpers=HELPERS, other=HELPERS)

    @om.function
    def count(box=None):
        import helpers

        assert box is None or isinstance(box, helpers.Box)
        helpers.scale(0)
        return helpers.Box(len(helpers.CALLS)), helpers.Color.RED

    def fail(box):
        from other import Box, Failure

        raise Failure(isinstance(box, Box))

    with om.device(W0):
        box, color = count()
        helpers = sys.modules["helpers"]
        assert box == helpers.Box(1) and color is helpers.Color.RED
        assert count(box)[0] == helpers.Box(2)
    other = load("other")
    with pytest.raises(other.Failure, match="True"):
        on_worker(fail, other.Box(1))


@pytest.mark.parametrize("how", ["statement", "computed", "through another"])
def test_a_body_sees_the_clients_changes(write, how):
    write(helpers=HELPERS, outer="import helpers")
    helpers = load("helpers")

    def statement():
        import helpers

        return helpers

    def through_another():
        import outer

        return outer.helpers

    name = "helpers"
    find = {"statement": statement, "computed": lambda: importlib.import_module(name)}
    find = find.get(how, through_another)
    read = om.function(lambda: (find().SCALE, find().scale(1), find().Box(1).scaled()))
    with om.device(W0):
        helpers.SCALE = 3
        assert read() == (3, 3, 3)
        assert on_worker(helpers.Box.scaled, helpers.Box(1)) == 3
        futures = []
        for helpers.SCALE in (4, 5, 3):
            futures.append(read.submit())
        assert [future.result()[2] for future in futures] == [4, 5, 3]
        write(helpers=HELPERS.replace("x * SCALE", "x - SCALE"))
        assert read() == (3, 3, 3)
        importlib.reload(helpers)
        assert read() == (2, -1, 2)


def test_what_an_imported_module_shares_stays_shared(write):
    write(
        registry="""
            TABLE, MISSING = {}, object()

            class Base:
                def __init_subclass__(cls):
                    assert cls.__name__ not in TABLE
                    TABLE[cls.__name__] = cls
            """,
        models="""
            import functools, threading, torch
            from registry import MISSING, TABLE, Base

            LOCK = threading.Lock()
            net = torch.nn.Linear(1, 1)
            trained = [*net.parameters()]

            class Known(Base):
                def name(self, default=MISSING):
                    with LOCK:
                        return default is MISSING

            @functools.cache
            def cached():
                return len(TABLE)
            """,
        plugin="from registry import TABLE, Base\nclass Added(Base): pass",
    )
    models = load("models")

    def body():
        import models
        import plugin
        import registry

        assert plugin.TABLE is models.TABLE is registry.TABLE
        assert models.trained[0] is models.net.weight
        assert models.TABLE["Known"] is models.Known and models.Known().name() and models.cached()
        return sorted(models.TABLE), models.net.weight.item()

    assert on_worker(body) == (["Added", "Known"], models.net.weight.item())
    models.net.weight.data.fill_(7)
    assert on_worker(body) == (["Added", "Known"], 7)
    models.TABLE["more"] = None
    assert "more" in on_worker(body)[0]


def test_the_source_runs_again_only_for_what_values_cannot_carry(write, capsys):
    write(
        plain="print('plain')",
        with_file="import os\nNULL = open(os.devnull)\nSCALE = 1",
        registering="import codecs\ncodecs.register_error('mine', print)",
    )
    with_file = [load(name) for name in ("plain", "registering", "with_file")][-1]
    with_file.SCALE = 2

    def body():
        import codecs

        import plain  # noqa: F401
        import registering  # noqa: F401
        import with_file

        return with_file.NULL.read(), with_file.SCALE, codecs.lookup_error("mine")

    with with_file.NULL:
        assert on_worker(body) == ("", 2, print)
    assert capsys.readouterr().out == "plain\n"


def test_a_source_that_fails_on_the_worker_leaves_the_clients_values(write, capsys):
    write(
        picky=f"import os\nassert os.getpid() == {os.getpid()}\nROWS = (x for x in [])\nSCALE = 2"
    )
    load("picky")
    assert on_worker(lambda: __import__("picky").SCALE) == 2
    assert "It has no ROWS" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("imported", [False, True])
def test_a_module_with_all_sorts_of_globals(write, imported):
    write(
        kit____init__="",
        kit__near="NEAR = 1",
        kit__rich=f"""
            import abc, collections, dataclasses, functools, logging, typing
            import opmesh as om, torch

            log = logging.getLogger(__name__)
            Id, T = typing.NewType("Id", int), typing.TypeVar("T")
            Point = collections.namedtuple("Point", "x y")
            with om.device({W1!r}):
                total = om.Variable(torch.zeros(()))

            @dataclasses.dataclass(frozen=True, slots=True)
            class Settings(typing.Generic[T]):
                sizes: list = dataclasses.field(default_factory=list)

            class Shape(abc.ABC):
                @abc.abstractmethod
                def area(self): ...

            @functools.singledispatch
            def show(x): return "any"

            @show.register
            def _(x: int): return "int"

            @om.function
            @torch.no_grad()
            def near():
                from .near import NEAR
                return NEAR
            """,
    )
    rich = load("kit.rich") if imported else None

    def body():
        from kit import rich

        rich.total.assign_add(1)
        return rich.show(1), rich.near(), rich.Id(1), rich.Point(1, 2), rich.Settings()

    *simple, point, settings = on_worker(body)
    assert simple == ["int", 1, 1] and (rich is None or rich.total.item() == 1)
    rich = load("kit.rich")
    assert type(point) is rich.Point and settings == rich.Settings()


def test_a_pickle_in_a_body_names_a_module(write, tmp_path):
    write(helpers=HELPERS, other=HELPERS)
    box = load("helpers").Box(3)
    torch.save(load("other").Box(4), tmp_path / "box.pt")
    del sys.modules["other"]
    assert on_worker(pickle.loads, pickle.dumps(box)) == box
    assert on_worker(lambda: torch.load(tmp_path / "box.pt", weights_only=False).scaled()) == 8


def test_errors_name_their_causes(write, tmp_path):
    write(broken="def f(:", failing="x = 1\nraise KeyError('at the top')", needy="import nowhere")
    (tmp_path / f"native{importlib.machinery.EXTENSION_SUFFIXES[0]}").write_bytes(b"\x7fELF")
    (tmp_path / "secret.txt").write_text("secret")

    def attempt(name):
        try:
            return importlib.import_module(name).__name__
        except ImportError:
            return None

    with pytest.raises(SyntaxError) as raised:
        on_worker(attempt, "broken")
    assert raised.value.text.strip() == "def f(:"
    with pytest.raises(KeyError) as raised:
        on_worker(attempt, "failing")
    assert "line 2, in <module>\n    raise KeyError('at the top')" in str(raised.value.__cause__)
    for name in ("nowhere", "secret", "secret.txt", str(tmp_path / "needy")):
        assert on_worker(attempt, name) is None
    for name, cause in [("needy", "'nowhere'. It is not installed"), ("native", "compiled form")]:
        with pytest.raises(ModuleNotFoundError, match=cause) as raised:
            om.remote_call(lambda name=name: on_worker(importlib.import_module, name), target=W1)
        assert str(raised.value).count("pip=[...]") == 1
        assert torch.__version__ not in str(raised.value)


def test_in_threads_forks_and_calls_between_workers(write):
    write(a="VALUE = 1", b=HELPERS, c="VALUE = 3", d="VALUE = 4")
    load("d").VALUE = 5

    def collate(rows):
        import b

        return b.Box(rows[0])

    def inner():
        import c
        import d

        return c.VALUE, d.VALUE

    def body():
        warnings.filterwarnings("ignore", ".*(fork|worker processes)")
        with concurrent.futures.ThreadPoolExecutor() as pool:
            first = pool.submit(importlib.import_module, "a").result().VALUE
        (box,) = DataLoader([1], num_workers=1, collate_fn=collate, timeout=60)
        return first, box.scaled(), *om.remote_call(inner, target=W1)

    assert on_worker(body) == (1, 2, 3, 5)


@pytest.mark.slow
def test_a_spawned_process_gets_what_the_body_imported(write):
    write(data="class Rows(list):\n    def __getitem__(self, index): return index + ONE\nONE = 1")

    def body():
        from data import Rows

        warnings.filterwarnings("ignore", ".*worker processes")
        loader = DataLoader(Rows("ab"), num_workers=1, multiprocessing_context="spawn", timeout=300)
        return [int(batch) for batch in loader]

    assert on_worker(body) == [1, 2]


def test_in_a_step_and_in_the_methods_of_objects(write):
    write(helpers=HELPERS)
    helpers = load("helpers")

    class Net(torch.nn.Linear):
        def forward(self, x):
            import helpers

            return helpers.scale(x)

    def make():
        from helpers import Box

        return Box(1)

    strategy = om.MirroredStrategy([W0, W1])
    net = strategy.replicate(Net(1, 1))
    placed, made = om.place(Net(1, 1), W0), om.create(make, device=W1)
    for helpers.SCALE in (2, 3, 4):
        assert om.function(lambda box: box.scaled())(made) == helpers.SCALE
        assert om.function(lambda net: net(1))(placed) == helpers.SCALE
    for helpers.SCALE in (5, 6):
        assert strategy.run(lambda net: net(1), net).values == [helpers.SCALE] * 2


def test_while_the_client_is_importing_the_module(write):
    write(
        calling=f"""
            import opmesh as om
            FIRST = 1

            def body():
                import calling
                return calling.FIRST

            RESULT = om.remote_call(body, target={W0!r})
            """,
        slow="import gates\ngates.wait()\nLAST = 2",
        gates="import os\ndef wait(): pass",
    )
    assert load("calling").RESULT == 1
    gates, entered, release, pid = load("gates"), threading.Event(), threading.Event(), os.getpid()
    # With globals of its own. Those of this file would lead to every test that has been collected.
    variables = {"os": os, "pid": pid, "entered": entered, "release": release}
    gates.wait = eval("lambda: os.getpid() != pid or (entered.set(), release.wait())", variables)
    importer = threading.Thread(target=load, args=["slow"])
    importer.start()
    with contextlib.ExitStack() as after:
        after.callback(importer.join)
        after.callback(release.set)
        eventually(entered.is_set)
        assert on_worker(lambda: __import__("slow").LAST) == 2


def test_a_global_whose_pickle_does_not_load_takes_the_sources_value(write):
    write(reading="from safetensors import safe_open\nLIMIT = 1")
    load("reading").LIMIT = 2

    def body():
        import reading

        return reading.LIMIT, reading.safe_open is __import__("safetensors").safe_open

    assert on_worker(body) == (2, True)


def test_a_librarys_optional_imports_ask_the_client_once(write, monkeypatch):
    asked = []
    for name in ("look_up", "top_level_names"):
        original = getattr(modules, name)
        monkeypatch.setattr(modules, name, lambda *a, f=original: asked.append(a) or f(*a))

    def body():
        for index in range(20):
            with contextlib.suppress(ImportError):  # It calls `find_spec`, as many libraries do.
                runpy.run_module(f"optional_{index}")

    on_worker(body)
    on_worker(body)
    assert asked == [()]
