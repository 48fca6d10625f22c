"""The queries. One thread at a time may use a ``Database``."""

from __future__ import annotations

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from actors.records import PromptEnded, Record, Text, UserMessage
from anvil.errors import BusyError, StoreError, UnknownSessionError
from anvil.store import schema
from anvil.store.info import Choices, SessionInfo
from anvil.store.owners import Owner

TITLE_LENGTH = 80

Row = tuple[str, str | None, Record]  # A session, a lane and a record.

_INSERT_RECORDS = "INSERT INTO records (session, lane, body) VALUES {}"
_TOUCH_SESSIONS = """
    WITH news (session, start, time) AS (VALUES {})
    UPDATE sessions SET (title, updated) = (SELECT coalesce(title, start), time FROM news WHERE session = id)
    WHERE id IN (SELECT session FROM news)"""
_ROWS_AT_ONCE = 300


class Database:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self.explained(), contextlib.ExitStack() as undo:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._owner = Owner(path.parent / "locks")
            undo.callback(self._owner.close)
            with self._owner.alone():
                self._sql = schema.connect(path)
            undo.pop_all()

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turn a failure of the disk or the file into a message for the user."""
        try:
            yield
        except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
            if _is_damage(error):
                raise StoreError(
                    f"The session store {self._path} is damaged: {error}. It was left as it is. "
                    f"To start a new one, move {self._path.name}* away. Or pass --no-store."
                ) from None
            raise StoreError(
                f"Sessions cannot be stored in {self._path}: {error}. "
                "Check the space and the permissions there, set ANVIL_HOME, or pass --no-store."
            ) from None

    def create(self, session: str, cwd: str, additional: Sequence[str]) -> None:
        self._sql.execute(
            "INSERT INTO sessions (id, cwd, additional, choices, updated, owner) "
            "VALUES (?, ?, ?, '{}', ?, ?)",
            (session, cwd, _json(additional), time.time(), self._owner.name),
        )

    def claim(self, session: str) -> tuple[SessionInfo, Choices]:
        with schema.transaction(self._sql):
            if not self._exists_unowned(session):
                raise UnknownSessionError(f"No stored session has the id {session!r:.100}.")
            self._sql.execute("UPDATE sessions SET owner = ? WHERE id = ?", (self._owner.name, session))
            (choices,) = self._sql.execute("SELECT choices FROM sessions WHERE id = ?", (session,)).fetchone()
            return self._find("id = ?", session)[0], msgspec.json.decode(choices, type=Choices)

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

    def append(self, rows: Sequence[Row]) -> None:
        """All or none, in as few statements as can be. After each, this thread must queue for the GIL."""
        inserts = [(session, lane, msgspec.json.encode(record)) for session, lane, record in rows]
        titles: dict[str, str | None] = {}
        for session, lane, record in rows:
            if lane is None and isinstance(record, UserMessage | PromptEnded):
                titles[session] = titles.get(session) or _title(record)
        updates = [(session, title, time.time()) for session, title in titles.items()]
        statements = [*_with_values(_INSERT_RECORDS, inserts), *_with_values(_TOUCH_SESSIONS, updates)]
        with schema.transaction(self._sql) if len(statements) > 1 else contextlib.nullcontext():
            for statement, values in statements:
                self._sql.execute(statement, values)

    def records(self, session: str, lanes: bool) -> list[tuple[str | None, Record]]:
        decode = msgspec.json.Decoder(Record).decode
        rows = self._sql.execute(
            "SELECT lane, CAST(body AS BLOB) FROM records "
            "WHERE session = ? AND (? OR lane IS NULL) ORDER BY id",
            (session, lanes),
        )
        try:
            return [(lane, decode(body)) for lane, body in rows.fetchall()]
        except (msgspec.DecodeError, UnicodeError) as error:
            raise StoreError(
                f"A record of the session {session} in {self._path} is damaged: {error}. "
                "It was left as it is. Other sessions do not depend on it."
            ) from None

    def sessions(self, cwd: str | None) -> list[SessionInfo]:
        return self._find("cwd = coalesce(?, cwd)", cwd)

    def delete(self, session: str) -> None:
        with schema.transaction(self._sql):
            if self._exists_unowned(session):
                self._sql.execute("DELETE FROM records WHERE session = ?", (session,))
                self._sql.execute("DELETE FROM sessions WHERE id = ?", (session,))
        try:
            self._scrub()
        except sqlite3.OperationalError as error:
            raise StoreError(
                f"The session is deleted, but some of its text may remain in {self._path}: {error}. "
                "Delete it again to erase that."
            ) from None

    def close(self) -> None:
        self._sql.close()
        self._owner.close()

    def _scrub(self) -> None:
        """Deleted text lives on in the write-ahead log, and wherever SQLite once moved a row out of a page.

        ``secure_delete`` does not reach those old copies. Only rebuilding the file does.
        """
        self._sql.execute("VACUUM")
        for _ in range(3):
            if not self._sql.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                return
            time.sleep(0.1)  # Another process is at its own checkpoint.
        raise sqlite3.OperationalError("another program is reading it")

    def _exists_unowned(self, session: str) -> bool:
        row = self._sql.execute("SELECT owner FROM sessions WHERE id = ?", (session,)).fetchone()
        if row and row[0] not in (None, self._owner.name) and self._owner.is_alive(row[0]):
            raise BusyError(f"The session {session} is open in another process. Close it there first.")
        return row is not None

    def _find(self, condition: str, value: str | None) -> list[SessionInfo]:
        rows = self._sql.execute(
            "SELECT id, cwd, title, updated, additional FROM sessions "
            f"WHERE {condition} ORDER BY updated DESC",
            (value,),
        )
        return [
            SessionInfo(
                session,
                cwd,
                title,
                datetime.fromtimestamp(updated, UTC),
                msgspec.json.decode(more, type=tuple[str, ...]),
            )
            for session, cwd, title, updated, more in rows.fetchall()
        ]


def _with_values(
    template: str, rows: Sequence[tuple[object, object, object]]
) -> Iterator[tuple[str, list[object]]]:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        some = rows[start : start + _ROWS_AT_ONCE]
        yield template.format(", ".join(["(?, ?, ?)"] * len(some))), [value for row in some for value in row]


def _is_damage(error: Exception) -> bool:
    """SQLite's plain error code means a missing table or column, and no code a text that is not UTF-8."""
    if isinstance(error, sqlite3.OperationalError):
        return getattr(error, "sqlite_errorcode", None) in (None, sqlite3.SQLITE_ERROR)
    return not isinstance(error, OSError)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _title(record: Record) -> str | None:
    parts = record.parts if isinstance(record, UserMessage) else ()
    words = (word for part in parts if isinstance(part, Text) for word in part.text[:1000].split())
    return " ".join(words)[:TITLE_LENGTH] or None
