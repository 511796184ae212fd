import pytest

from opmesh_coordinator import main as coordinator
from opmesh_runtime.base.errors import InvalidArgumentError
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.service import flags
from opmesh_worker import main as worker
from opmesh_worker.main import advertised_address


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
    assert advertised_address(everywhere, None, Address("localhost", 7470)) == loopback
    assert advertised_address(everywhere, Address("w0", 0), loopback) == Address("w0", 5)
    assert advertised_address(everywhere, Address("w0", 6), loopback) == Address("w0", 6)
