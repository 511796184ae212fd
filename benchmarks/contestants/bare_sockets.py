"""The floors for remote work: a TCP socket between two Python processes, plain or under `ssl`."""

import multiprocessing
import socket
import ssl
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import numpy as np
import torch

from benchmarks import all_reduces, workloads
from benchmarks.measuring import plan, wanted
from benchmarks.rows import SSL

# No thread is running at a fork, and a fork saves importing torch again.
FORK = multiprocessing.get_context("fork")
CERTIFICATE, KEY = "certificate.pem", "key.pem"


def make_certificate() -> None:
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    files = ["-out", CERTIFICATE, "-keyout", KEY]
    subprocess.run([*request.split(), "-subj", "/CN=floor", *files], check=True)


def connect(count: int, serve: Callable[..., None]) -> list[socket.socket]:
    """That many connections to a new process, which runs `serve` on their other ends."""

    def accept() -> None:
        serve(*(prepare(server.accept()[0], server_side=True) for _ in range(count)))

    with socket.create_server(("127.0.0.1", 0)) as server:
        FORK.Process(target=accept, daemon=True).start()
        address = server.getsockname()
        return [prepare(socket.create_connection(address), server_side=False) for _ in range(count)]


def prepare(link: socket.socket, server_side: bool) -> socket.socket:
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if plan().system != SSL:
        return link
    if not server_side:
        context = ssl.create_default_context(cafile=CERTIFICATE)
        return context.wrap_socket(link, server_hostname="floor")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(CERTIFICATE, KEY)
    return context.wrap_socket(link, server_side=True)


def fill(link: socket.socket, array: np.ndarray) -> None:
    rest = array.view(np.uint8).data
    flags = 0 if isinstance(link, ssl.SSLSocket) else socket.MSG_WAITALL
    while rest:
        if not (received := link.recv_into(rest, len(rest), flags)):
            raise EOFError("The other process has closed the socket.")
        rest = rest[received:]


def measure_transfers() -> None:
    source = workloads.bulk_array()

    def send_when_asked(link: socket.socket) -> None:
        while link.recv(1):
            link.sendall(source.data)

    def receive(target: np.ndarray) -> None:
        link.sendall(b".")
        fill(link, target)

    [link] = connect(1, send_when_asked)
    workloads.measure_copy(source, receive)


def measure_all_reduces() -> None:
    """Each process sums one half. Threads cannot share an `ssl` socket, so each way has its own."""

    def take_part(rank: int, links: list[socket.socket], size: int, count: int) -> float:
        arrived = np.ones(size // 4, dtype=np.float32)

        def swap(outgoing: np.ndarray, incoming: np.ndarray) -> None:
            sending = sender.submit(links[rank].sendall, outgoing.view(np.uint8).data)
            fill(links[1 - rank], incoming)
            sending.result()

        def reduce(tensor: torch.Tensor) -> torch.Tensor:
            halves = np.array_split(tensor.numpy(), 2)
            mine, theirs = halves[rank], halves[1 - rank]
            swap(theirs, arrived[: len(mine)])
            mine += arrived[: len(mine)]
            swap(mine, theirs)
            return tensor

        with ThreadPoolExecutor(1) as sender:
            return all_reduces.time_all_reduces(reduce, torch.device("cpu"), rank, size, count)

    def follow(orders: Connection, links: list[socket.socket]) -> None:
        while True:
            take_part(1, links, *orders.recv())

    def lead(size: int, count: int) -> float:
        ours.send((size, count))
        return take_part(0, links, size, count)

    ours, theirs = FORK.Pipe()
    links = connect(2, lambda *ends: follow(theirs, list(ends)))
    all_reduces.measure_all_reduces(lead)


if __name__ == "__main__":
    if plan().system == SSL:
        make_certificate()
    if wanted("put", "get"):
        measure_transfers()
    if wanted(*all_reduces.SIZES):
        measure_all_reduces()
