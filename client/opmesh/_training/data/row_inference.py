"""Finds how many rows a batch has, and which of its parts hold them.

A list may hold one entry for each example, as a detection model's images do, or fields that each
have all the rows, as `[inputs, labels]` does. Each possible number of rows is tried against the
whole batch. If several interpretations fit, the loader and its earlier batches decide, if they can.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from opmesh._training.protocol import structure
from opmesh._training.protocol.structure import ROOT

# The roles of a list. One that every replica gets whole has its length for a role.
_EXAMPLES, _FIELDS = "examples", "fields"
_SPLIT = "give `distribute` a `split=` function of (batch, n)"
_LISTED = 8


@dataclasses.dataclass(frozen=True)
class LoaderHints:
    """What is known of a batch from outside it."""

    #: How many examples the loader puts in a batch, the likeliest first.
    sizes: tuple[int, ...] = ()
    #: PyTorch's `default_collate` made it, which keeps only strings in a list of examples.
    collated: bool = False
    #: PyTorch's `default_convert` made it, which turns a tuple of fields into a list.
    converted: bool = False
    #: What the lists of earlier batches were, by path. `infer_rows` adds to it.
    roles: dict[str, str | int] = dataclasses.field(default_factory=dict)


class BatchLayout(NamedTuple):
    """Where a batch has its rows."""

    #: None if it has none, or cannot be cut.
    rows: int | None = None
    #: The paths of the arrays and lists that have an entry for each row.
    columns: frozenset[str] = frozenset()
    #: Why it cannot be cut, if it cannot.
    error: str = ""
    #: A number in proportion to its rows, which may be known even so.
    weight: int | None = None


class _BatchNode:
    """One container or leaf of a batch."""

    def __init__(self, value: Any, path: str) -> None:
        self.value, self.path = value, path
        self.is_array = structure.is_array(value) or isinstance(value, PackedSequence)
        self.is_list = structure.is_list(value)
        items = None if self.is_array else structure.children(value)
        self.is_leaf = items is None
        self.children = [_BatchNode(item, path + step) for step, item in items or ()]
        self.has_arrays: bool = self.is_array or any(each.has_arrays for each in self.children)
        self.size = len(value) if self.is_list else 0
        if isinstance(value, PackedSequence):
            self.size = int(value.batch_sizes[0]) if len(value.batch_sizes) else 0
        elif self.is_array:
            self.size = value.shape[0]

    def walk(self) -> Iterator[_BatchNode]:
        yield self
        for child in self.children:
            yield from child.walk()

    @functools.cached_property
    def flat(self) -> bool:
        """Whether it is a list with nothing in it that could have rows."""
        return self.is_list and not any(
            each.is_array or each.is_list or not each.is_leaf for each in self.children
        )

    @functools.cached_property
    def alike(self) -> bool:
        """Whether its entries are of one kind, as examples are."""
        return len({each.form for each in self.children} - {None}) <= 1

    @functools.cached_property
    def form(self) -> object:
        """None for a missing or empty entry, which is like any other."""
        value = self.value
        if value is None or ((self.is_list or self.is_array) and not self.size):
            return None
        if structure.is_array(value):
            return value.ndim, value.dtype, getattr(value, "layout", None)
        if self.is_list:
            entries = map(type, value) if self.is_leaf else (each.form for each in self.children)
            return frozenset(entries) - {None}
        return type(value)

    @functools.cached_property
    def images(self) -> list[tuple[int, ...]]:
        """Its entries' shapes, if each could be an image with its channels first."""
        shapes = [tuple(getattr(each.value, "shape", ())) for each in self.children]
        return shapes if all(len(shape) == 3 and shape[0] in (1, 3) for shape in shapes) else []


@dataclasses.dataclass
class _Interpretation:
    """One way to read a batch, for one number of rows."""

    rows: int
    columns: list[_BatchNode] = dataclasses.field(default_factory=list)
    #: Lists of fields that have the rows.
    fields: list[_BatchNode] = dataclasses.field(default_factory=list)
    #: Lists and unknown objects that every replica would get whole.
    whole: list[_BatchNode] = dataclasses.field(default_factory=list)
    #: Those of the columns that fit as fields too.
    doubtful: list[_BatchNode] = dataclasses.field(default_factory=list)

    def roles(self) -> list[tuple[_BatchNode, str]]:
        examples = [(node, _EXAMPLES) for node in self.columns if node.is_list]
        return examples + [(node, _FIELDS) for node in self.fields]

    def uncut_lists(self) -> int:
        return sum(node.is_list for node in self.whole)


def infer_rows(batch: Any, hints: LoaderHints) -> BatchLayout:
    root = _BatchNode(batch, ROOT)
    tried = filter(None, (_interpret(root, rows, hints) for rows in sorted(_sizes(root))))
    options = [option for option in tried if _is_plausible(option, root)]
    if not options:
        return _without_rows(root)
    for test in _tie_breakers(options, hints):
        if len(options) > 1:
            options = list(filter(test, options)) or options
    option, *others = options
    if others:
        node = next(n for r in options for n, _ in r.roles() if not n.flat and n.alike)
        # Only the count that is the rows can differ from one batch to the next.
        return BatchLayout(error=_ambiguous(node), weight=math.prod(each.rows for each in options))
    if error := _error(option, hints):
        return BatchLayout(error=error, weight=option.rows)
    if option.rows > 1:
        hints.roles.update({node.path: role for node, role in option.roles()})
        hints.roles.update({node.path: node.size for node in option.whole})
    columns = frozenset(node.path for node in option.columns)
    return BatchLayout(option.rows, columns, weight=option.rows)


def _sizes(node: _BatchNode) -> set[int]:
    """The numbers of rows that are worth a try."""
    own = {node.size} if node.is_array or node.size else set()
    if node.is_list and node.alike:
        return own | next(filter(None, map(_sizes, node.children)), set())
    return own.union(*map(_sizes, node.children))


def _interpret(node: _BatchNode, rows: int, hints: LoaderHints) -> _Interpretation | None:
    """Reads the node as having that many rows. None if one of its arrays has another number."""
    if node.is_array:
        return _Interpretation(rows, [node]) if node.size == rows else None
    if node.is_leaf and not node.size:
        return _Interpretation(rows, whole=[node] if structure.is_opaque(node.value) else [])
    fields: _Interpretation | None = _Interpretation(rows, whole=[node] if node.flat else [])
    for child in node.children:
        if fields is None or (part := _interpret(child, rows, hints)) is None:
            fields = None
            break
        fields.columns += part.columns
        fields.fields += part.fields
        fields.whole += part.whole
        fields.doubtful += part.doubtful
    if not node.is_list:
        return fields
    if fields and not node.flat:
        ragged = node.alike and not node.has_arrays and fields.uncut_lists()
        if fields.columns and not (ragged and node.path != ROOT):
            fields.fields.append(node)
        else:
            fields = _Interpretation(
                rows, whole=[node, *(n for n in fields.whole if not n.is_list)]
            )
    if node.size != rows or not _may_be_examples(node, hints):
        return fields
    examples = _Interpretation(rows, [node])
    if fields is None or not fields.columns or (node.alike and fields.uncut_lists()):
        return examples
    role = hints.roles.get(node.path) or _usual_role(node, hints, tied=True)
    if role is None:
        examples.doubtful.append(node)
    return fields if role == _FIELDS else examples


def _may_be_examples(node: _BatchNode, hints: LoaderHints) -> bool:
    if hints.roles.get(node.path) == node.size or (hints.collated and not node.flat):
        return False
    is_tuple = isinstance(node.value, tuple)
    if node.path != ROOT:
        return node.alike or not (is_tuple and node.has_arrays)
    if node.flat:
        return not (is_tuple and any(torch.is_tensor(each.value) for each in node.children))
    if is_tuple:
        suspect = node.size in hints.sizes or (node.size > 3 and bool(node.images))
        return node.alike and suspect
    return node.alike


def _usual_role(node: _BatchNode, hints: LoaderHints, tied: bool = False) -> str | None:
    """The likelier role of a list that fits both. If `tied`, both give the same number of rows."""
    entries, at_root = node.children, node.path == ROOT
    if node.flat:
        return _EXAMPLES
    if not node.alike or not _may_be_examples(node, hints):
        return _FIELDS
    if not node.has_arrays:
        if not any(entry.is_list for entry in entries):
            return _EXAMPLES
        if not at_root:  # `default_collate` makes a list of tuples of a list of strings.
            texts = all(type(e.value) is tuple and e.form == frozenset({str}) for e in entries)
            return None if texts and type(node.value) is list else _EXAMPLES
    elif node.images:
        _, heights, widths = map(set, zip(*node.images, strict=True))
        return _EXAMPLES if len(heights) > 1 and len(widths) > 1 else None
    elif hints.converted:
        return _FIELDS
    pair = node.size <= 2 and all(e.is_array or (e.is_list and e.alike) for e in entries)
    return _FIELDS if pair and (at_root or not tied) else None


def _is_plausible(option: _Interpretation, root: _BatchNode) -> bool:
    """A list of unlike arrays is no evidence of rows, and nor is one list among several."""
    sure = any(node.is_array or node.alike or not node.has_arrays for node in option.columns)
    return sure and (root.has_arrays or not option.uncut_lists())


def _tie_breakers(
    options: list[_Interpretation], hints: LoaderHints
) -> Iterator[Callable[[_Interpretation], bool]]:
    """The tests that tell interpretations apart, the surest first."""

    def usual(node: _BatchNode, role: str) -> bool:
        return _usual_role(node, hints) in (None, role)

    yield lambda each: all(hints.roles.get(n.path, role) == role for n, role in each.roles())
    for size in hints.sizes:
        yield lambda each, size=size: each.rows == size  # type: ignore[misc]
    yield lambda each: each.uncut_lists() == min(other.uncut_lists() for other in options)
    yield lambda each: all(usual(node, role) for node, role in each.roles())


def _error(option: _Interpretation, hints: LoaderHints) -> str:
    sure = [node for node in option.columns if node not in option.doubtful]
    # A loader that keeps some examples apart, or stacks none, keeps the doubtful ones apart too.
    apart = any(node.is_list and node.has_arrays for node in sure)
    several = sure or len({node.form for node in option.doubtful}) > 1
    unstacked = several and not any(node.is_array for node in sure)
    if option.doubtful and option.rows > 1 and not (apart or unstacked):
        return _ambiguous(option.doubtful[0])
    for node in option.whole:
        if not node.is_list and (
            _arrays_in(node.value)
            or (node.path not in hints.roles and option.rows > 1 and _has(node.value, option.rows))
        ):
            return (
                f"{node.path} is a {type(node.value).__name__}, which may hold rows that opmesh "
                f"cannot cut. Make it a dataclass or a dict, or {_SPLIT}. If it is the same for "
                "every batch, pass it to `run` beside the batch."
            )
    return ""


def _without_rows(root: _BatchNode) -> BatchLayout:
    nodes = list(root.walk())
    sized = [node for node in nodes if node.is_array or (node.flat and node.size and node.is_leaf)]
    if sized := [node for node in sized if node.is_array] or sized:
        listed = ", ".join(f"{node.path} has {node.size}" for node in sized[:_LISTED])
        error = (
            f"The parts of a batch disagree on its number of rows: {listed}. Put the rows on "
            f"axis 0 of each, or {_SPLIT}."
        )
        return BatchLayout(error=error, weight=_shared_size([node.value for node in sized]))
    for node in nodes:
        if node.is_leaf and structure.is_opaque(value := node.value):
            error = (
                f"A batch that is a {type(value).__name__} has no rows that opmesh can find. Use "
                f"tensors in sequences, mappings or dataclasses, or {_SPLIT}."
            )
            size = len(value) if isinstance(value, Sized) else None
            return BatchLayout(error=error, weight=_shared_size(_arrays_in(value)) or size)
    return BatchLayout()


def _shared_size(values: list[Any]) -> int | None:
    """That of axis 0, or else the only one that all the arrays have."""
    shapes = [value.shape for value in values if structure.is_array(value)]
    if len(sizes := {shape[0] for shape in shapes}) > 1:
        sizes = set.intersection(*map(set, shapes))
    return sizes.pop() if len(sizes) == 1 else None


def _arrays_in(value: Any) -> list[Any]:
    """A deep copy visits all that an object holds, whatever its class."""
    copied: dict[int, Any] = {}
    copy.deepcopy(value, copied)
    return list(filter(structure.is_array, copied.values()))


def _has(value: Any, rows: int) -> bool:
    """Whether it or a public attribute can be indexed, and has that many entries."""
    attributes = getattr(value, "__dict__", {})
    for each in (value, *(item for name, item in attributes.items() if name[:1] != "_")):
        if hasattr(type(each), "__getitem__") and not isinstance(each, str | bytes | Mapping):
            with contextlib.suppress(TypeError):
                if len(each) == rows:
                    return True
    return False


def _ambiguous(node: _BatchNode) -> str:
    return (
        f"{node.path} has {node.size} entries that are alike, so opmesh cannot tell whether each "
        "is one example, or a field that has all the examples. Stack the examples, or put the "
        f"fields in a dict, or {_SPLIT}."
    )
