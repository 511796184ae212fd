"""What functions wrote is copied out of a container, from the archive that the engine gives."""

import io
import tarfile
from types import SimpleNamespace

from opmesh._cluster.containers.outputs import copy_out
from tests.projects import files_in, write


def test_files_are_copied_and_links_that_lead_out_are_not(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    inside = write(tmp_path / "container/run", {"logs/loss.csv": "1"})
    (inside / "elsewhere").symlink_to(tmp_path)
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(inside, "run")
    api = SimpleNamespace(get_archive=lambda container, path: ([archive.getvalue()], {}))
    kept = copy_out(SimpleNamespace(api=api), "worker", "/outputs/run")
    assert kept == tmp_path / "opmesh/outputs/run" and not (kept / "elsewhere").is_symlink()
    assert files_in(kept) == {"logs/loss.csv": b"1"}
