"""What is sent of a `working_dir`. Git is the oracle for what is ignored."""

import os
import random
import subprocess

import pytest

import opmesh as om
from opmesh._projects import progress
from opmesh._projects.project import ProjectSource
from opmesh_runtime.base import limits
from tests.projects import write


def sent(folder):
    """Each file's content, and each link's target."""
    source = ProjectSource(folder)
    try:
        return {
            os.fsdecode(entry.path): os.fsdecode(entry.link)
            if entry.HasField("link")
            else b"".join(source.snapshot.read([entry.digest]))
            for entry in source.manifest.working_dir.entries
            if not entry.folder
        }
    finally:
        source.snapshot.close()


def git(folder, *arguments):
    environ = {**os.environ, "GIT_CONFIG_GLOBAL": os.devnull, "XDG_CONFIG_HOME": str(folder)}
    done = subprocess.run(["git", *arguments], cwd=folder, env=environ, capture_output=True)
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout)


NAMES = ["a", "b", "a.py", "b.log", "c d", "#e", "!f", "é", "g ", "1"]
PARTS = [*NAMES, "*", "**", "*.py", "*.log", "?", "[ab]", "[!a]", r"\#e", r"\!f", "g\\ ", "a*"]
PARTS += ["*" * 40, "*?" * 20, "?**", "[[:digit:]]", "[![:alpha:]]*", "[*]*"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("IGNORE_SEEDS", 12))))
def test_random_rules_leave_out_what_git_does(tmp_path, seed):
    rng = random.Random(seed)

    def rule():
        body = "/".join(rng.choices(PARTS, k=rng.choice([1, 1, 1, 2, 3])))
        return rng.choice(["", "", "!", "/", "!/"]) + body + rng.choice(["", "", "/", "  ", "\r"])

    def fill(folder, depth):
        write(folder, {".gitignore": "".join(f"{rule()}\n" for _ in range(rng.randrange(6)))})
        for index, name in enumerate(rng.sample(NAMES, 6)):
            if index < depth:
                fill(folder / name, depth - 1)
            else:
                (folder / name).touch()

    git(tmp_path, "init", "--template=")
    fill(tmp_path, 3)
    for folder in (tmp_path, *(p for p in tmp_path.iterdir() if p.is_dir() and p.name != ".git")):
        kept = set(git(folder, "ls-files", "-z", "-o", "--exclude-standard").split("\0")) - {""}
        if kept or folder == tmp_path:
            assert set(sent(folder)) == kept


def test_secrets_environments_and_caches_stay_at_home(tmp_path):
    wanted = {"main.py": b"1", ".env.example": b"KEY=", "env/config.py": b"2", "\udcff": b""}
    unwanted = [".env", "a/.env.local", ".envrc", ".git/HEAD", "a/.git", "a/__pycache__/m.pyc"]
    unwanted += ["py/pyvenv.cfg", "py/bin/python", "mamba/conda-meta/history", "mamba/x"]
    assert sent(write(tmp_path, wanted | dict.fromkeys(unwanted, "x"))) == wanted


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_gitignore_from_windows_counts_outside_a_repository_too(tmp_path, encoding):
    write(tmp_path, {".gitignore": "*.pt\r\ndata/\r\n".encode(encoding), "a.pt": "", "data/b": ""})
    assert set(sent(tmp_path)) == {".gitignore"}


@pytest.mark.parametrize("rules", ["*.pt\rdata/\r", "*.pt\rdata/\n", "*.pt\r", "Icon[\r]\n"])
def test_a_carriage_return_alone_ends_no_line_as_in_git(tmp_path, caplog, rules):
    git(tmp_path, "init", "--template=")
    write(tmp_path, {".gitignore": rules.encode(), "a.pt": "", "data/b": "", "Icon\r": ""})
    kept = set(git(tmp_path, "ls-files", "-z", "-o", "--exclude-standard").split("\0")) - {""}
    assert set(sent(tmp_path)) == kept
    assert ("end in carriage returns alone" in caplog.text) == ("data" in rules)


def test_a_folder_that_its_repository_ignores_is_sent_when_asked_for(tmp_path):
    write(tmp_path, {".git": None, ".gitignore": "*\n", "build/main.py": "1"})
    assert sent(tmp_path / "build") == {"main.py": b"1"}


def test_only_links_to_what_is_sent_are_kept(tmp_path, caplog):
    root = write(tmp_path / "project", {"configs/a.yaml": "1", ".env": "KEY=1"})
    write(tmp_path, {"private": "secret"})
    links = {"latest": root / "configs/a.yaml", "configs/up": "..", "again": "latest"}
    links |= {"out": "../private", "parent": "..", "keys": ".env", "loop": "loop", "broken": "no"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    kept = {"latest": "configs/a.yaml", "again": "configs/a.yaml", "configs/up": ""}
    assert sent(root) == {"configs/a.yaml": b"1", **kept}
    assert "'pipe', 'broken', 'keys', 'loop', 'out' and 1 more" in caplog.text


def test_too_many_bytes_are_refused_unread_and_the_largest_files_named(tmp_path):
    write(tmp_path, {"data/huge.bin": "", "big.bin": "", "ignored": "", ".gitignore": "ignored"})
    for name, size in {"data/huge.bin": 500 << 30, "big.bin": 3 << 20, "ignored": 1 << 40}.items():
        os.truncate(tmp_path / name, size)
    named = r"limit is 1.00 GiB. .*'data/huge.bin' \(500 GiB\), 'big.bin' \(3.00 MiB\), '.gitig"
    with pytest.raises(om.errors.ResourceExhaustedError, match=named):
        om.local_cluster(working_dir=tmp_path)


def test_too_many_files_are_refused_and_the_fullest_folder_named(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROJECT_FILES", 20)
    write(tmp_path, {f"images/{index}": "" for index in range(30)})
    with pytest.raises(om.errors.ResourceExhaustedError, match="so far are 'images'"):
        sent(tmp_path)


def test_later_edits_do_not_change_a_snapshot(tmp_path):
    content = random.Random(0).randbytes(3_000_000)
    source = ProjectSource(write(tmp_path, {"a": content, "b": content, "c": "small"}))
    write(tmp_path, {"a": "edited"})
    a, b, c = (entry.digest for entry in source.manifest.working_dir.entries)
    assert a == b and b"".join(source.snapshot.read([c, a])) == b"small" + content
    source.snapshot.close()


def test_a_bar_shows_only_for_slow_work(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "SLOW_SECONDS", 3600)
    sent(write(tmp_path, {"a": "1", "b": "2"}))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "SLOW_SECONDS", -1)
    sent(tmp_path)
    assert "Reading the project: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"working_dir": "/no/such/folder"}, om.errors.NotFoundError, "no folder /no/such/folder"),
        ({"working_dir": __file__}, om.errors.InvalidArgumentError, "is a file"),
        ({"working_dir": ""}, ValueError, "is empty"),
        ({"working_dir": 3}, TypeError, "not int"),
        ({"env": ["KEY=hunter2"]}, TypeError, "must be a dict"),
        ({"env": {"KEY": b"hunter2"}}, TypeError, "KEY in `env` must be a str"),
        ({"env": {"KEY=hunter2": ""}}, ValueError, "holds '='"),
        ({"env": {"KEY": "hunter2\0"}}, ValueError, "no NUL"),
        ({"env": {"KEY": "hunter2" * 20_000}}, ValueError, "100,000 bytes"),
        ({"pip": "numpy"}, om.errors.NotFoundError, "or a list"),
        ({"pip": {"numpy": "2"}}, TypeError, "not dict"),
        ({"pip": [3]}, TypeError, "not int"),
        ({"pip": ["./no.whl"]}, om.errors.NotFoundError, "no such file"),
        ({"pip": ["-r no.txt"]}, om.errors.NotFoundError, "no.txt"),
        ({"pip": ["--find-links"]}, om.errors.InvalidArgumentError, "needs a value"),
        ({"pip": ["--pre numpy"]}, om.errors.InvalidArgumentError, "an item of its own"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, kind, words, monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", None)
    for start in (om.local_cluster, om.docker_cluster):
        with pytest.raises(kind, match=words) as refusal:
            start(**arguments)
        assert "hunter2" not in str(refusal.value)
