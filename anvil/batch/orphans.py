"""Ends the commands that a killed worker left running, so that none can race the job when it goes on.

Each worker holds a lock on a file, and puts the file's name in the environment of all that it starts. A file
that nobody holds belongs to a worker that was killed.
"""

from __future__ import annotations

import contextlib
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from anvil.batch.folders import machine_folder
from anvil.locks import file_lock, is_locked

VARIABLE = "ANVIL_BATCH_WORKER"
PATIENCE_SECS = 10


class Orphans:
    """The workers of this machine, living and dead. Any thread of any process may use it."""

    def __init__(self) -> None:
        self._folder = machine_folder() / "workers"
        self._folder.mkdir(exist_ok=True)
        self._lock = self._folder.with_suffix(".lock")

    @contextlib.contextmanager
    def marking(self) -> Iterator[None]:
        """Inside, this process is a worker. Leave only once its commands have ended."""
        path = self._folder / uuid.uuid4().hex
        with contextlib.ExitStack() as held:
            with file_lock(self._lock):
                held.enter_context(file_lock(path))
            os.environ[VARIABLE] = path.name
            yield
            path.unlink()

    def end(self) -> None:
        """Returns once they are gone, whoever began to end them."""
        if any(map(_is_dead, self._folder.iterdir())):
            with file_lock(self._lock):
                if dead := list(filter(_is_dead, self._folder.iterdir())):
                    _kill_marked({path.name for path in dead})
                for path in dead:
                    path.unlink(missing_ok=True)


def _is_dead(path: Path) -> bool:
    return not is_locked(path) and path.exists()


def _kill_marked(names: set[str]) -> None:
    """A process that has cleared its environment is known by the Unix session that it shares."""
    import psutil

    sessions, deadline = set[int](), time.monotonic() + PATIENCE_SECS
    while time.monotonic() < deadline:
        running = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    running.append((process, session := os.getsid(process.pid)))
                    if process.environ().get(VARIABLE) in names and session != os.getsid(0):
                        sessions.add(session)
        if not (left := [process for process, session in running if session in sessions]):
            return
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
