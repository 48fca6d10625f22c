"""The index of one data folder's sessions. It holds none of their text but a title, so it stays small."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from anvil.core.errors import BusyError, ClosedError, StoreError, UnknownSessionError, UsageError
from anvil.locks import Owner
from anvil.store import schema
from anvil.store.info import Choices, SessionInfo, unknown
from anvil.store.journal_file import JournalFile, journal_path

T = TypeVar("T")

logger = logging.getLogger("anvil")

_Job = tuple[Callable[["SessionIndex"], object], Future[Any]]
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_ROOM_TO_OPEN = 1 << 16  # SQLite's side files take this much before anything can be read.


class Store:
    """One runtime's access to the store. The index has a thread, which serves requests in the order made."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._index = SessionIndex(path)
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._open = True
        self._thread = threading.Thread(target=self._serve, name="anvil-store", daemon=True)
        self._thread.start()

    def journal_file(self, session: str) -> JournalFile:
        return JournalFile(journal_path(self._path, session))

    def explained(self) -> contextlib.AbstractContextManager[None]:
        return explained(self._path)

    def query(self, ask: Callable[[SessionIndex], T]) -> T:
        """Run a function on the index's thread, after all earlier ones, and wait for it."""
        answer: Future[T] = Future()
        if not self._submit((ask, answer)):
            raise ClosedError("The runtime is closed.")
        return answer.result()

    def post(self, change: Callable[[SessionIndex], object]) -> None:
        """Queue a function for the index's thread, without waiting. A failure is only logged."""
        answer: Future[object] = Future()
        answer.add_done_callback(_log_failure)
        self._submit((change, answer))

    def close(self, timeout: float) -> None:
        with self._lock:
            self._open = False
            self._jobs.put(None)
        self._thread.join(timeout)

    def _submit(self, job: _Job) -> bool:
        with self._lock:
            if self._open:
                self._jobs.put(job)
            return self._open

    def _serve(self) -> None:
        for ask, answer in iter(self._jobs.get, None):
            try:
                with self.explained():
                    answer.set_result(ask(self._index))
            except Exception as error:
                answer.set_exception(error)
        self._index.close()


def make_room_to_delete(path: Path, session: str) -> None:
    """Delete a session's journal at once if the disk is so full that the index could not be opened.

    The index has no shared memory only while no process uses it. So nobody has the session open.
    """
    with explained(path):
        disk, shared_memory = os.statvfs(path), Path(f"{path}-shm")
        in_use = shared_memory.exists() and shared_memory.stat().st_size >= _ROOM_TO_OPEN // 2
        if disk.f_bavail * disk.f_frsize < _ROOM_TO_OPEN and not in_use:
            journal_path(path, session).unlink(missing_ok=True)


def _log_failure(done: Future[object]) -> None:
    if error := done.exception():
        logger.warning("%s", error)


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
        insert = (
            "INSERT OR IGNORE INTO sessions (id, cwd, additional, choices, updated, owner) "
            "VALUES (?, ?, ?, '{}', ?, ?)"
        )
        row = session, cwd, _json(additional), time.time(), self._owner.name
        if os.path.lexists(journal_path(self._path, session)) or not self._sql.execute(insert, row).rowcount:
            raise UsageError(f"A session with the id {session!r:.100} exists. Load it, or delete it first.")

    def claim(self, session: str) -> tuple[SessionInfo, Choices]:
        with schema.transaction(self._sql):
            if not self._exists_unowned(session):
                raise UnknownSessionError(unknown(session))
            self._update(session, "owner = ?", self._owner.name)
            return self.look_up(session)[0], self.choices(session)

    def choices(self, session: str) -> Choices:
        row = self._sql.execute("SELECT choices FROM sessions WHERE id = ?", (session,)).fetchone()
        return msgspec.json.decode(row[0] if row else "{}", type=Choices)

    def rename(self, session: str, title: str) -> None:
        if self.look_up(session)[0].title is None:  # A title with no journal would mean lost records.
            JournalFile(journal_path(self._path, session)).fill(())
        self._update(session, "title = ?", title)

    def look_up(self, session: str) -> tuple[SessionInfo, bool]:
        """Return a session's entry and whether any runtime has it open, without claiming it."""
        if not (found := list(self._find("id = ?", session))):
            raise UnknownSessionError(unknown(session))
        ((info, owner),) = found
        return info, owner is not None and self._owner.is_alive(owner)

    def release(self, session: str) -> None:
        self._sql.execute(
            "UPDATE sessions SET owner = NULL WHERE id = ? AND owner = ?", (session, self._owner.name)
        )

    def relocate(self, session: str, cwd: str, additional: Sequence[str]) -> None:
        self._update(session, "cwd = ?, additional = ?", cwd, _json(additional))

    def choose(self, session: str, choices: Choices) -> None:
        self._update(session, "choices = ?", _json(choices))

    def touch(self, session: str, title: str | None, when: float) -> None:
        self._update(session, "title = coalesce(title, ?), updated = ?", title, when)

    def sessions(
        self, cwd: str | None, unused: bool, limit: int | None, after: tuple[datetime, str] | None
    ) -> list[SessionInfo]:
        """List sessions, with the arguments of ``Runtime.list_sessions``."""
        start = ((after[0].astimezone(UTC) - _EPOCH) // _MICROSECOND, after[1]) if after else (math.inf, "")
        found = self._find("cwd = coalesce(?, cwd) AND (micros, id) < (?, ?)", cwd, *start)
        with contextlib.closing(found):
            wanted = (info for info, owner in found if unused or self._is_in_use(info, owner))
            return list(itertools.islice(wanted, limit))

    def delete(self, session: str) -> None:
        """Erase a session. Its journal goes first, which needs no room on the disk and makes some."""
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

    def _update(self, session: str, assignments: str, *values: object) -> None:
        self._sql.execute(f"UPDATE sessions SET {assignments} WHERE id = ?", (*values, session))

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
        """Yield the matching sessions, each with its owner, newest first."""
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
    """Turn a failure of the disk or of SQLite into a ``StoreError`` that says what to do."""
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
    """Whether an error shows a damaged index.

    SQLite's plain error code means a missing table or column, and no code a text that is not UTF-8.
    """
    if isinstance(error, sqlite3.OperationalError):
        return getattr(error, "sqlite_errorcode", None) in (None, sqlite3.SQLITE_ERROR)
    return not isinstance(error, OSError)
