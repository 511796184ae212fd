"""What a server remembers of scheduled functions' writes."""

import dataclasses

import pytest
import torch

import opmesh as om
from opmesh._parameter_server.journal import Entry, Journal
from opmesh._parameter_server.messages import Turn
from opmesh._parameter_server.receipts import Issuer, Receipts


@dataclasses.dataclass(eq=False)
class Worker:
    id: int
    lost: bool = False


def test_receipts_are_kept_only_for_functions_that_may_run_again():
    issuer, slow, quick = Issuer(), Worker(1), Worker(2)
    long = issuer.issue(slow, None)
    receipts = Receipts(long)
    receipts.find(long, "shard").applied = 3
    for _ in range(100):
        ticket = issuer.issue(quick, None)
        assert receipts.find(ticket, "shard").applied == 0
        issuer.retire(ticket)
    assert len(receipts) == 2
    assert receipts.find(issuer.issue(quick, long), "shard").applied == 3


def test_a_lost_worker_is_refused_after_its_receipts_are_gone():
    issuer, lost, other = Issuer(), Worker(1), Worker(2)
    first = issuer.issue(lost, None)
    receipts, lost.lost = Receipts(first), True
    issuer.retire(issuer.issue(other, first))
    receipts.find(issuer.issue(other, None), "shard")
    with pytest.raises(om.errors.CancelledError, match="given up for lost"):
        receipts.find(first, "shard")


def test_a_long_function_keeps_one_copy_of_a_large_tensor():
    journal, tensor = Journal(), torch.zeros(5 << 20)
    for write in range(4):
        turn = Turn(1, write, scheduled=True)
        journal.make_room(turn)
        journal.add(entry := Entry(turn))
        entry.keep(0, write, tensor)
    assert journal.before(Turn(1, 0, scheduled=True))[0][0] == 3
    assert not journal.before(Turn(2, 0, scheduled=True)) and not journal.before(Turn(1, 0))
