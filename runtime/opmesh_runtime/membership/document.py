"""Reads JSON or YAML as people type it, without letting a repeated key win silently."""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Iterable
from typing import Any

import yaml

from opmesh_runtime.base.limits import MAX_CLUSTER_FILE_DEPTH, MAX_CLUSTER_FILE_VALUES

_NULLS = ("", "~", "null", "Null", "NULL")
_TOO_DEEP = "It is nested too deeply to describe a cluster."
_SLASH_COMMENT = re.compile(r"(?<!\S)//")

# YAML would take [::1] for a list. No list of addresses looks like that, so it is safe to quote.
_BARE_IPV6 = re.compile(
    r"""
    "[^"\n]*" | '[^'\n]*' | \#.*
    | (?<![^\s,\[{]) (?P<address>
        (?:grpc://)? \[ [0-9a-f]{0,4} (?::[0-9a-f.]{0,15}){2,8} (?:%[\w.-]+)? \] [^\s,\]}"\\]*
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)


def _load_document(data: bytes | str) -> Any:
    """Gives dicts and lists of plain values, or None for an empty text. Raises ValueError.

    YAML's scalars stay strings: left to itself, it reads 10:22 as 622, 010 as 8 and `no` as False.
    """
    if isinstance(data, bytes):
        # Only a comment can rightly hold anything but ASCII.
        data = data.decode(json.detect_encoding(data), errors="replace")
    text = data.lstrip("\ufeff").replace("\xa0", " ")
    try:
        try:
            return json.loads(text, object_pairs_hook=_mapping)
        except json.JSONDecodeError as not_json:
            return _load_yaml(text, not_json)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _load_yaml(text: str, not_json: json.JSONDecodeError) -> Any:
    text = _SLASH_COMMENT.sub("#", text)
    in_braces = text.lstrip().startswith("{")
    lines = []
    for number, line in enumerate(text.splitlines(), 1):
        content = line.lstrip()
        if "\t" in line.removesuffix(content) and content[:1] not in "#" and not in_braces:
            raise ValueError(f"Line {number} is indented with a tab. YAML needs spaces.")
        lines.append(_BARE_IPV6.sub(_quote, line.replace("\t", " ")))
    try:
        root = yaml.compose("\n".join(lines), Loader=yaml.BaseLoader)
    # Its scanner passes escapes such as \UFFFFFFFF to chr(), and numbers to int(), unchecked.
    except (yaml.YAMLError, OverflowError, ValueError) as not_yaml:
        if in_braces:
            raise ValueError(f"It is not valid JSON: {not_json}.") from None
        raise ValueError(f"It is neither JSON nor YAML: {_describe(not_yaml)}.") from None
    return None if root is None else _YamlBuilder().build(root, 0)


def _quote(match: re.Match[str]) -> str:
    return f'"{match[0]}"' if match["address"] else match[0]


def _describe(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark is not None:
        problem = ", ".join(filter(None, (error.context, error.problem)))
        return f"{problem}, on line {error.problem_mark.line + 1}"
    if not isinstance(error, yaml.YAMLError):
        return "an escape or a number in it is out of range"
    return str(error).splitlines()[0]


def _mapping(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key.strip() in mapping:
            raise ValueError(f"The key {reprlib.repr(key)} is given twice. Keep one of them.")
        mapping[key.strip()] = value
    return mapping


class _YamlBuilder:
    """Turns YAML's nodes into plain values. It constructs no objects, whatever their tags say."""

    def __init__(self) -> None:
        self._values = 0

    def build(self, node: yaml.Node, depth: int) -> Any:
        self._values += 1
        if self._values > MAX_CLUSTER_FILE_VALUES:
            raise ValueError(
                f"With its aliases expanded, it has over {MAX_CLUSTER_FILE_VALUES:,} values."
            )
        if depth > MAX_CLUSTER_FILE_DEPTH:
            raise ValueError(_TOO_DEEP)
        if isinstance(node, yaml.ScalarNode):
            return None if node.style is None and node.value in _NULLS else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError(f"The key on line {key.start_mark.line + 1} is not a name.")
        return _mapping((key.value, self.build(value, depth + 1)) for key, value in node.value)
