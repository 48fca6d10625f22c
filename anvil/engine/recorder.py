"""Adds records to a conversation, among them what a user says to a prompt while it runs.

A record is saved before its events are shown and before anything is built on it. What the user has seen
finish therefore survives a kill.
"""

from __future__ import annotations

from collections.abc import Sequence

from anvil.core.errors import AnvilError
from anvil.core.records import Record
from anvil.core.values import Text, UserMessage
from anvil.engine.effects import Flow, Save
from anvil.engine.replay import events_of
from anvil.engine.transcript import Transcript


class Recorder:
    """Keeps one conversation's transcript, its journal and its events in step."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._unsaved: list[Record] = []

    def record(self, *records: Record, after: Sequence[Record] = ()) -> Flow[None]:
        """Raises ``AnvilError`` if they could not be stored. The transcript already has ``after``."""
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
        self._transcript.add(record)
        self._unsaved += (*after, record)

    def save(self, more: Sequence[Record] = ()) -> Save:
        """The transcript already has ``more``."""
        records, self._unsaved = [*self._unsaved, *more], []
        return Save(records)


class Steering:
    """The messages that wait for a prompt's next request."""

    def __init__(self) -> None:
        self.waiting: list[UserMessage] = []  # Taken, but not yet recorded.
        self.conclusion: str | None = None  # The answer to give in the model's place, after this step.
        self._is_open = True

    def take(self, text: str) -> bool:
        if self._is_open:
            self.waiting.append(UserMessage((Text(text),), steers=True))
        return self._is_open

    def close(self) -> None:
        """The prompt will make no request that could carry another."""
        self._is_open = False
