"""A thread that does one job at a time, in the order given."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable


class Chores:
    def __init__(self, delay: float = 0) -> None:
        """No job starts sooner than ``delay`` seconds after it was added."""
        self._delay = delay
        self._jobs: queue.SimpleQueue[tuple[float, Callable[[], object]]] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="anvil-chores", daemon=True).start()

    def add(self, job: Callable[[], object]) -> None:
        """The job must not raise."""
        self._jobs.put((time.monotonic() + self._delay, job))

    def wait(self, timeout: float) -> None:
        """Wait for the jobs added so far."""
        done = threading.Event()
        self.add(done.set)
        done.wait(timeout)

    def _work(self) -> None:
        while True:
            due, job = self._jobs.get()
            if (early := due - time.monotonic()) > 0:
                time.sleep(early)
            job()
            del job  # It may be all that keeps a closed session in memory.
