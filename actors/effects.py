"""What the agent loop asks for. It yields one of these, or an event, and is sent the answer."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal, TypeVar

from actors.events import Event
from actors.model import Model, ModelFailure, ModelRequest
from actors.records import Record, Reply, Value
from actors.step import Call

T = TypeVar("T")
Purpose = Literal["turn", "summary", "correction"]


class Save(Value, frozen=True):
    """Answered with why the records could not be stored, or None."""

    records: Sequence[Record]


class Ask(Value, frozen=True):
    """Answered with a ``Reply`` or a ``Broken``."""

    model: Model
    request: ModelRequest
    purpose: Purpose


class Broken(Value, frozen=True):
    """A reply that never ended: what had arrived, and the failure, which is None after a cancel."""

    partial: Reply
    failure: ModelFailure | None


class Dispatch(Value, frozen=True):
    """Answered with the outcomes, by dispatch index."""

    calls: Sequence[Call]


class Offload(Value, frozen=True):
    """Slow work for another thread. Answered with an ``ErrandDone``, or with None after a cancel."""

    work: Callable[[], object]


Flow = Generator[Save | Ask | Dispatch | Offload | Event, Any, T]
