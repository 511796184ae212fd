"""Several hosts on one machine, and links between them that a test can cut.

Each host is a network namespace with a veth pair to a bridge, which is in a namespace too, and has
its own /etc/hosts and no name server. Nothing is added to the machine's own network. A namespace
has no name and lasts only as long as its processes, which end with the test's, however that ends.

    with Network() as network:
        head, node = network.host("head"), network.host("node")
        coordinator = network.service(head, "coordinator", f"--listen={head.address(7470)}")
        client = network.client(node)
        with node.cut_off():
            ...
"""

import contextlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from opmesh._cluster.processes import ReapedProcesses, ServiceProcess
from opmesh_runtime.rpc.address import Address
from tests.coordinator.harness import environment, until
from tests.other_client import OtherClient

_UNSHARE = ("unshare", "--net", "--mount", "--propagation=private")
_NOBODY = "02:00:00:00:ff:ff"


def require_namespaces():
    """Skips the test where it cannot have them."""
    if missing := [tool for tool in ("ip", "nsenter", "unshare") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {', '.join(missing)}, from iproute2 and util-linux")
    if os.geteuid() != 0:
        pytest.skip("network namespaces need root")
    probe = "ip link add type bridge && ip link add type veth"
    result = subprocess.run([*_UNSHARE, "sh", "-c", probe], capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"network namespaces cannot be made here: {result.stderr.strip()}")


@dataclass(frozen=True)
class Namespace:
    #: A process that does nothing but hold it.
    pid: int

    def inside(self, command):
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", "--wd", *command]

    def run(self, *command, input=None):
        subprocess.run(self.inside(command), input=input, text=True, check=True)

    def ip(self, *lines):
        self.run("ip", "-batch", "-", input="".join(f"{line}\n" for line in lines))


@dataclass(frozen=True)
class Host:
    """A cut drops packets silently, both ways: neither end is told, as when a switch fails.

    A host can be pickled, so that a client's own code can make cuts.
    """

    name: str
    ip: str
    mac: str
    namespace: Namespace
    switch: Namespace

    def address(self, port):
        return str(Address(self.ip, port))

    @contextlib.contextmanager
    def cut_off(self):
        """Parts it from every other host."""
        self.switch.ip(f"link set to-{self.name} nomaster")
        try:
            yield
        finally:
            self.switch.ip(f"link set to-{self.name} master switch")

    @contextlib.contextmanager
    def cut_from(self, other):
        """Parts just these two. Each sends the other's packets to an address that nobody has."""
        try:
            self.set_neighbour(other.ip, _NOBODY)
            other.set_neighbour(self.ip, _NOBODY)
            yield
        finally:
            self.set_neighbour(other.ip, other.mac)
            other.set_neighbour(self.ip, self.mac)

    def set_neighbour(self, ip, mac):
        # Permanent, because a look-up that failed would give the sender "no route to host".
        self.namespace.ip(f"neighbour replace {ip} lladdr {mac} dev eth0 nud permanent")


class Network(contextlib.ExitStack):
    """Has IPv4 alone, or IPv6 alone. That goes for each host's loopback too."""

    def __init__(self, ipv6=False):
        require_namespaces()
        super().__init__()
        self._ipv6 = ipv6
        self._hosts = []
        self._group = ReapedProcesses()
        self.callback(self._group.close)
        self._files = {
            "hosts": f"{'::1' if ipv6 else '127.0.0.1'} localhost\n",
            "nsswitch.conf": "hosts: files\npasswd: files\ngroup: files\n",
            "resolv.conf": "nameserver 127.0.0.1\n",  # The host's own loopback: nobody is there.
        }
        for name, text in self._files.items():
            (self._group.folder / name).write_text(text)

    def __enter__(self):
        try:
            self._switch = self._namespace()
            self._switch.ip("link add switch type bridge", "link set switch up")
        except BaseException:
            self.close()
            raise
        return self

    def host(self, name):
        """`name` has 12 characters at most."""
        number = len(self._hosts) + 1
        ip = f"2001:db8::{number}" if self._ipv6 else f"192.0.2.{number}"  # Both are never routed.
        host = Host(name, ip, f"02:00:00:00:00:{number:02x}", self._namespace(), self._switch)
        inside = host.namespace
        self._switch.ip(
            f"link add to-{name} type veth peer name eth0 address {host.mac} netns {inside.pid}",
            f"link set to-{name} master switch up",
        )
        inside.ip("link set lo up", "link set eth0 up")
        if self._ipv6:
            inside.ip("address del 127.0.0.1/8 dev lo", f"address add {ip}/64 dev eth0 nodad")
        else:
            switch = "/proc/sys/net/ipv6/conf/all/disable_ipv6"
            inside.run("sh", "-c", f"if [ -e {switch} ]; then echo 1 > {switch}; fi")
            inside.ip(f"address add {ip}/24 dev eth0")
        for file in self._files:
            if Path("/etc", file).exists():
                inside.run("mount", "--bind", self._group.folder / file, f"/etc/{file}")
        for other in self._hosts:
            host.set_neighbour(other.ip, other.mac)
            other.set_neighbour(host.ip, host.mac)
        self._hosts.append(host)
        return host

    def set_names(self, **hosts):
        """Makes these the only names, besides localhost, that every host can resolve."""
        lines = "".join(f"{host.ip} {name}\n" for name, host in hosts.items())
        (self._group.folder / "hosts").write_text(self._files["hosts"] + lines)

    def service(self, host, role, *arguments, **variables):
        """Starts a coordinator or a worker there. Call its `wait_ready`."""
        starter = _Starter(self._group, host)
        service = ServiceProcess(starter, role, arguments, environment(**variables))
        self.callback(service.abandon)
        return service

    def client(self, host, **variables):
        client = OtherClient(environment(**variables), _Starter(self._group, host).start)
        self.callback(client.close)
        return client

    def _namespace(self):
        with open(os.devnull) as unused:
            holder = self._group.start([*_UNSHARE, "sleep", "inf"], os.environ, unused.fileno())
        # Until then, a command that entered it would act on the machine's own network or mounts.
        until(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
        return Namespace(holder.pid)


@dataclass(frozen=True)
class _Starter:
    """A process group, whose new members run on one host."""

    group: ReapedProcesses
    host: Host

    def start(self, command, environ, pass_fd):
        return self.group.start(self.host.namespace.inside(command), environ, pass_fd)
