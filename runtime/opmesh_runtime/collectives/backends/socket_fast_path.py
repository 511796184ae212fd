"""The fast path between a few hosts, which agree on a small instance and swap its data in one hop.

It goes in rounds. In each, every process sends all the others either an *offer*, with the
instance's signature and its data, or a *refusal*. The round is matched if all have offered the
same, and otherwise nothing has happened, and the leader decides. So all come to the same outcome.

An offer cannot be taken back, since another process may have used it. One that has waited long
enough *retracts* it instead. That has those who have yet to offer refuse, which a thread does for
a process that is busy elsewhere.
"""

from __future__ import annotations

import os
import select
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opmesh_runtime.base import threads
from opmesh_runtime.base.promise import WAIT_SLICE, Promise, current_token
from opmesh_runtime.collectives.backends.mesh import WOULD_BLOCK
from opmesh_runtime.collectives.control.backend import (
    FAST_PATH_BYTES,
    PEER_TIMEOUT,
    FastPathMember,
    TransportError,
)
from opmesh_runtime.tensors.raw import memory_of
from opmesh_runtime.transport.rank_sockets import hang_up

# A message is its kind, then for an offer whether it is the source's, and the sizes of its
# signature and its data, which follow.
_HEADER = struct.Struct("!BBHI")
_OFFER, _REFUSAL, _RETRACTION, _AT_THE_LEADER, _BACK, _LEAVING = range(6)
_LONGEST_SIGNATURE = 1024
_READ_BYTES = 64 << 10
# Waking a sleeping process takes longer than most waits for one that is running.
_SPIN_SECONDS = 0.0003
# The thread looks no more often, so that it costs nothing while instances follow each other.
_LOOK_SECONDS = 0.025
# How long it stays once it is closed, for the others to read all that it has sent.
_LINGER_SECONDS = 1.0


@dataclass(slots=True)
class Vote:
    """A process's offer in one round. A refusal has no signature."""

    signature: bytes = b""
    is_source: bool = False
    data: bytearray | None = None
    retracted: bool = False


class VoteStream:
    """What one other process has said. It takes bytes, and does no I/O."""

    def __init__(self) -> None:
        #: Its votes in the present round and in later ones.
        self.votes: deque[Vote] = deque()
        #: How many rounds have been settled without its vote.
        self.behind = 0
        #: Whether it has an instance at the leader, and whether it will never offer again.
        self.at_the_leader = self.left = False
        self._unparsed = bytearray()

    def feed(self, data: bytes) -> None:
        """Raises ValueError for what no process would send."""
        unparsed = self._unparsed
        unparsed += data
        while len(unparsed) >= _HEADER.size:
            kind, is_source, signature_size, data_size = _HEADER.unpack_from(unparsed)
            if (
                kind > _LEAVING
                or data_size > FAST_PATH_BYTES
                or (kind == _OFFER) != bool(signature_size)
            ):
                raise ValueError("a message is malformed")
            middle = _HEADER.size + signature_size
            if len(unparsed) < (end := middle + data_size):
                return
            if kind > _REFUSAL:
                self._note(kind)
            elif self.behind:
                self.behind -= 1
            else:
                signature = bytes(unparsed[_HEADER.size : middle])
                self.votes.append(Vote(signature, bool(is_source), unparsed[middle:end]))
            del unparsed[:end]

    def has_given_up(self) -> bool:
        """Whether it has refused the present round, retracted its offer, or gone on to the next."""
        votes = self.votes
        return bool(votes) and (len(votes) > 1 or votes[0].retracted or not votes[0].signature)

    def next_round(self) -> Vote | None:
        if self.votes:
            return self.votes.popleft()
        self.behind += 1
        return None

    def _note(self, kind: int) -> None:
        if kind == _RETRACTION:
            if self.votes:
                self.votes[-1].retracted = True
        elif kind == _LEAVING:
            self.left = True
        else:
            self.at_the_leader = kind == _AT_THE_LEADER


class _Peer(VoteStream):
    def __init__(self, rank: int, connection: socket.socket) -> None:
        super().__init__()
        self.rank, self.connection = rank, connection
        self.unsent: deque[memoryview] = deque()
        #: Whether its socket has ended.
        self.gone = False
        self._writing = False

    def read(self) -> None:
        try:
            while data := self.connection.recv(_READ_BYTES):
                self.feed(data)
                if len(data) < _READ_BYTES and type(self.connection) is socket.socket:
                    return  # Only TLS can hold more.
        except WOULD_BLOCK:
            return
        except (OSError, ValueError):
            hang_up(self.connection)
        self.gone = True
        self.unsent.clear()

    def write(self) -> None:
        if self._writing:  # This is a signal's handler, and a send may not have been counted yet.
            return
        unsent = self.unsent
        try:
            self._writing = True
            while unsent:
                rest = unsent[0] = unsent[0][self.connection.send(unsent[0]) :]
                if not rest:
                    unsent.popleft()
        except WOULD_BLOCK:
            pass
        except OSError:  # Reading finds that too, after what has come.
            unsent.clear()
        finally:
            self._writing = False


class _Round:
    """This process's offer, until its outcome is known."""

    def __init__(self, vote: Vote, has_source: bool) -> None:
        self.vote, self.has_source = vote, has_source
        self.settled: Promise[None] | None = None  # Made when its member gives up.
        #: Once it is matched, every process's, by rank.
        self.votes: list[Vote] | None = None
        #: Whether a process's socket has ended before its vote, which others may have had.
        self.in_doubt = False


class SocketFastPath:
    """A `FastPath` over one socket to each other process. Nothing waits while it holds `_lock`."""

    def __init__(self, sockets: Mapping[int, socket.socket], rank: int) -> None:
        # With several others to send it to, going to the leader is faster for less.
        self._rank, self._limit = rank, FAST_PATH_BYTES // len(sockets)
        self._peers = [_Peer(*entry) for entry in sorted(sockets.items())]
        self._look = threading.Event()  # Has the thread look now.
        # Guards the peers and the fields below. Cancelling may take it inside a signal's handler.
        self._lock = threading.RLock()
        self._round: _Round | None = None
        self._attended: _Round | None = None  # That of a member that is waiting, and so reading.
        self._bypassing = 0
        self._left_at: float | None = None
        threads.spawn(self._watch, "opmesh-fast-path", may_wait=True)

    def exchange(
        self, signature: bytes, buffer: Tensor, is_source: bool | None, member: FastPathMember
    ) -> Tensor | None:
        if buffer.nbytes > self._limit or len(signature) > _LONGEST_SIGNATURE:
            return None
        this, token = (
            _Round(Vote(signature, bool(is_source)), is_source is not None),
            current_token.get(),
        )

        def give_up(_: object = None) -> None:
            """The canceller waits for the outcome, since it may go on to use the same keys."""
            with self._lock:
                if self._round is this and this.settled is None:
                    this.settled = Promise()
                    member.withdrawing(this.settled)
                    self._send_retraction()

        try:
            if not self._guarded(self._offer, this, memory_of(buffer)):
                return None
            if token is not None:
                token.add(give_up)
            self._wait(this, member.check)
        except BaseException:
            give_up()
            raise
        finally:
            if token is not None:
                token.remove(give_up)
            if self._attended is this:
                self._attended = None
                if self._round is this:
                    self._look.set()
        if this.in_doubt:
            raise TransportError("a connection broke")
        if this.votes is None:
            return None
        buffers = [buffer if v.data is None else _tensor_like(buffer, v.data) for v in this.votes]
        sources = [rank for rank, vote in enumerate(this.votes) if vote.is_source]
        return member.combine(buffers, sum(sources))

    def bypass(self, change: int) -> None:
        self._guarded(self._bypass, change)

    def leave(self) -> None:
        """Refuses all later rounds. The sockets close once the others have done the same."""
        with self._lock:
            if self._left_at is None:
                self._left_at = time.monotonic()
                self._send(_HEADER.pack(_LEAVING, 0, 0, 0))
        self._look.set()

    def _guarded(self, step: Callable[..., object], *args: object) -> object:
        with self._lock:
            try:
                return step(*args)
            except BaseException:  # Ctrl-C leaves no telling what has been read or sent.
                for peer in self._peers:
                    hang_up(peer.connection)
                    peer.gone = True
                raise

    def _offer(self, this: _Round, data: memoryview) -> bool:
        if self._attended or self._bypassing or self._left_at is not None:
            return False
        self._catch_up()
        if self._round is not None:
            return False
        for peer in self._peers:
            if peer.at_the_leader or peer.left or peer.gone or peer.unsent:
                return False
        self._round = self._attended = this
        vote = this.vote
        header = _HEADER.pack(_OFFER, vote.is_source, len(vote.signature), len(data))
        self._send(b"".join((header, vote.signature, data)))
        self._settle()
        return True

    def _wait(self, this: _Round, check: Callable[[Sequence[int]], None]) -> None:
        """Until the outcome is known, and all of the offer has left if it is matched."""
        peers, began = self._peers, time.monotonic()
        while self._round is this or (this.votes and any(peer.unsent for peer in peers)):
            if (waited := time.monotonic() - began) < _SPIN_SECONDS:
                os.sched_yield()
            else:
                if waited > PEER_TIMEOUT:
                    with self._lock:
                        if self._round is this:
                            self._send_retraction()
                        absent = [
                            p.rank for p in peers if (p.unsent if this.votes else not p.votes)
                        ]
                    check(absent)
                self._poll(WAIT_SLICE)
            self._guarded(self._catch_up)

    def _poll(self, seconds: float) -> None:
        ready = select.poll()
        for peer in self._peers:
            if not peer.gone:
                ready.register(peer.connection, select.POLLIN | select.POLLOUT * bool(peer.unsent))
        ready.poll(seconds * 1000)

    def _catch_up(self) -> None:
        for peer in self._peers:
            if peer.unsent:
                peer.write()
            if not peer.gone:
                peer.read()
        self._settle()

    def _settle(self) -> None:
        """Ends its own round if it can, and then refuses those that cannot be matched any more."""
        peers = self._peers
        if (this := self._round) is not None:
            if (matched := self._outcome(this)) is None:
                if any(peer.at_the_leader for peer in peers):
                    self._send_retraction()
                return
            votes = [peer.next_round() for peer in peers]
            if matched:
                votes.insert(self._rank, this.vote)
                this.votes = [vote for vote in votes if vote is not None]
            self._round = None
            if this.settled is not None:
                this.settled.resolve(None)
        while any(peer.has_given_up() for peer in peers):
            self._send(_HEADER.pack(_REFUSAL, 0, 0, 0))
            for peer in peers:
                peer.next_round()

    def _outcome(self, this: _Round) -> bool | None:
        """Whether it is matched. None while that is open."""
        sources, missing = int(this.vote.is_source), []
        for peer in self._peers:
            if peer.votes and peer.votes[0].signature == this.vote.signature:
                sources += peer.votes[0].is_source
            elif peer.votes or peer.left:
                return False
            else:
                missing.append(peer)
        if not missing:
            return sources == this.has_source
        this.in_doubt = any(peer.gone for peer in missing)
        return False if this.in_doubt else None

    def _bypass(self, change: int) -> None:
        was, self._bypassing = self._bypassing, self._bypassing + change
        if not (was and self._bypassing) and self._left_at is None:
            self._send(_HEADER.pack(_BACK if was else _AT_THE_LEADER, 0, 0, 0))
        if change > 0:
            if self._round is not None:
                self._send_retraction()
            self._look.set()

    def _send_retraction(self) -> None:
        assert self._round is not None
        if not self._round.vote.retracted:
            self._round.vote.retracted = True
            self._send(_HEADER.pack(_RETRACTION, 0, 0, 0))

    def _send(self, message: bytes) -> None:
        for peer in self._peers:
            if not peer.gone:
                peer.unsent.append(memoryview(message))
                peer.write()

    def _watch(self) -> None:
        """Answers the others while no member of this process does."""
        while not self._has_ended():
            hurried = self._bypassing or self._round or self._left_at is not None
            if self._attended or not hurried:
                self._look.wait(_LOOK_SECONDS)
                self._look.clear()
            if not self._attended:
                self._poll(WAIT_SLICE if hurried else _LINGER_SECONDS)
                with self._lock:
                    if not self._attended:
                        self._catch_up()

    def _has_ended(self) -> bool:
        with self._lock:
            if self._attended:
                return False
            done = all(peer.gone or (peer.left and not peer.unsent) for peer in self._peers)
            if (
                not done
                and time.monotonic() < (self._left_at or time.monotonic()) + _LINGER_SECONDS
            ):
                return False
            self.leave()
            for peer in self._peers:
                peer.gone = True
                peer.connection.close()
            self._settle()
            return True


def _tensor_like(own: Tensor, data: bytearray) -> Tensor:
    if len(data) != own.nbytes:
        raise TransportError("an offer has the wrong size")
    return torch.frombuffer(data, dtype=own.dtype).view(own.shape) if data else own
