"""The back end between hosts, over sockets on the workers' own ports.

A few processes each talk to all the others, which takes the fewest hops. They combine in rank
order, as shared memory and the fast path do, so the way that an instance takes changes no bit.

More processes form a circulant graph: each talks to those that are n/2, n/4, ... 1 ranks away,
rounded up. Scattering or gathering then takes log2(n) rounds for any n, and moves no byte twice
(J. L. Träff, "Optimal, Non-pipelined Reduce-scatter and Allreduce Algorithms", 2024).
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opmesh_runtime.base import threads
from opmesh_runtime.base.errors import UnavailableError
from opmesh_runtime.base.promise import Promise
from opmesh_runtime.collectives.backends.exit_guard import exit_guard
from opmesh_runtime.collectives.backends.in_order import InstanceQueue
from opmesh_runtime.collectives.backends.mesh import Connector, Lent, Mesh
from opmesh_runtime.collectives.backends.socket_fast_path import SocketFastPath
from opmesh_runtime.collectives.control.backend import (
    CLOSED,
    BorrowedBuffer,
    CollectiveWork,
    TransportError,
    no_bytes,
)
from opmesh_runtime.collectives.control.reduction import Reduction
from opmesh_runtime.collectives.protocol import topology
from opmesh_runtime.tensors.raw import huge_page_empty, memory_of

# Up to this size in all, each process gets every input, and combines them itself.
_GATHERED_BYTES = 128 << 10
# What is received before it is combined, while it is still in the processor's cache.
_PIECE_BYTES = 512 << 10
# Above this, a broadcast flows along a chain in such pieces, instead of down a tree.
_CHAIN_BYTES = 256 << 10


class SocketCollectives(abc.ABC):
    """The operations over a mesh. A subclass connects that, and chooses the thread."""

    def __init__(self, mesh: Mesh, rank: int, size: int) -> None:
        self._mesh, self._rank, self._size = mesh, rank, size
        self._others = [(rank + step) % size for step in range(1, size)]
        self._rounds = list(topology.rounds(size))

    def all_reduce(
        self, buffer: Tensor, reduction: Reduction, timeout: float, borrowed: BorrowedBuffer | None
    ) -> CollectiveWork:
        total, size = buffer.view(-1), self._size

        def reduce() -> Tensor:
            if total.nbytes * size <= _GATHERED_BYTES and borrowed is None:
                rows = self._rows_of_all(total)
                reduction.fold(rows.unbind(), out=total)
            else:
                ends = [len(total) * index // size for index in range(size + 1)]
                self._reduce_scatter(total, ends, reduction, borrowed)
                self._gather(memory_of(total), [end * total.element_size() for end in ends])
            return buffer

        return self._launch(reduce)

    def reduce_scatter(
        self,
        buffer: Tensor,
        reduction: Reduction,
        lengths: Sequence[int],
        timeout: float,
        borrowed: BorrowedBuffer | None,
    ) -> CollectiveWork:
        total, ends = buffer.view(-1), [0, *itertools.accumulate(lengths)]

        def reduce() -> Tensor:
            self._reduce_scatter(total, ends, reduction, borrowed)
            return total[ends[self._rank] : ends[self._rank + 1]].clone()

        return self._launch(reduce)

    def broadcast(self, buffer: Tensor, root: int, timeout: float) -> CollectiveWork:
        mesh, rank, size, data = self._mesh, self._rank, self._size, memory_of(buffer)
        place = (rank - root) % size

        def down_a_tree() -> Tensor:
            for skip, width in reversed(self._rounds):
                if skip <= place < skip + width:
                    mesh.receive({(rank - skip) % size: data})
                elif place < width:
                    mesh.send((rank + skip) % size, data)
            return buffer

        def along_a_chain() -> Tensor:
            for start in range(0, len(data), _CHAIN_BYTES):
                piece = data[start : start + _CHAIN_BYTES]
                if place:
                    mesh.receive({(rank - 1) % size: piece})
                if place < size - 1:
                    mesh.send((rank + 1) % size, piece)
            return buffer

        return self._launch(along_a_chain if len(data) > _CHAIN_BYTES else down_a_tree)

    def all_gather(self, buffer: Tensor, timeout: float) -> CollectiveWork:
        return self._launch(lambda: self._rows_of_all(buffer))

    def all_to_all(
        self, buffer: Tensor, sent: Sequence[int], received: Sequence[int], timeout: float
    ) -> CollectiveWork:
        result = huge_page_empty([sum(received)], torch.uint8, "cpu")

        def exchange() -> Tensor:
            blocks, places = buffer.split(list(sent)), result.split(list(received))
            self._mesh.reach(other for other in self._others if sent[other] or received[other])
            for other in self._others:
                self._mesh.send(other, memory_of(blocks[other]))
            places[self._rank].copy_(blocks[self._rank])
            self._mesh.receive({other: memory_of(places[other]) for other in self._others})
            return result

        return self._launch(exchange)

    def barrier(self, timeout: float) -> CollectiveWork:
        def meet() -> Tensor:
            self._gather(memoryview(bytearray(self._size)), range(self._size + 1))
            return no_bytes()

        return self._launch(meet)

    @abc.abstractmethod
    def _launch(self, move: Callable[[], Tensor]) -> CollectiveWork:
        """It must flush the mesh after the move."""

    def _rows_of_all(self, own: Tensor) -> Tensor:
        rows = huge_page_empty((self._size, len(own)), own.dtype, "cpu")
        rows[self._rank].copy_(own)
        self._gather(memory_of(rows), [index * own.nbytes for index in range(self._size + 1)])
        return rows

    def _gather(self, data: memoryview, ends: Sequence[int]) -> None:
        """Each process has its own block of the data, and gets the others' in their places."""
        mesh, rank, size = self._mesh, self._rank, self._size
        if size <= topology.FEW:
            for other in self._others:
                mesh.send(other, data[ends[rank] : ends[rank + 1]])
            mesh.receive({other: data[ends[other] : ends[other + 1]] for other in self._others})
        else:
            for skip, width in reversed(self._rounds):
                for start, end in _spans(ends, rank, width):
                    mesh.send((rank - skip) % size, data[start:end])
                for start, end in _spans(ends, rank + skip, width):
                    mesh.receive({(rank + skip) % size: data[start:end]})
        mesh.flush()  # The caller may free the data.

    def _reduce_scatter(
        self, total: Tensor, ends: list[int], reduction: Reduction, borrowed: BorrowedBuffer | None
    ) -> None:
        """Leaves this process's block of the result in its place. The rest is then undefined."""
        if self._size <= topology.FEW:
            self._reduce_directly(total, ends, reduction, borrowed or BorrowedBuffer(total))
            return
        if borrowed is not None:
            borrowed.copy_to(total)
        mesh, rank, size, item = self._mesh, self._rank, self._size, total.element_size()
        scratch = total.new_empty(min(len(total), _PIECE_BYTES // item))
        for skip, width in self._rounds:
            for start, end in _spans(ends, rank + skip, width):
                mesh.send((rank + skip) % size, memory_of(total[start:end]))
            for start, end in _spans(ends, rank, width):
                for piece in total[start:end].split(len(scratch)):
                    term = scratch[: len(piece)]
                    mesh.receive({(rank - skip) % size: memory_of(term)})
                    reduction.fold([piece, term], out=piece)

    def _reduce_directly(
        self, total: Tensor, ends: list[int], reduction: Reduction, source: BorrowedBuffer
    ) -> None:
        mesh, rank, item = self._mesh, self._rank, total.element_size()
        for other in self._others:
            mesh.send(other, Lent(source, ends[other] * item, ends[other + 1] * item))
        step = min(_PIECE_BYTES // item, max(ends[rank + 1] - ends[rank], 1))
        scratch = total.new_empty((self._size, step))
        for start in range(ends[rank], ends[rank + 1], step):
            end = min(start + step, ends[rank + 1])
            terms = list(scratch[:, : end - start])
            mesh.receive({other: memory_of(terms[other]) for other in self._others})
            with source.reading() as values:
                # The input may be the output, which the first two terms' total overwrites.
                terms[rank] = (
                    values[start:end] if rank < 2 else terms[rank].copy_(values[start:end])
                )
                reduction.fold(terms, out=total[start:end])


class SocketBackend(SocketCollectives):
    """It connects in the background. Closing it ends its waits at once, and those for its data."""

    def __init__(self, connector: Connector) -> None:
        self.ready: Promise[None] = Promise()
        self.fast_path: SocketFastPath | None = None
        super().__init__(Mesh(connector), connector.rank, len(connector.processes))
        self._connector = connector
        self._instances = InstanceQueue("opmesh-sockets", self._mesh.abort)
        exit_guard.interrupts.add(self.close)
        threads.spawn(self._connect, "opmesh-connect")

    def close(self) -> None:
        exit_guard.interrupts.discard(self.close)
        self._mesh.abort()
        self._instances.close()

    def _connect(self) -> None:
        connector, rank, size = self._connector, self._rank, self._size
        try:
            if size <= topology.FEW:
                bulk, small = connector.connect(self._others, [False, True])
                self._mesh.add(bulk)
                fast_path = self.fast_path = SocketFastPath(small, rank)
                connector.closed.on_done(lambda _: fast_path.leave())
            else:
                self._mesh.reach(topology.neighbours(rank, size))
        except Exception as error:
            self.ready.fail(UnavailableError(str(error)))
        else:
            self.ready.resolve(None)
        self._instances.ended.on_done(lambda _: self._mesh.close())

    def _launch(self, move: Callable[[], Tensor]) -> CollectiveWork:
        def move_all() -> Tensor:
            if self._connector.closed.done:
                raise TransportError(CLOSED)
            result = move()
            self._mesh.flush()
            return result

        return self._instances.launch(move_all)


def _spans(ends: Sequence[int], first: int, count: int) -> list[tuple[int, int]]:
    """Where those blocks are. They go on from the last to the first, which makes two spans."""
    size = len(ends) - 1
    first %= size
    spans = [(ends[first], ends[min(first + count, size)]), (0, ends[max(first + count - size, 0)])]
    return [(start, end) for start, end in spans if start < end]
