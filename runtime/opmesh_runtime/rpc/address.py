"""Network addresses, written HOST:PORT, and the local IP address that leads to one."""

from __future__ import annotations

import ipaddress
import re
import socket
from dataclasses import dataclass

from opmesh_runtime.base.limits import check_name

_HOST_NAME = re.compile(r"([A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9_-]{1,63}\.?")
_ZONE = re.compile(r"[A-Za-z0-9_.-]{1,63}")
_SCHEME = re.compile(r"^grpc://", re.IGNORECASE)
_PORT = re.compile(r"[0-9]{1,5}")


@dataclass(frozen=True)
class Address:
    """A host, without brackets, and a port. `str()` gives the canonical form.

    Parsing gives names in lower case and IPv6 in its shortest form, so spellings compare equal.
    """

    host: str
    port: int

    @staticmethod
    def parse(text: str, *, any_port: bool = False) -> Address:
        """Reads HOST:PORT, with or without "grpc://". `any_port` allows port 0."""
        if not isinstance(text, str):
            raise TypeError(
                f'An address is a string such as "localhost:7470", not {type(text).__name__}.'
            )
        check_name(text, "An address")
        bare = _SCHEME.sub("", text.strip()).removesuffix("/")
        host, colon, port = (part.strip() for part in bare.rpartition(":"))
        ip = _ip(host[1:-1]) if host.startswith("[") and host.endswith("]") else None
        lowest = 0 if any_port else 1
        if not colon or port.endswith("]"):
            problem = "it has no port"
        elif not _PORT.fullmatch(port) or not lowest <= int(port) <= 65535:
            problem = f"{port!r} is not a port from {lowest} to 65535"
        elif isinstance(ip, ipaddress.IPv6Address) and not _ZONE.fullmatch(ip.scope_id or "0"):
            problem = f"{ip.scope_id!r} is not the name of an interface"
        elif isinstance(ip, ipaddress.IPv6Address):
            return Address(str(ip), int(port))
        elif len(host) <= 253 and _HOST_NAME.fullmatch(host):
            return Address(host.lower(), int(port))
        elif isinstance(_ip(host), ipaddress.IPv6Address) or _ip(bare):
            problem = "an IPv6 host needs brackets, and then a port"
        else:
            problem = f"{host!r} is not a host" if host else "it has no host"
        raise ValueError(
            f"{text!r} is not an address: {problem}. "
            f'Write HOST:PORT, like "localhost:7470" or "[::1]:7470".'
        )

    @property
    def is_wildcard(self) -> bool:
        """Whether it stands for every interface, and so cannot be dialled from elsewhere."""
        ip = _ip(self.host)
        return ip is not None and ip.is_unspecified

    def resolves_to_loopback(self) -> bool:
        """Whether, on this machine, it leads nowhere else. It may look a name up."""
        found = _look_up(self.host)
        return bool(found) and all(is_loopback(str(ip)) for ip in found)

    def resolves_like(self, other: Address) -> bool:
        """Whether both lead to one place, as localhost and 127.0.0.1 do. It may look names up."""
        if self.port != other.port:
            return False
        return self.host == other.host or not _look_up(self.host).isdisjoint(_look_up(other.host))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    """Whether it stands for loopback on every machine, as a machine's own name does not."""
    ip = _ip(host)
    if ip is None:
        return host.removesuffix(".").rpartition(".")[2] == "localhost"
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def _look_up(host: str) -> set[object]:
    try:
        return {place[0] for *_, place in socket.getaddrinfo(host, None)}
    except OSError:
        return set()


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def local_ip(address: Address, *, own: bool, prefer_ipv6: bool) -> str:
    """The one that routes to the address or, with `own`, that its host stands for.

    Raises:
        OSError: There is none.
    """
    preferred = socket.AF_INET6 if prefer_ipv6 else socket.AF_INET
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_DGRAM)
    problem = OSError(f"{address.host} is no particular address")
    for family, kind, _, _, target in sorted(found, key=lambda entry: entry[0] != preferred):
        try:
            with socket.socket(family, kind) as probe:
                if own:
                    probe.bind((target[0], 0, *target[2:]))
                else:
                    probe.connect(target)  # This only picks a route. Nothing is sent.
                ip: str = probe.getsockname()[0]
        except OSError as error:
            problem = error
        else:
            if ip not in ("0.0.0.0", "::"):
                return ip
    raise problem
