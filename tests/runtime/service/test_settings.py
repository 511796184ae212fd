import socket

import pytest

from opmesh_coordinator import main as coordinator
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.service import flags
from opmesh_worker import main as worker
from opmesh_worker.supervisor import advertising
from opmesh_worker.supervisor.advertising import advertised_address


def read(service, *argv, **variables):
    environ = {"OPMESH_TOKEN": "secret", "OPMESH_COORDINATOR": "localhost:7470", **variables}
    kind = worker.WorkerSettings if service is worker else coordinator.CoordinatorSettings
    return kind.read(flags.read("service", "", service.FLAGS, argv, environ))


def test_services_listen_on_loopback_by_default():
    assert read(coordinator).service.listen == Address("127.0.0.1", 7470)
    assert read(worker).service.listen == Address("127.0.0.1", 0)


def test_a_flag_wins_over_its_variable():
    assert read(worker, OPMESH_TASK="3").task == 3
    assert read(worker, "--task", "0", OPMESH_TASK="not even read").task == 0
    assert read(worker, OPMESH_TASK="").task is None


def test_metrics_are_served_on_the_listening_host():
    assert read(worker).service.metrics is None
    assert read(worker, "--listen=[::1]:1", "--metrics-port=0").service.metrics == Address("::1", 0)


@pytest.mark.parametrize("service", [coordinator, worker])
def test_a_service_needs_a_token_or_to_be_told_otherwise(service):
    with pytest.raises(InvalidArgumentError, match=r"OPMESH_TOKEN.*--insecure"):
        read(service, OPMESH_TOKEN="", OPMESH_INSECURE="0")
    assert read(service, "--insecure", OPMESH_TOKEN="").service.credentials.token is None
    assert read(service, "--insecure").service.credentials.token == "secret"
    assert "secret" not in repr(read(service))


def test_the_token_may_come_from_a_file(tmp_path):
    path = tmp_path / "token"
    path.write_bytes(b"\xef\xbb\xbfother\r\n")
    assert read(worker, f"--token-file={path}").service.credentials.token == "other"
    with pytest.raises(InvalidArgumentError, match="both set"):
        read(worker, OPMESH_TOKEN_FILE=str(path))
    path.write_text("\n")
    with pytest.raises(InvalidArgumentError, match=r"--token-file.*is empty"):
        read(worker, f"--token-file={path}", "--insecure")
    with pytest.raises(InvalidArgumentError, match="Cannot read"):
        read(worker, f"--token-file={tmp_path / 'absent'}")


@pytest.mark.parametrize("argv", [["--token", "hunter2"], ["--token=hunter2"]])
def test_a_token_on_the_command_line_is_refused_and_not_repeated(argv, capsys):
    with pytest.raises(SystemExit):
        read(worker, *argv)
    assert "hunter2" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("service", "flag", "value"),
    [
        (coordinator, "listen", "7470"),
        (coordinator, "liveness-timeout", "nan"),
        (coordinator, "liveness-timeout", "0"),
        (coordinator, "metrics-port", "70000"),
        (worker, "coordinator", "localhost:0"),
        (worker, "advertise", "0.0.0.0:1"),
        (worker, "job", "localhost"),
        (worker, "job", "a/b"),
        (worker, "task", "-1"),
        (worker, "devices", "cpu:0"),
    ],
)
def test_a_bad_value_names_the_setting_that_it_came_from(service, flag, value):
    variable = "OPMESH_" + flag.upper().replace("-", "_")
    with pytest.raises(InvalidArgumentError, match=f"--{flag}"):
        read(service, f"--{flag}={value}")
    with pytest.raises(InvalidArgumentError, match=variable):
        read(service, **{variable: value})


def test_a_worker_needs_a_coordinator():
    with pytest.raises(InvalidArgumentError, match="--coordinator"):
        read(worker, OPMESH_COORDINATOR="")


def test_a_worker_advertises_an_address_that_can_be_dialled():
    everywhere, loopback = Address("0.0.0.0", 5), Address("127.0.0.1", 5)
    assert advertised_address(loopback, None, loopback) == loopback
    assert advertised_address(everywhere, Address("w0", 0), loopback) == Address("w0", 5)
    assert advertised_address(everywhere, Address("w0", 6), loopback) == Address("w0", 6)


@pytest.fixture
def debian(monkeypatch):
    """A host "node" that takes its own name for loopback. Its coordinator may be on "head"."""

    def local_ip(address, *, own, prefer_ipv6):
        if own and address.host == "head":
            raise OSError("It is not an address of this machine.")
        return "192.0.2.9" if address.host == "head" else "127.0.0.1"

    look_up = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda host, port: look_up(host.replace("node", "127.0.1.1"), port)
    )
    monkeypatch.setattr(advertising, "local_ip", local_ip)
    monkeypatch.setattr(advertising, "outward_ip", lambda allow_ipv6: "192.0.2.9")

    def advertised(listen, advertise, coordinator):
        given = advertise and Address.parse(advertise)
        return str(advertised_address(Address.parse(listen), given, Address(coordinator, 7470)))

    return advertised


def test_a_worker_on_every_interface_never_publishes_loopback(debian):
    for host in ("head", "node", "localhost"):
        assert debian("0.0.0.0:5", None, host) == "192.0.2.9:5"
    assert debian("0.0.0.0:5", "node:5", "head") == "node:5"


@pytest.mark.parametrize(
    ("listen", "advertise"),
    [
        ("127.0.0.1:5", None),
        ("node:5", None),
        ("node:5", "node:5"),
        ("0.0.0.0:5", "localhost:5"),
        ("0.0.0.0:5", "[::1]:5"),
    ],
)
def test_an_address_on_loopback_is_only_for_a_coordinator_on_this_host(debian, listen, advertise):
    assert debian(listen, advertise, "node") == (advertise or listen)
    with pytest.raises(InvalidArgumentError, match=r"loopback.*head.*--listen 0\.0\.0\.0"):
        debian(listen, advertise, "head")


@pytest.mark.parametrize("service", [coordinator, worker])
def test_tls_is_on_unless_it_is_turned_off(service):
    assert not read(service, "--tls=on", OPMESH_TLS="off").service.credentials.tls_off
    assert read(service, OPMESH_TLS="off").service.credentials.certificates is None
    with pytest.raises(InvalidArgumentError, match=r"Bad --tls.*on, off"):
        read(service, "--tls=maybe")
    with pytest.raises(InvalidArgumentError, match="OPMESH_TLS is off, but certificates"):
        read(service, "--tls-server-name=opmesh", OPMESH_TLS="off")
