"""Copies what functions wrote out of a container that is about to be removed."""

from __future__ import annotations

import contextlib
import os
import tarfile
import tempfile
from pathlib import Path

from opmesh._cluster.containers.engine import DockerEngine, explained
from opmesh_runtime.base.collective_errors import listing
from opmesh_runtime.base.errors import DataLossError
from opmesh_runtime.jobs.variables import default_cache


def copy_out(engine: DockerEngine, container: str, folder: str) -> Path:
    """Puts it where a worker on this machine would have kept it, and gives that path."""
    cache = default_cache(os.environ)
    kept, failures = cache / "outputs" / os.path.basename(folder), list[str]()
    with explained(f"copy {folder} out of {container}"):
        chunks, _ = engine.api.get_archive(container, folder)
    try:
        for private in (cache, kept.parent, kept):
            private.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=kept.parent) as archive:
            archive.writelines(chunks)
            archive.seek(0)
            with tarfile.open(fileobj=archive) as tar:
                for member in tar:
                    try:
                        _extract(tar, member, kept)
                    except (OSError, ValueError, OverflowError) as cause:  # The rest may still do.
                        failures.append(f"{member.name[:200]!r} ({cause})")
    except (OSError, tarfile.TarError) as cause:
        raise DataLossError(f"Copying it to {kept} failed: {cause}.") from None
    if failures:
        raise DataLossError(f"It was copied to {kept}, but for {listing(failures)}.")
    return kept


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, folder: Path) -> None:
    """Skips what would reach outside the folder, such as a link to a file of the container's."""
    top = f"{folder.name}/"
    if not member.name.startswith(top):
        return
    target = member.linkname.removeprefix(top) if member.islnk() else member.linkname
    try:
        inside = member.replace(name=member.name.removeprefix(top), linkname=target)
        plain = tarfile.data_filter(inside, str(folder))
    except tarfile.FilterError:
        return
    # Where `tarfile` cannot make a link, it extracts the target in its place, with no filter.
    if plain.issym():
        (folder / plain.name).symlink_to(target)
    elif plain.islnk():
        with contextlib.suppress(FileNotFoundError):  # Its target was skipped.
            os.link(folder / target, folder / plain.name, follow_symlinks=False)
    else:
        tar.extract(plain, folder, filter="data")
