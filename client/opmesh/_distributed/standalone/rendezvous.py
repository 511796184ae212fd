"""How ranks find each other through PyTorch's store, and get their first sockets.

The store may hold the keys of an earlier attempt, or of an earlier `init_process_group`. So the
first rank makes up a name for the job, and every other key is under that name.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_type_hints

import torch.distributed as dist

from opmesh._distributed.standalone.waiting import Wait
from opmesh_runtime.base.collective_errors import who_said_what
from opmesh_runtime.base.errors import (
    FailedPreconditionError,
    OpmeshError,
    UnauthenticatedError,
    UnavailableError,
)
from opmesh_runtime.base.promise import WAIT_SLICE
from opmesh_runtime.rpc.address import Address, is_loopback, local_ip
from opmesh_runtime.rpc.interfaces import outward_ip
from opmesh_runtime.service.flags import FlagValues
from opmesh_runtime.service.settings import credentials_for, read_token
from opmesh_runtime.tensors.shared_memory import sharing_is_on
from opmesh_runtime.transport import versions
from opmesh_runtime.transport.rank_sockets import Location, RankSockets

_CALL = "init_process_group"
_JOB = "opmesh/job"
_ADVICE = "Check that every rank has started and makes this call"
# Of the name that a job is given, and of a card's nonce.
_RANDOM_NAME = re.compile("[0-9a-f]{32}")
_UNIX_NAME = re.compile("[!-~]{0,64}")


class Meeting(NamedTuple):
    """What a rank has once all have come."""

    job: str
    sockets: RankSockets
    #: One to each other rank, for news.
    connections: dict[int, socket.socket]


class _Card(NamedTuple):
    """What a rank says of itself first."""

    nonce: str
    host: str
    shares_memory: bool
    #: All must have the same.
    settings: str


class _Failure(NamedTuple):
    """Why a rank could not dial another."""

    refused: bool
    message: str


_Record = TypeVar("_Record", _Card, Location, _Failure)


def meet(store: Any, members: Sequence[int], own: int, timeout: float) -> Meeting:
    try:
        return _Rendezvous(store, members, own, timeout).run()
    except dist.DistError as error:
        cause = str(error).partition("\n")[0].rstrip(". ")
        raise UnavailableError(
            f"{_CALL} cannot go on, because rank {own} has lost the store ({cause}). The launcher "
            "keeps that, or else rank 0, whose output may say why it has ended."
        ) from None


def innermost(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):  # type: ignore[attr-defined]
        store = store.underlying_store
    return store


class _Rendezvous:
    def __init__(self, store: Any, members: Sequence[int], own: int, timeout: float) -> None:
        self._store, self._members, self._own = store, members, own
        self._wait, self._job = Wait(own, _CALL, timeout), ""
        given = FlagValues({}, os.environ)
        self._credentials = credentials_for(read_token(given), given)

    def run(self) -> Meeting:
        credentials, own = self._credentials, self._own
        tls = "off" if credentials.tls_off else "on" if credentials.tls is None else "their own"
        token = "set" if credentials.token else "unset"
        settings = f"opmesh {versions.own_versions().opmesh}, OPMESH_TOKEN {token}, TLS {tls}"
        card = _Card(secrets.token_hex(16), _host(), sharing_is_on(), settings)
        cards = self._lead(card) if own == self._members[0] else self._follow(card)
        if any(other.settings != settings for other in cards):
            said = zip(
                (f"rank {n}" for n in self._members), (c.settings for c in cards), strict=True
            )
            self._outlast_readers()
            raise FailedPreconditionError(
                f"The ranks' settings differ: {who_said_what(said)}. Give every rank the same."
            )
        if credentials.token is None:
            credentials = dataclasses.replace(credentials, token=cards[0].nonce)
        if any(other.host != card.host for other in cards):
            ip = self._own_ip()
        else:
            ip = "" if all(other.shares_memory for other in cards) else _loopback()
        sockets = RankSockets(self._job, own, credentials, card.host * card.shares_memory, ip)
        with contextlib.ExitStack() as undo:
            undo.callback(sockets.close)
            self._set(f"location/{own}", sockets.location)
            locations = self._from_all("location", Location)
            if not all(_can_dial(sockets.location, other) for other in locations):
                raise _unreadable("location")
            sockets.locations = dict(zip(self._members, locations, strict=True))
            connections = self._connect(sockets, undo)
            undo.pop_all()
        return Meeting(self._job, sockets, connections)

    def _lead(self, card: _Card) -> list[_Card]:
        self._job = secrets.token_hex(16)
        self._set(f"card/{self._own}", card)
        self._store.set(_JOB, self._job)
        cards = self._from_all("card", _Card)
        self._set("cards", cards)
        return cards

    def _follow(self, card: _Card) -> list[_Card]:
        """It answers whichever job it finds. An earlier one's list will never have its card."""
        for _ in self._polling(lambda: self._lacking("card") or self._members[:1]):
            job = self._store.get(_JOB).decode("latin-1") if self._store.check([_JOB]) else ""
            if job != self._job and _RANDOM_NAME.fullmatch(job):
                self._job = job
                self._set(f"card/{self._own}", card)
            listed = self._get("cards") if self._job and self._has("cards") else None
            if isinstance(listed, list) and list(card) in listed:
                break
        cards = [_read(each, _Card, "cards") for each in listed or ()]
        if len(cards) != len(self._members) or not _RANDOM_NAME.fullmatch(cards[0].nonce):
            raise _unreadable("cards")
        return cards

    def _connect(
        self, sockets: RankSockets, undo: contextlib.ExitStack
    ) -> dict[int, socket.socket]:
        wanted = {n: sockets.connect("news", n) for n in self._members if n != self._own}
        for each in wanted.values():
            undo.callback(lambda each=each: each.value and each.value.close())  # type: ignore[misc]
        for _ in self._polling(lambda: [n for n, each in wanted.items() if not each.done]):
            # A rank that has been dialled in vain knows nothing of it, so it is told.
            for error in (each.error for each in wanted.values() if each.error is not None):
                if not self._has("failure"):
                    self._set("failure", [isinstance(error, UnauthenticatedError), error.message])
            if all(each.value is not None for each in wanted.values()):
                break
            if self._has("failure"):
                raise self._failure()
        return {rank: each.result() for rank, each in wanted.items()}

    def _failure(self) -> OpmeshError:
        refused, message = _read(self._get("failure"), _Failure, "failure")
        self._outlast_readers()
        kind = UnauthenticatedError if refused else UnavailableError
        return kind(f"{_CALL} cannot go on, because {message}.")

    def _outlast_readers(self) -> None:
        """The first rank may keep the store, from which the others have yet to learn the cause."""
        with contextlib.suppress(dist.DistError):
            self._set(f"told/{self._own}", True)
            deadline = time.monotonic() + 5 * (self._own == self._members[0])
            while time.monotonic() < deadline and self._lacking("told"):
                time.sleep(WAIT_SLICE)

    def _own_ip(self) -> str:
        """The one that leads to the store, which the other hosts reach too."""
        store = innermost(self._store)
        if isinstance(store, dist.TCPStore):  # type: ignore[attr-defined]
            with contextlib.suppress(OSError):
                ip = local_ip(Address(store.host, store.port), own=False, prefer_ipv6=False)
                if not is_loopback(ip):
                    return ip
        return outward_ip(allow_ipv6=True)

    def _from_all(self, kind: str, shape: type[_Record]) -> list[_Record]:
        keys = [f"{kind}/{rank}" for rank in self._members]
        for _ in self._polling(lambda: self._lacking(kind)):
            if self._has(*keys):
                break
        return [_read(self._get(key), shape, key) for key in keys]

    def _polling(self, absent: Callable[[], Sequence[int]]) -> Iterator[None]:
        """The store's own waits ignore Ctrl-C, and log their timeouts."""

        def when_asked() -> Iterator[int]:
            yield from absent()

        pause = 0.001
        while True:
            yield
            self._wait.check(when_asked(), _ADVICE)
            time.sleep(pause := min(pause * 1.3, WAIT_SLICE))

    def _lacking(self, kind: str) -> list[int]:
        if not self._job:
            return []
        return [rank for rank in self._members if not self._has(f"{kind}/{rank}")]

    def _has(self, *keys: str) -> bool:
        return bool(self._store.check([f"opmesh/{self._job}/{key}" for key in keys]))

    def _get(self, key: str) -> Any:
        """None if it is not JSON."""
        try:
            return json.loads(self._store.get(f"opmesh/{self._job}/{key}"))
        except (ValueError, RecursionError):
            return None

    def _set(self, key: str, value: object) -> None:
        self._store.set(f"opmesh/{self._job}/{key}", json.dumps(value))


def _read(value: object, shape: type[_Record], key: str) -> _Record:
    if not isinstance(value, list) or list(map(type, value)) != [*get_type_hints(shape).values()]:
        raise _unreadable(key)
    return shape(*value)


def _can_dial(own: Location, other: Location) -> bool:
    if other.host and other.host == own.host:
        return bool(_UNIX_NAME.fullmatch(other.unix_name))
    try:
        Address.parse(other.address)
    except ValueError:
        return False
    return True


def _unreadable(key: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{_CALL} cannot read what another rank has put in the store as {key!r}. Give every rank "
        "the same version of opmesh and the same world size, and each job a store of its own."
    )


def _host() -> str:
    """The same in processes that have one loopback."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()


def _loopback() -> str:
    return local_ip(Address("localhost", 1), own=False, prefer_ipv6=False)
