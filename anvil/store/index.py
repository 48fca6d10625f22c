"""The index of stored sessions. It holds none of their text but a title, so it stays small."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sqlite3
import time
from collections.abc import Generator, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from anvil.core.errors import BusyError, StoreError, UnknownSessionError, UsageError
from anvil.locks import Owner
from anvil.store import schema
from anvil.store.info import Choices, SessionInfo, unknown
from anvil.store.journal_file import JournalFile, journal_path

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


class SessionIndex:
    """The table of sessions: where each is, its title and who has it open. For one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with explained(path), contextlib.ExitStack() as undo:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._owner = Owner(path.parent / "locks")
            undo.callback(self._owner.close)
            with self._owner.alone():
                self._sql = schema.connect(path, self._owner.is_alive)
            undo.pop_all()

    def create(self, session: str, cwd: str, additional: Sequence[str]) -> None:
        if (
            os.path.lexists(journal_path(self._path, session))
            or not self._sql.execute(
                "INSERT OR IGNORE INTO sessions (id, cwd, additional, choices, updated, owner) "
                "VALUES (?, ?, ?, '{}', ?, ?)",
                (session, cwd, _json(additional), time.time(), self._owner.name),
            ).rowcount
        ):
            raise UsageError(f"A session with the id {session!r:.100} exists. Load it, or delete it first.")

    def claim(self, session: str) -> tuple[SessionInfo, Choices]:
        with schema.transaction(self._sql):
            if not self._exists_unowned(session):
                raise UnknownSessionError(unknown(session))
            self._sql.execute("UPDATE sessions SET owner = ? WHERE id = ?", (self._owner.name, session))
            return self.look_up(session)[0], self.choices(session)

    def choices(self, session: str) -> Choices:
        row = self._sql.execute("SELECT choices FROM sessions WHERE id = ?", (session,)).fetchone()
        return msgspec.json.decode(row[0] if row else "{}", type=Choices)

    def rename(self, session: str, title: str) -> None:
        if (
            self.look_up(session)[0].title is None
        ):  # A title with no journal would mean that records are lost.
            JournalFile(journal_path(self._path, session)).fill(())
        self._sql.execute("UPDATE sessions SET title = ? WHERE id = ?", (title, session))

    def look_up(self, session: str) -> tuple[SessionInfo, bool]:
        """Claims nothing. Also tells whether any runtime has the session open."""
        if not (found := list(self._find("id = ?", session))):
            raise UnknownSessionError(unknown(session))
        ((info, owner),) = found
        return info, owner is not None and self._owner.is_alive(owner)

    def release(self, session: str) -> None:
        self._sql.execute(
            "UPDATE sessions SET owner = NULL WHERE id = ? AND owner = ?", (session, self._owner.name)
        )

    def relocate(self, session: str, cwd: str, additional: Sequence[str]) -> None:
        self._sql.execute(
            "UPDATE sessions SET cwd = ?, additional = ? WHERE id = ?", (cwd, _json(additional), session)
        )

    def choose(self, session: str, choices: Choices) -> None:
        self._sql.execute("UPDATE sessions SET choices = ? WHERE id = ?", (_json(choices), session))

    def touch(self, session: str, title: str | None, when: float) -> None:
        self._sql.execute(
            "UPDATE sessions SET title = coalesce(title, ?), updated = ? WHERE id = ?", (title, when, session)
        )

    def sessions(
        self,
        cwd: str | None,
        unused: bool = True,
        limit: int | None = None,
        after: tuple[datetime, str] | None = None,
    ) -> list[SessionInfo]:
        """As ``Runtime.list_sessions``."""
        start = ((after[0].astimezone(UTC) - _EPOCH) // _MICROSECOND, after[1]) if after else (math.inf, "")
        found = self._find("cwd = coalesce(?, cwd) AND (micros, id) < (?, ?)", cwd, *start)
        with contextlib.closing(found):
            wanted = (info for info, owner in found if unused or self._is_in_use(info, owner))
            return list(itertools.islice(wanted, limit))

    def delete(self, session: str) -> None:
        """The journal goes first: that needs no room on the disk, and makes some for the rest."""
        with schema.transaction(self._sql):
            self._exists_unowned(session)
            journal_path(self._path, session).unlink(missing_ok=True)
            self._sql.execute("DELETE FROM sessions WHERE id = ?", (session,))
        try:
            schema.scrub(self._sql)
        except sqlite3.OperationalError as error:
            raise StoreError(
                f"The session is deleted, but its title may remain in {self._path}: {error}. "
                "Delete it again to erase that."
            ) from None

    def close(self) -> None:
        self._sql.close()
        self._owner.close()

    def _exists_unowned(self, session: str) -> bool:
        row = self._sql.execute("SELECT owner FROM sessions WHERE id = ?", (session,)).fetchone()
        if row and row[0] not in (None, self._owner.name) and self._owner.is_alive(row[0]):
            raise BusyError(f"The session {session} is open in another process. Close it there first.")
        return row is not None

    def _is_in_use(self, info: SessionInfo, owner: str | None) -> bool:
        """Whether it was prompted or is open. A prompt without text gives no title, but leaves records."""
        if info.title is not None or journal_path(self._path, info.id).exists():
            return True
        return owner is not None and (owner == self._owner.name or self._owner.is_alive(owner))

    def _find(self, condition: str, *values: object) -> Generator[tuple[SessionInfo, str | None]]:
        """Each with its owner, newest first."""
        query = (
            "SELECT id, cwd, title, CAST(round(updated * 1e6) AS INTEGER) AS micros, additional, owner "
            f"FROM sessions WHERE {condition} ORDER BY micros DESC, id DESC"
        )
        with contextlib.closing(self._sql.execute(query, values)) as rows:
            for session, cwd, title, micros, more, owner in rows:
                additional = msgspec.json.decode(more, type=tuple[str, ...])
                yield SessionInfo(session, cwd, title, _EPOCH + micros * _MICROSECOND, additional), owner


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
        if _is_damage(error):
            raise StoreError(
                f"The session store {path} is damaged: {error}. It was left as it is. "
                f"To start a new one, move {path.name}* and the folder journals away. Or pass --no-store."
            ) from None
        raise StoreError(
            f"Sessions cannot be stored in {path}: {error}. "
            "Check the space and the permissions there, set ANVIL_HOME, or pass --no-store."
        ) from None


def _is_damage(error: Exception) -> bool:
    """SQLite's plain error code means a missing table or column, and no code a text that is not UTF-8."""
    if isinstance(error, sqlite3.OperationalError):
        return getattr(error, "sqlite_errorcode", None) in (None, sqlite3.SQLITE_ERROR)
    return not isinstance(error, OSError)
