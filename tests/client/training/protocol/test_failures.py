from opmesh._training.protocol.failures import root_cause
from opmesh._training.protocol.messages import INTERRUPTED
from opmesh_protos.v1.common_pb2 import Error


def test_the_cause_is_reported_whichever_replica_was_only_interrupted():
    echo, cause = Error(message=f"all_reduce failed: {INTERRUPTED}"), Error(message="peer down")
    assert root_cause([echo, cause]) is root_cause([cause, echo]) is cause
    assert root_cause([echo]) is echo
