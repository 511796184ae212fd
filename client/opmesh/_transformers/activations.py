"""Keeps a step from computing with what an earlier one has stored of one replica's rows."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from opmesh._training.replica.rollback import version_of
from opmesh._training.replica.tensor_bytes import checksum
from opmesh._transformers.changes import Change
from opmesh._transformers.comparing import leaves_of
from opmesh._transformers.inventory import attributes
from opmesh._transformers.users_code import is_users, names_in
from opmesh._transformers.watching import TensorWatch
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.compat.modules import own_buffers

#: A holder's index, and the name of one of its attributes.
Slot = tuple[int, str]

# The client's tensors that are one replica's, each with its attribute's name and its version then.
# They outlast the replicas' copies, and a Trainer. Whoever uses a tensor's model owns its entry.
_adopted: Any = WeakIdKeyDictionary()


class Outline(NamedTuple):
    """Of a tensor that installed code has stored. A cache depends on the rows' number alone."""

    shape: tuple[int, ...]
    checksum: int
    #: That of its first vector, which in a cache is the same for any number of rows.
    first: int | None
    has_graph: bool

    def differs(self, other: Outline) -> bool:
        if self.shape == other.shape or self.has_graph:
            return self.checksum != other.checksum
        return self.shape[-1:] == other.shape[-1:] and self.first != other.first


class Authorship:
    """Tells the attributes that the user's code sets from those that installed code keeps."""

    def __init__(self, code: Sequence[Any]) -> None:
        """`code` has the user's functions."""
        self._code = [each.__code__ for each in code if isinstance(each, FunctionType)]

    def outlines(self, holder: Any, name: str, change: Change) -> list[Outline] | None:
        """Of the tensors that may be activations. None if the attribute is the user's own."""
        kind: type = type(holder)
        if is_users(kind):
            return None
        if named := name in self._named:
            initial, later = _assigned_by(kind)
            if name not in later and (name in self._assigned or name not in initial):
                return None
        # By itself, installed code may overwrite a workspace, or compare a mask with the last one.
        elif change.in_place and isinstance(change.value, Tensor):
            return []
        tensors = (each for each in leaves_of(change.value) if type(each) is Tensor)
        return [_outline(each) for each in tensors if named or each.is_floating_point()]

    @functools.cached_property
    def _named(self) -> set[str]:
        return set().union(*map(names_in, self._code))

    @functools.cached_property
    def _assigned(self) -> set[str]:
        return set().union(*map(_assigned_in, self._code))


def differ(replicas: Sequence[list[Outline]]) -> bool:
    """Whether those tensors have come from each replica's own rows."""
    columns = map(set, zip(*replicas, strict=False))
    return any(a.differs(b) for each in columns for a, b in itertools.combinations(each, 2))


def note_adopted(holder: Any, name: str) -> None:
    """In the client, whose attribute has just been given the first replica's tensors."""
    for leaf in leaves_of(attributes(holder).get(name)):
        if type(leaf) is Tensor:
            _adopted[leaf] = name, version_of(leaf)


def adopted_in(holders: Sequence[Any]) -> set[Slot]:
    """The attributes that still have those tensors, as they came."""
    names = {name for name, _ in list(_adopted.values())}
    return {
        (index, name)
        for index, holder in enumerate(holders)
        for name in names & attributes(holder).keys()
        for leaf in leaves_of(attributes(holder)[name])
        if type(leaf) is Tensor and _adopted.get(leaf) == (name, version_of(leaf))
    }


def unread(
    holders: Sequence[Any], partial: Collection[Slot]
) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes scopes that refuse to compute from the tensors which are in those attributes now."""
    lasting = _lasting(holders, set(partial)) if partial else set()
    stored = {
        id(leaf): (leaf, f"{type(holders[index]).__name__}.{name}")
        for index, name in partial
        for leaf in leaves_of(attributes(holders[index]).get(name))
        if type(leaf) is Tensor and id(leaf) not in lasting
    }

    def refuse(tensor: Tensor) -> None:
        raise InvalidArgumentError(
            f"A step has used {stored[id(tensor)][1]}, which an earlier step made from one "
            "worker's rows. Make it from the whole batch, with "
            'om.replica_context().all_reduce(x, op="mean") or all_gather(x).'
        )

    @contextlib.contextmanager
    def scope() -> Iterator[None]:
        watch = TensorWatch(refuse, lambda: False, lambda tensor: stored.pop(id(tensor)))
        with contextlib.ExitStack() as watched:
            for tensor, _ in stored.values():
                watch.watch(tensor)
                watched.callback(watch.release, tensor)
            yield

    return scope


def _lasting(holders: Sequence[Any], partial: Collection[Slot]) -> set[int]:
    """The ids of buffers and other constants, which a step may store beside its activations."""
    found: set[int] = set()
    for index, holder in enumerate(holders):
        held = attributes(holder).items()
        found |= {id(v) for name, v in held if type(v) is Tensor and (index, name) not in partial}
        if isinstance(holder, nn.Module):
            found.update(map(id, own_buffers(holder).values()))
    return found


def _outline(tensor: Tensor) -> Outline:
    has_rows = tensor.ndim > 1 and tensor.numel() and not tensor.is_sparse
    first = checksum(tensor.detach()[(0,) * (tensor.ndim - 1)]) if has_rows else None
    return Outline(tuple(tensor.shape), checksum(tensor), first, tensor.requires_grad)


@functools.lru_cache(maxsize=1024)
def _assigned_by(kind: Any) -> tuple[set[str], set[str]]:
    """The attributes that a class's `__init__` assigns, and those that its other methods do."""
    initial, later = set[str](), set[str]()
    for name, member in (item for cls in kind.__mro__ for item in vars(cls).items()):
        while isinstance(member, FunctionType):
            (initial if name == "__init__" else later).update(_assigned_in(member.__code__))
            member = vars(member).get("__wrapped__")
    return initial, later


@functools.lru_cache(maxsize=4096)
def _assigned_in(code: CodeType) -> set[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}
    return names.union(*(_assigned_in(c) for c in code.co_consts if isinstance(c, CodeType)))
