"""The store's one thread, which serves every session of a runtime in the order asked."""

from __future__ import annotations

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from actors.errors import explain
from actors.records import Record, Value
from anvil.errors import AnvilError, ClosedError
from anvil.store.database import Database, Row

T = TypeVar("T")

logger = logging.getLogger("anvil")


class _Write(Value, frozen=True):
    rows: list[Row]
    then: Callable[[str | None], object] | None


class _Query(Value, frozen=True):
    ask: Callable[[Database], object]
    answer: Future[Any]


class Store:
    def __init__(self, path: Path) -> None:
        self._database = Database(path)
        self._jobs: queue.SimpleQueue[_Write | _Query | None] = queue.SimpleQueue()
        # Rows that failed stay here and go first next time. So a full disk leaves no hole in a session.
        self._unwritten: list[Row] = []
        self._lock = threading.Lock()
        self._open = True
        self._thread = threading.Thread(target=self._serve, name="anvil-store", daemon=True)
        self._thread.start()

    def write(
        self,
        session: str,
        lane: str | None,
        records: Sequence[Record],
        then: Callable[[str | None], object] | None = None,
    ) -> None:
        """As ``Journal.write``."""
        if not self._submit(_Write([(session, lane, record) for record in records], then)) and then:
            then("The runtime is closed.")

    def query(self, ask: Callable[[Database], T]) -> T:
        """Run a function on the store's thread, after all earlier writes, and wait for it."""
        answer: Future[T] = Future()
        if not self._submit(_Query(ask, answer)):
            raise ClosedError("The runtime is closed.")
        return answer.result()

    def post(self, change: Callable[[Database], object]) -> None:
        """As ``query``, without waiting. A failure is only logged."""
        answer: Future[object] = Future()
        answer.add_done_callback(_log_failure)
        self._submit(_Query(change, answer))

    def release(self, session: str) -> None:
        """Let other processes open a session. What could not be written by now is given up."""

        def release(database: Database) -> None:
            if any(row[0] == session for row in self._unwritten) and (cause := self._flush()):
                logger.warning("The end of session %s is lost. %s", session, cause)
                self._unwritten = [row for row in self._unwritten if row[0] != session]
            database.release(session)

        try:
            self.query(release)
        except AnvilError as error:
            logger.warning("%s", error)

    def close(self, timeout: float) -> None:
        with self._lock:
            self._open = False
            self._jobs.put(None)
        self._thread.join(timeout)

    def _submit(self, job: _Write | _Query) -> bool:
        with self._lock:
            if self._open:
                self._jobs.put(job)
            return self._open

    def _serve(self) -> None:
        batch: list[_Write] = []
        while True:
            job = self._jobs.get()
            if isinstance(job, _Write):
                batch.append(job)
                if not self._jobs.empty():
                    continue  # Under load, many sessions share one commit.
            self._commit(batch)
            batch = []
            if isinstance(job, _Query):
                self._answer(job)
            elif job is None:
                return self._database.close()

    def _commit(self, batch: list[_Write]) -> None:
        if batch:
            self._unwritten += [row for write in batch for row in write.rows]
            error = self._flush()
            for write in batch:
                if write.then:
                    write.then(error)

    def _flush(self) -> str | None:
        try:
            with self._database.explained():
                self._database.append(self._unwritten)
        except Exception as error:
            return explain(error)
        self._unwritten = []
        return None

    def _answer(self, query: _Query) -> None:
        try:
            with self._database.explained():
                query.answer.set_result(query.ask(self._database))
        except Exception as error:
            query.answer.set_exception(error)


def _log_failure(done: Future[object]) -> None:
    if error := done.exception():
        logger.warning("%s", error)
