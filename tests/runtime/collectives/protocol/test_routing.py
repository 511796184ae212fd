import pytest

from opmesh_protos.v1.collective_pb2 import Announcement, Group
from opmesh_runtime.collectives.protocol.agreement import DataPath, choose_path


def route(processes, ring=()):
    """Each word is a process, and each letter a member's GPU. A dash has its data elsewhere."""
    group = Group()
    for incarnation, word in enumerate(processes.split()):
        for _ in word:
            group.members.add().endpoint.incarnation = incarnation
    return choose_path(
        [
            Announcement(group=group, rank=rank, gpu=letter.strip("-"), ring=rank in ring)
            for rank, letter in enumerate(processes.replace(" ", ""))
        ],
        group,
    )._replace(gpus=())


@pytest.mark.parametrize(
    ("processes", "hubs"),
    [
        ("a b c", (0,)),
        ("ab", (0,)),
        ("aa bb", (0,)),
        ("ab cd", (0,)),
        ("ab ab", (0, 3)),
        ("ab a", (1,)),
    ],
)
def test_each_process_brings_a_gpu_of_its_own_to_nccl(processes, hubs):
    """Past the leader's, a hub that is its process's first member is not named."""
    assert route(processes) == DataPath(hubs=hubs)


@pytest.mark.parametrize("processes", ["- -", "a -", "a- b", "a a", "aa a", "ab ab ab"])
def test_data_elsewhere_or_too_few_gpus_send_all_through_the_hosts(processes):
    assert route(processes) == DataPath()


@pytest.mark.parametrize("processes", ["a b", "- -"])
def test_one_members_ring_hint_has_all_use_sockets(processes):
    assert route(processes, ring=[1]) == DataPath(ring=True)
