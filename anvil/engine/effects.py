"""What the agent loop asks for. It yields one of these, or an event, and is sent the answer."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar, cast

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import AnvilError, CancelledError
from anvil.core.events import Event
from anvil.core.model import Model, ModelFailure, ModelRequest
from anvil.core.records import Record
from anvil.core.values import ModelReply, Purpose, StopReason, Usage, Value
from anvil.engine.step import Call

T = TypeVar("T")


class StopError(AnvilError):
    """Ends a prompt early with a reason other than ``error``. Its message becomes the result's ``error``."""

    def __init__(self, stop: StopReason, message: str) -> None:
        super().__init__(message)
        self.stop = stop


class Save(Value, frozen=True):
    """Answered with why the records could not be stored, or None."""

    records: Sequence[Record]


class Ask(Value, frozen=True):
    """Answered with an ``Exchange``."""

    model: Model
    request: ModelRequest
    purpose: Purpose


class Exchange(Value, frozen=True):
    """How a request went. ``usage`` covers all of its attempts.

    Unless ``complete``, ``reply`` is what had arrived, and ``failure`` says why: None stands for a cancel.
    """

    reply: ModelReply
    usage: Usage
    duration_ms: float
    complete: bool = True
    failure: ModelFailure | None = None


class Dispatch(Value, frozen=True):
    """Answered with the outcomes, by dispatch index."""

    calls: Sequence[Call]


class Offload(Value, frozen=True):
    """Slow work for another thread. Answered with a ``BlockingJobDone``, or with None after a cancel.

    Work that ``mutates`` is waited for even then.
    """

    work: Callable[[], object]
    mutates: bool = False


class BlockingJobDone(Value, frozen=True):
    """What came of the ``Offload`` that is its ``ticket``."""

    ticket: object
    value: object = None
    error: str | None = None


Effect = Save | Ask | Dispatch | Offload
Flow = Generator[Effect | Event, Any, T]


def offload(token: CancelToken, work: Callable[[], T]) -> Flow[T]:
    """Have another thread do the work. Raises ``CancelledError``, or its failure as an ``AnvilError``."""
    token.raise_if_cancelled()
    done: BlockingJobDone | None = yield Offload(work)
    if done is None or token.cancelled:
        raise CancelledError
    if done.error is not None:
        raise AnvilError(done.error)
    return cast(T, done.value)
