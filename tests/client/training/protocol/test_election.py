from opmesh._training.protocol.election import Choice, Standing, elect


def test_the_earliest_point_that_loses_nothing_wins():
    assert elect([Standing(4, (5,)), Standing(4, (4,)), Standing(4, ())]) == Choice(4, (1,))
    assert elect([Standing(4, (6, 3, 5)), Standing(4, (5,))]) == Choice(5, (0, 1))


def test_a_replica_that_cannot_undo_its_own_failure_is_followed():
    assert elect([Standing(4, (4,)), Standing(4, (), stuck_in=5)]) == Choice(5, (1,))


def test_there_may_be_no_whole_state():
    assert elect([Standing(4, ()), Standing(4, (3,))]) is None
