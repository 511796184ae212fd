"""Which files of a folder are not sent: what git ignores, secrets, and virtual environments."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import warnings
from pathlib import Path
from typing import Any

import pathspec

from opmesh_runtime.base.errors import InvalidArgumentError

_log = logging.getLogger("opmesh")

_NEVER = frozenset((".git", "__pycache__", ".env", ".envrc"))
_ENV_TEMPLATES = (".example", ".sample", ".template", ".dist")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
# Git matches a pattern against one entry at a time, and pathspec against its parents too. So each
# path and each pattern gets a last part that no real file can have, which also tells its kind.
_FILE, _FOLDER, _EITHER = "/\0f", "/\0d", "/\0?"
_TRAILING_SPACES = re.compile(r"(?<![\\ ]) +$|(?<=\\ ) +$")
# macOS has a file whose name ends in one, so patterns such as "Icon[\r]" are meant.
_LONE_RETURN = re.compile(r"\r[^\r\n\]]")
_WILDCARDS = re.compile(r"\\.|\[[^]]+\]|[*?]{2,}")
# Git knows these in brackets, and pathspec does not.
_CLASSES = {
    "[:alnum:]": "0-9A-Za-z",
    "[:alpha:]": "A-Za-z",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "0-9A-Fa-f",
}
_CLASS_IN_BRACKETS = re.compile(r"(\[[^][]*)(\[:[a-z]+:\])")


class IgnoreRules:
    """The .gitignore files that apply in one folder, outermost first. It never changes."""

    def __init__(self, specs: tuple[tuple[str, pathspec.GitIgnoreSpec], ...] = ()) -> None:
        self._specs = specs

    @staticmethod
    def above(root: Path) -> IgnoreRules:
        """Those of the repository around `root`. A folder that it ignores was asked for by name."""
        top = next((path for path in (root, *root.parents) if (path / ".git").exists()), None)
        if top is None:
            return IgnoreRules()
        rules, folder = IgnoreRules().within(top, ".git/info/exclude"), top
        for name in root.relative_to(top).parts:
            rules, folder = rules.within(folder), folder / name
            if rules._ignores(str(folder), _FOLDER):
                return IgnoreRules()
        return rules

    def within(self, folder: Path, file: str = ".gitignore") -> IgnoreRules:
        """These rules, and those of a folder's own file."""
        if not (folder / file).is_file():
            return self
        data = (folder / file).read_bytes()
        try:
            text = data.decode(json.detect_encoding(data), "surrogateescape")
        except UnicodeDecodeError as error:
            raise InvalidArgumentError(
                f"{folder / file} begins as {error.encoding} text, but does not go on so. Save it "
                "as UTF-8."
            ) from None
        if "\n" not in text.strip() and _LONE_RETURN.search(text):
            _log.warning(
                "The lines of %s end in carriage returns alone, so git and opmesh read it as one "
                "line, and what it names is sent. Save it with line feeds.",
                folder / file,
            )
        patterns: list[Any] = []
        for line in re.split(r"\r?\n", _bytewise(text) + "\n"):
            # Git skips a bad pattern too.
            with (
                contextlib.suppress(ValueError, re.error),
                warnings.catch_warnings(action="ignore"),
            ):
                patterns += pathspec.GitIgnoreSpec.from_lines([_for_one_entry(line)]).patterns
        spec = pathspec.GitIgnoreSpec(patterns)
        return IgnoreRules((*self._specs, (os.path.join(folder, ""), spec)))

    def leaves_out(self, entry: os.DirEntry[str]) -> bool:
        name = entry.name
        if name in _NEVER or (name.startswith(".env.") and not name.endswith(_ENV_TEMPLATES)):
            return True
        if self._ignores(entry.path, _FOLDER if entry.is_dir(follow_symlinks=False) else _FILE):
            return True
        return os.path.isdir(entry) and any(
            os.path.exists(os.path.join(entry, mark)) for mark in _ENVIRONMENT_MARKS
        )

    def _ignores(self, path: str, kind: str) -> bool:
        for base, spec in reversed(self._specs):
            if (
                ignored := spec.check_file(_bytewise(path.removeprefix(base)) + kind).include
            ) is not None:
                return ignored
        return False


def _bytewise(text: str) -> str:
    """To git, a wildcard stands for bytes and not for characters."""
    return text.encode(errors="surrogateescape").decode("latin-1")


def _for_one_entry(line: str) -> str:
    line = _TRAILING_SPACES.sub("", line)
    negation, pattern = ("!", line[1:]) if line.startswith("!") else ("", line)
    kind, pattern = _FOLDER if pattern.endswith("/") else _EITHER, pattern.removesuffix("/")
    if not pattern or line.startswith("#"):
        return ""
    while (plainer := _CLASS_IN_BRACKETS.sub(_spell_out, pattern)) != pattern:
        pattern = plainer
    pattern = "/".join(map(_with_few_stars, pattern.split("/")))
    if "/" not in pattern:
        pattern = f"**/{pattern}"
    if pattern.endswith("/**"):
        pattern += "/*"
    return negation + pattern + kind


def _spell_out(found: re.Match[str]) -> str:
    return found[1] + _CLASSES.get(found[2], found[2])


def _with_few_stars(part: str) -> str:
    """It means the same. With a row of stars, pathspec would try every way to divide a name."""

    def shortened(found: re.Match[str]) -> str:
        text = found[0]
        return text if text[0] in "\\[" else text.replace("*", "") + "*" * ("*" in text)

    return part[:2] if set(part) == {"*"} else _WILDCARDS.sub(shortened, part)
