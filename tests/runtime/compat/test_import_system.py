"""What opmesh relies on in the private parts of Python's import system."""

import importlib
import sys
import threading

from opmesh_runtime.compat import imports


def test_a_module_is_being_imported_until_its_source_has_run(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text(
        "import sys\n"
        "from opmesh_runtime.compat.imports import is_being_imported\n"
        "during = is_being_imported(sys.modules[__name__])\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("watched")
    del sys.modules["watched"]
    assert module.during and not imports.is_being_imported(module)


def test_others_can_import_while_a_finder_waits(monkeypatch):
    finished = []

    class Waiting:
        def find_spec(self, name, path, target=None):
            if name == "waited_for":
                with imports.import_lock_released():
                    other = threading.Thread(target=importlib.util.find_spec, args=["another"])
                    other.start()
                    other.join(30)
                    finished.append(not other.is_alive())

    monkeypatch.setattr(sys, "meta_path", [Waiting(), *sys.meta_path])
    assert importlib.util.find_spec("waited_for") is None and finished == [True]
