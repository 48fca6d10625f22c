"""A conversation while a prompt runs in it, and the effects by which that prompt reaches the world.

The agent loop yields an effect or an event, and is sent the answer. A record is saved before its events are
shown and before anything is built on it. What the user has seen finish therefore survives a kill.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar, cast

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import AnvilError, CancelledError
from anvil.core.events import Event
from anvil.core.model import Model, ModelFailure, ModelRequest
from anvil.core.records import Record
from anvil.core.values import ModelReply, Purpose, Usage, Value
from anvil.engine.history import events_of
from anvil.engine.step import Call
from anvil.engine.transcript import Transcript
from anvil.engine.usage import UsageMeter

T = TypeVar("T")


class Save(Value, frozen=True):
    """Store records. The answer is why they could not be stored, or None."""

    records: Sequence[Record]


class Ask(Value, frozen=True):
    """Send a request to a model. The answer is an ``Exchange``."""

    model: Model
    request: ModelRequest
    purpose: Purpose


class Exchange(Value, frozen=True):
    """How a request went. ``usage`` covers all of its tries.

    Unless ``complete``, ``reply`` is what had arrived, and ``failure`` says why: None stands for a cancel.
    """

    reply: ModelReply
    usage: Usage
    duration_ms: float
    complete: bool = True
    failure: ModelFailure | None = None

    @property
    def error(self) -> str | None:
        if self.complete:
            return None
        return self.failure.message if self.failure else "Cancelled."


class Dispatch(Value, frozen=True):
    """Run the calls of a step. The answer is their outcomes, by dispatch index."""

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


class Conversation:
    """Keeps the transcript of the root or of a lane in step with its journal and its events."""

    def __init__(self, transcript: Transcript, meter: UsageMeter, token: CancelToken) -> None:
        self.transcript, self.meter, self.token = transcript, meter, token
        self._unsaved: list[Record] = []

    def offload(self, work: Callable[[], T]) -> Flow[T]:
        """Have another thread do the work. Raises ``CancelledError``, or its failure as an ``AnvilError``."""
        self.token.raise_if_cancelled()
        done: BlockingJobDone | None = yield Offload(work)
        if done is None or self.token.cancelled:
            raise CancelledError
        if done.error is not None:
            raise AnvilError(done.error)
        return cast(T, done.value)

    def record(self, *records: Record, after: Sequence[Record] = ()) -> Flow[None]:
        """Add, store and show records, or raise ``AnvilError``. The transcript already has ``after``."""
        self._unsaved += after
        for record in records:
            self.defer(record)
        unsaved = yield self.save()
        for record in (*after, *records):
            yield from events_of(record)
        if unsaved:
            raise AnvilError(unsaved)

    def defer(self, record: Record, after: Sequence[Record] = ()) -> None:
        """Leave the saving to the next record, which spares a write. The transcript already has ``after``."""
        self.transcript.add(record)
        self._unsaved += (*after, record)

    def save(self, more: Sequence[Record] = ()) -> Save:
        """Store what was deferred, and ``more``, which the transcript already has."""
        records, self._unsaved = [*self._unsaved, *more], []
        return Save(records)
