"""Runs a command while every TCP packet to 127.0.0.1 is delayed, in a new network namespace.

    python -m benchmarks.delaying SECONDS COMMAND...

Many kernels lack netem, so the packets are routed into a TUN device, and written back to it later.
"""

from __future__ import annotations

import collections
import fcntl
import os
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

_DEVICE = "delayed"
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
# Packets as large as loopback's keep the relay's own work small.
_MTU = 65_000
# What is sent goes to the device. Only what comes back from it is delivered.
_ROUTING = f"""
link set {_DEVICE} mtu {_MTU} txqueuelen 10000 up
route add 127.0.0.1 dev {_DEVICE} src 127.0.0.1 table 100
rule add preference 10 iif lo ipproto tcp lookup 100
rule add preference 20 lookup local
rule delete preference 0
"""


def divert() -> int:
    """Returns the file descriptor from which the packets can now be read."""
    if [name for _, name in socket.if_nameindex() if _is_up(name)] != ["lo"]:
        raise SystemExit("This changes the routes, so it needs a network namespace of its own.")
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, _TUNSETIFF, struct.pack("16sH22x", _DEVICE.encode(), _IFF_TUN | _IFF_NO_PI))
    for device in ("all", _DEVICE):
        for name, value in (("route_localnet", 1), ("accept_local", 1), ("rp_filter", 0)):
            Path(f"/proc/sys/net/ipv4/conf/{device}/{name}").write_text(str(value))
    subprocess.run(["ip", "-batch", "-"], input=_ROUTING, text=True, check=True)
    return tun


def _is_up(device: str) -> bool:
    return bool(subprocess.check_output(["ip", "link", "show", "dev", device, "up"]))


def relay(tun: int, delay: float) -> None:
    held: collections.deque[tuple[float, bytes]] = collections.deque()
    while True:
        wait = max(0.0, held[0][0] - time.monotonic()) if held else None
        if select.select([tun], [], [], wait)[0]:
            held.append((time.monotonic() + delay, os.read(tun, _MTU)))
        while held and held[0][0] <= time.monotonic():
            os.write(tun, held.popleft()[1])


def check_round_trip(delay: float) -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        start = time.monotonic()
        socket.create_connection(server.getsockname(), timeout=5).close()
        if time.monotonic() - start < 2 * delay:
            raise SystemExit("The packets were not delayed.")


def main(delay: float, command: list[str]) -> int:
    threading.Thread(target=relay, args=(divert(), delay), daemon=True).start()
    check_round_trip(delay)
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
