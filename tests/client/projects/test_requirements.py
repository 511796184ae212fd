"""A `pip` argument becomes one requirements file, with the files of this machine that it names."""

import os
import re

import pytest

import opmesh as om
from opmesh._projects.project import ProjectSource
from tests.projects import wheel, write


def read(pip):
    """The lines, and the files that go with them. A generated name is written as X."""
    source = ProjectSource(pip=pip)
    source.snapshot.close()
    files = [os.fsdecode(e.path) for e in source.manifest.pip_files.entries if not e.folder]
    return [
        [re.sub("[0-9a-f]{24}", "X", each) for each in names]
        for names in (source.manifest.requirements.splitlines(), files)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_is_read_as_pip_reads_it(tmp_path, encoding):
    lines = [
        "# Café \\",
        "--index-url=https://example.org/simple  # ours",
        "",
        "einops==0.8 \\",
        "    --hash=sha256:00",
        "    # via timm",
        'timm[all]>=1.0; platform_release != "a/b"',
        "tool @ git+https://example.org/tool.git#egg=tool",
        "-r more/base.txt",
    ]
    more = {"more/base.txt": "-rdeep.txt\n-c pins.txt", "more/deep.txt": "a", "more/pins.txt": "b"}
    write(tmp_path, {"requirements.txt": "\r\n".join(lines).encode(encoding), **more})
    expected = ["--index-url https://example.org/simple", "einops==0.8     --hash=sha256:00"]
    expected += [*lines[6:8], "a", "--constraint ./X"]
    assert read(tmp_path / "requirements.txt") == [expected, ["X"]]


def test_paths_are_sent_and_urls_are_left_to_the_worker(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"lib/setup.py": "", "lib/.env": "KEY=1"}))
    name = wheel(tmp_path / "my wheels", "a").name
    pip = [f"my wheels/{name}[x] ; os_name == 'posix'", "-e lib", "-f", "my wheels"]
    others = ["/only/there.whl", "b @ file:///b.whl", "--find-links file:///wheels"]
    lines = [f"./X/{name}[x] ; os_name == 'posix'", "./X", "--find-links ./X", *others]
    assert read(pip + others) == [lines, [f"X/{name}", "X/setup.py", f"X/{name}"]]


def test_a_wheel_with_new_content_makes_a_new_list(tmp_path):
    texts = []
    for code in ("", "FIXED = True"):
        source = ProjectSource(pip=[wheel(tmp_path, "a", code=code)])
        source.snapshot.close()
        texts.append(source.manifest.requirements)
    assert texts[0] != texts[1]


def test_a_file_that_includes_itself_is_refused(tmp_path):
    write(tmp_path, {"a.txt": "-r b.txt", "b.txt": "-r ./a.txt"})
    with pytest.raises(om.errors.InvalidArgumentError, match="includes itself"):
        read(tmp_path / "a.txt")


def test_arguments_that_ask_for_nothing_make_no_project():
    assert ProjectSource(env={}, pip=["# nothing", ""]).is_empty
