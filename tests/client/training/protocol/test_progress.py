from opmesh._training.protocol.progress import ReplicaProgress, ResumePoint, elect


def test_the_earliest_step_that_loses_nothing_wins():
    assert elect(
        [ReplicaProgress(4, (5,)), ReplicaProgress(4, (4,)), ReplicaProgress(4, ())]
    ) == ResumePoint(4, (1,))
    assert elect([ReplicaProgress(4, (6, 3, 5)), ReplicaProgress(4, (5,))]) == ResumePoint(
        5, (0, 1)
    )


def test_a_replica_that_cannot_undo_its_own_failure_is_followed():
    assert elect([ReplicaProgress(4, (4,)), ReplicaProgress(4, (), stuck_in=5)]) == ResumePoint(
        5, (1,)
    )


def test_there_may_be_no_whole_state():
    assert elect([ReplicaProgress(4, ()), ReplicaProgress(4, (3,))]) is None
