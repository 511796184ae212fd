"""What a cluster of containers asks of a stand-in for the engine. `tests/deploy` has a real one."""

import contextlib
import platform
import socket
from unittest import mock

import docker
import pytest

import opmesh as om
from opmesh._cluster import containers
from opmesh_runtime.rpc.address import Address
from opmesh_runtime.service import readiness


@pytest.fixture
def published():
    """The socket at which the engine has published the coordinator. It does not listen yet."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


@pytest.fixture
def api(published, monkeypatch, tmp_path):
    def logs(name, stream=False, **_):
        if stream:
            return []
        if name == "probe":
            return f"{platform.python_version()} 4\n".encode()
        task = "coordinator" if "coordinator" in name else "/job:worker/replica:0/task:0"
        return readiness.encode(readiness.Ready(task, "10.9.0.9:7470", None))

    def inspect_container(name):
        binding = {"HostIp": "127.0.0.1", "HostPort": published.getsockname()[1]}
        return {
            "Id": name,
            "State": {"Running": True, "Pid": -1, "OOMKilled": False, "ExitCode": 0},
            "NetworkSettings": {"Ports": {"7470/tcp": [binding] if "coordinator" in name else []}},
        }

    api = mock.MagicMock(
        spec=docker.APIClient,
        base_url="http+docker://localhost",
        logs=logs,
        inspect_container=inspect_container,
        create_host_config=dict,
        create_endpoint_config=dict,
    )
    api.inspect_image.return_value = {"Config": {"User": ""}}
    api.create_container.return_value = {"Id": "probe"}
    api.inspect_network.return_value = {"IPAM": {"Config": [{"Subnet": "10.9.0.0/24"}]}}
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")  # For the reaper.
    monkeypatch.setattr(docker, "from_env", lambda: mock.Mock(api=api))
    return api


def test_each_argument_reaches_its_container(api, published, tmp_path):
    published.listen()
    port = published.getsockname()[1]
    options = {"listen": Address("localhost", port), "token": "secret", "metrics": False}
    launcher = containers.start(1, 0, "cpu:3", image="team/opmesh", mounts=[tmp_path], **options)
    with contextlib.closing(launcher):
        assert launcher.address == f"127.0.0.1:{port}"
    _, coordinator, worker = (call.kwargs for call in api.create_container.call_args_list)
    assert coordinator["host_config"]["port_bindings"] == {7470: ("127.0.0.1", port)}
    assert worker["host_config"]["port_bindings"] == {}
    assert [mount["Source"] for mount in worker["host_config"]["mounts"]] == [str(tmp_path)]
    assert {"--coordinator=10.9.0.2:7470", "--devices=cpu:3"} <= set(worker["command"])
    assert (worker["image"], worker["user"]) == ("team/opmesh", "10001:10001")
    assert worker["environment"]["OPMESH_TOKEN"] == "secret"


def test_a_published_port_that_does_not_answer_is_explained(api, monkeypatch):
    monkeypatch.setattr("opmesh._cluster.containers.launcher._PUBLISH_SECONDS", 0.05)
    with pytest.raises(om.errors.FailedPreconditionError, match="--network host"):
        containers.start(0, 0, "cpu:1", image="opmesh")
    api.remove_container.assert_called_with(
        api.create_container.call_args.kwargs["name"], v=True, force=True
    )
