"""Makes folders and tiny wheels for the tests of projects, which need no network."""

import os
import zipfile


def write(root, files):
    """Each value is a file's text or bytes, or None for a folder."""
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = root / name
        (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def files_in(root):
    """The bytes of each file, by its relative path."""
    return {
        os.path.relpath(os.path.join(parent, name), root): (root / parent / name).read_bytes()
        for parent, _, names in os.walk(root)
        for name in names
    }


def wheel(folder, name, version="1.0", requires=(), code=""):
    """A wheel of one module, which has the `VERSION`."""
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}/__init__.py", f"VERSION = {version!r}\n{code}")
        archive.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
        )
        archive.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr(f"{info}/RECORD", "")
    return path


def source_package(folder, name, before_building):
    """A folder that pip builds with no other package, after it has run some code."""
    built = wheel(folder, name).name
    backend = (
        f"import os, shutil, time\n{before_building}\n"
        "def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):\n"
        f"    return os.path.basename(shutil.copy({built!r}, wheel_directory))\n"
    )
    settings = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    return write(folder, {"backend.py": backend, "pyproject.toml": settings})
