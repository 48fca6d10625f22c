"""The stored sessions of one data folder: an index, and a journal file for each."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from anvil.core.errors import ClosedError
from anvil.store.index import SessionIndex, explained
from anvil.store.journal_file import JournalFile, journal_path

T = TypeVar("T")

logger = logging.getLogger("anvil")

_Job = tuple[Callable[[SessionIndex], object], Future[Any]]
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
        """As ``query``, without waiting. A failure is only logged."""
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
    """On a full disk the index cannot be opened, so the journal that is to be deleted goes first.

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
