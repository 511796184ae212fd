"""What functions wrote is copied out of a container, from the archive that the engine gives."""

import io
import tarfile
from types import SimpleNamespace

from opmesh._cluster.containers.outputs import copy_out
from tests.projects import write


def test_files_are_copied_and_links_that_lead_out_are_not(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    inside = write(tmp_path / "container/run", {"logs/loss.csv": "1"})
    (inside / "elsewhere").symlink_to(tmp_path)
    (inside / "latest").symlink_to("logs")
    (inside / "copy.csv").hardlink_to(inside / "logs/loss.csv")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(inside, "run")
        again = tarfile.TarInfo("run/again")
        again.type, again.linkname = tarfile.LNKTYPE, "run/elsewhere"
        tar.addfile(again)
    api = SimpleNamespace(get_archive=lambda container, path: ([archive.getvalue()], {}))
    kept = copy_out(SimpleNamespace(api=api), "worker", "/outputs/run")
    assert kept == tmp_path / "opmesh/outputs/run"
    assert sorted(path.name for path in kept.iterdir()) == ["copy.csv", "latest", "logs"]
    assert (kept / "latest/loss.csv").samefile(kept / "copy.csv")
    assert (kept / "copy.csv").read_text() == "1"
