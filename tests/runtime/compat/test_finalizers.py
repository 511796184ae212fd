import subprocess
import sys

SCRIPT = """
import weakref
from opmesh_runtime.compat.finalizers import skip_at_exit

weakref.finalize(weakref, print, "earlier")
skip_at_exit()
weakref.finalize(weakref, print, "later")
"""


def test_only_later_finalizers_run_at_exit():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("later\n", "")
