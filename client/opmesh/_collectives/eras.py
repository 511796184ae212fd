"""`abort` and `reset`, and the era in which a collective is issued."""

from __future__ import annotations

from opmesh._execution.body import current_body
from opmesh._execution.exceptions import pickle_exception
from opmesh._session import client
from opmesh._session.ambient import current_client
from opmesh_protos.v1 import collective_pb2
from opmesh_runtime.base import error_codec, errors


def abort(error: BaseException) -> None:
    """Fails this context's collectives with that exception, on every device, until `reset`.

    That covers those that are waiting, those that are queued, and later ones. Other work goes on.
    If they have been aborted already, the first exception stays.

    Example:
        >>> om.collective.abort(om.errors.UnavailableError("peer down"))
    """
    if not isinstance(error, BaseException):
        raise TypeError(
            f'abort takes an exception, such as om.errors.UnavailableError("peer down"), '
            f"not {error!r}."
        )
    if isinstance(error, errors.OpmeshError):
        message = error_codec.to_proto(error)
    else:
        aborted = errors.AbortedError(f"Collectives were aborted with {error!r}")
        message = error_codec.to_proto(aborted)
    if type(error).__module__ != errors.__name__:
        message.pickled_exception = pickle_exception(error)
    context, body = current_client().context, current_body.get()
    era = max(context.eras.state.current, body.era if body else 0)
    context.learn_eras(collective_pb2.Eras(current=era, aborted_below=era + 1, abort=message))


def reset() -> None:
    """Makes collectives work again, after an abort, a timeout or the loss of a member.

    Every group forms anew at its next use, so its key may stand for other devices. Tensors are
    kept. What was issued before still ends as it would have.
    """
    context, body = current_client().context, current_body.get()
    state = context.eras.state
    era = state.current + 1
    if body is not None:
        # Members whose functions each reset must all come to the same era.
        era = body.era = max(body.era + 1, state.current, state.aborted_below)
    context.learn_eras(collective_pb2.Eras(current=era))


def present_era() -> int:
    """For a collective that is being issued. Raises the exception of an abort that is in force."""
    eras, body = current_client().context.eras, current_body.get()
    if body is None:
        era = eras.state.current
    else:
        if body.collective_failed:
            body.era, body.collective_failed = max(body.era, eras.state.current), False
        era = body.era
    if (error := eras.abort_of(era)) is not None:
        raise failed(error)
    return era


def failed(error: errors.OpmeshError) -> BaseException:
    """What to raise for a collective that its caller was waiting for.

    A function stays in the era of its call until then, and may go on in a later one afterwards.
    """
    if (body := current_body.get()) is not None:
        body.collective_failed = True
    return client.exception_for([error_codec.to_proto(error)])
