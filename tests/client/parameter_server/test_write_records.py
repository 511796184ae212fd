"""What a server remembers of scheduled functions' writes."""

import dataclasses

import pytest
import torch

import opmesh as om
from opmesh._parameter_server.exactly_once import AppliedWrites, AttemptRegistry
from opmesh._parameter_server.messages import WriteId
from opmesh._parameter_server.server_shard import UndoLog, UndoRecord


@dataclasses.dataclass(eq=False)
class Worker:
    id: int
    lost: bool = False


def test_applied_writes_are_kept_only_for_functions_that_may_run_again():
    registry, slow, quick = AttemptRegistry(), Worker(1), Worker(2)
    long = registry.issue(slow, None)
    writes = AppliedWrites(long)
    writes.find(long, "shard").applied = 3
    for _ in range(100):
        attempt = registry.issue(quick, None)
        assert writes.find(attempt, "shard").applied == 0
        registry.retire(attempt)
    assert len(writes._applied) == 2
    assert writes.find(registry.issue(quick, long), "shard").applied == 3


def test_a_lost_worker_is_refused_after_its_applied_writes_are_gone():
    registry, lost, other = AttemptRegistry(), Worker(1), Worker(2)
    first = registry.issue(lost, None)
    writes, lost.lost = AppliedWrites(first), True
    registry.retire(registry.issue(other, first))
    writes.find(registry.issue(other, None), "shard")
    with pytest.raises(om.errors.CancelledError, match="given up for lost"):
        writes.find(first, "shard")


def test_a_long_function_keeps_one_copy_of_a_large_tensor():
    undo_log, tensor = UndoLog(), torch.zeros(5 << 20)
    for write in range(4):
        write_id = WriteId(1, write, scheduled=True)
        undo_log.make_room(write_id)
        undo_log.add(entry := UndoRecord(write_id))
        entry.keep(0, write, tensor)
    assert undo_log.before(WriteId(1, 0, scheduled=True))[0][0] == 3
    assert not undo_log.before(WriteId(2, 0, scheduled=True)) and not undo_log.before(WriteId(1, 0))
