import pytest

from opmesh_runtime.collectives.backends.process_group import reachable_ip


@pytest.mark.parametrize(
    ("own", "coordinator"),
    [
        ("127.0.0.1:1", "[::1]:7470"),
        ("localhost:1", "127.0.0.1:7470"),
        ("", "localhost:7470"),
        ("0.0.0.0:1", "127.0.0.1:7470"),
    ],
)
def test_the_address_is_the_advertised_one_or_else_the_route_to_the_coordinator(own, coordinator):
    assert reachable_ip(own, coordinator, ["127.0.0.1:2", ""]) == "127.0.0.1"
