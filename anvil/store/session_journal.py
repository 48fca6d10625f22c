"""A session's place in the store: its records and its choices."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec

from anvil.core.errors import AnvilError, StoreError, UsageError
from anvil.core.records import ChangeLanded, ChangeProposed, PromptEnded, Record, Replied, StoredRecord
from anvil.core.redaction import NO_KEYS, Redactor
from anvil.core.tool import PermissionMode
from anvil.core.values import Text, UserMessage
from anvil.store.info import Choices, SessionInfo

if TYPE_CHECKING:
    from anvil.store.store import Store

logger = logging.getLogger("anvil")

NO_STORE = "Sessions are not being stored. Use Runtime(store=True), or leave out --no-store."
TITLE_LENGTH = 80


class SessionJournal:
    """Implements ``Journal`` for a session that is not stored. It keeps only what ``resumes_lanes`` needs."""

    def __init__(self, session: str, choices: Choices | None = None, *, resumes_lanes: bool = False) -> None:
        self._of_lanes: list[StoredRecord] | None = [] if resumes_lanes else None
        self.session = session
        self.choices = choices or Choices()
        self.title: str | None = None
        self.watcher: Callable[[Sequence[Record]], object] | None = None  # Gets the root's, and is quick.

    def write(
        self, lane: str | None, records: Sequence[Record], then: Callable[[str | None], object] | None = None
    ) -> None:
        self._note(lane, records)
        if self._of_lanes is not None:
            self._of_lanes += [
                StoredRecord(0, None, lane, each) for each in records if lane or _tells_of_lanes(each)
            ]
        if then:
            then(None)

    def read(self) -> list[StoredRecord]:
        raise UsageError(NO_STORE)

    def records_of_lanes(self) -> Sequence[StoredRecord]:
        """Return records among which are all that a lane can be resumed from."""
        return self.read() if self._of_lanes is None else self._of_lanes.copy()

    def choose(self, **changes: object) -> None:
        self.choices = msgspec.structs.replace(self.choices, **changes)

    def choose_mode(self, mode: PermissionMode) -> None:
        """Store the mode, unless it bypasses: no session should be unguarded by a choice made days ago."""
        self.choose(permission_mode=None if mode == "bypassPermissions" else mode)

    def close(self) -> None:
        """Let other processes open the session. What could not be written by now is given up."""

    def _note(self, lane: str | None, records: Sequence[Record]) -> None:
        if lane is None and self.title is None:
            self.title = _title(records)
        if lane is None and self.watcher:
            self.watcher(records)


class StoredJournal(SessionJournal):
    """The journal of a stored session, which this runtime has claimed. Any thread may use it.

    A write goes to the file at once, on the caller's thread. It does not wait for the disk, and takes less
    time than handing it to another thread would.
    """

    def __init__(
        self, store: Store, session: str, choices: Choices | None = None, redact: Redactor = NO_KEYS
    ) -> None:
        super().__init__(session, choices)
        self._store = store
        self._redact = redact
        self._file = store.journal_file(session)
        self._lock = threading.Lock()
        self._closed = False

    def load(self, info: SessionInfo) -> list[StoredRecord]:
        """Read the records of an earlier run, which later ones then follow."""
        stored = self._checked(self._file.load)
        if info.title and not self._file.path.exists():
            raise StoreError(
                f"The records of the session {self.session} are missing: {self._file.path} is gone."
            )
        self.title = info.title or _title(each.record for each in stored if each.lane is None)
        return stored

    def write(
        self, lane: str | None, records: Sequence[Record], then: Callable[[str | None], object] | None = None
    ) -> None:
        records = self._redact.value(records)
        with self._lock:
            error = "The session is closed." if self._closed else self._append(lane, records)
        if then:
            then(error)

    def read(self) -> list[StoredRecord]:
        return self._checked(self._file.read)

    def choose(self, **changes: object) -> None:
        super().choose(**changes)
        choices = self.choices
        self._store.post(lambda index: index.choose(self.session, choices))

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            if cause := self._append(None, []):
                logger.warning("The end of session %s is lost. %s", self.session, cause)
        try:
            self._store.query(lambda index: index.release(self.session))
        except AnvilError as error:
            logger.warning("%s", error)

    def _append(self, lane: str | None, records: Sequence[Record]) -> str | None:
        is_over = lane is None and (not records or isinstance(records[-1], PromptEnded))
        self._note(lane, records)
        try:
            with self._store.explained():
                self._file.append(lane, records)
        except StoreError as error:
            return str(error)
        finally:
            if is_over:  # An idle session holds no descriptor.
                self._file.close()
        if lane is None and any(isinstance(record, UserMessage | PromptEnded) for record in records):
            title, now = self.title, time.time()
            self._store.post(lambda index: index.touch(self.session, title, now))
        return None

    def _checked(self, read: Callable[[], list[StoredRecord]]) -> list[StoredRecord]:
        try:
            with self._store.explained():
                return read()
        except ValueError as error:
            raise StoreError(
                f"A record of the session {self.session} in {self._file.path} is damaged: {error}. "
                "It was left as it is. Other sessions do not depend on it."
            ) from None


def _tells_of_lanes(record: Record) -> bool:
    if isinstance(record, Replied):
        return any(card.agent is not None for card in record.cards)
    return isinstance(record, ChangeProposed | ChangeLanded)


def _title(records: Iterable[Record]) -> str | None:
    """Return the start of the first prompt that has text."""
    for record in records:
        parts = record.parts if isinstance(record, UserMessage) else ()
        if words := [word for part in parts if isinstance(part, Text) for word in part.text[:1000].split()]:
            return " ".join(words)[:TITLE_LENGTH]
    return None
