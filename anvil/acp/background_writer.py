"""Writes to a descriptor from a thread of its own, so that a reader who stalls holds up nobody else."""

from __future__ import annotations

import os
import select
import threading
from collections.abc import Callable

HIGH_WATER = 1024 * 1024


class BackgroundWriter:
    """It takes whatever it is given. Producers that can wait should do so while it ``is_behind``."""

    def __init__(self, descriptor: int, on_broken: Callable[[], object] = lambda: None) -> None:
        self._descriptor = descriptor
        self._on_broken = on_broken
        self._lock = threading.Lock()
        self._filled = threading.Condition(self._lock)
        self._drained = threading.Condition(self._lock)
        self._pieces: list[bytes] = []
        self._backlog = 0
        self._broken = False
        self._resumers: list[Callable[[], object]] = []
        threading.Thread(target=self._pump, name="anvil-writer", daemon=True).start()

    def write(self, data: bytes) -> None:
        with self._lock:
            if not self._broken:
                self._pieces.append(data)
                self._backlog += len(data)
                self._filled.notify()

    @property
    def is_behind(self) -> bool:
        return self._backlog > HIGH_WATER

    def throttle(self, pause: Callable[[], object], resume: Callable[[], object]) -> None:
        """If it is behind, call ``pause`` now and ``resume`` once it has caught up."""
        with self._lock:
            if self.is_behind and resume not in self._resumers:
                pause()
                self._resumers.append(resume)

    def wait(self, backlog: int = HIGH_WATER, timeout: float | None = None) -> None:
        """Block until at most this many bytes are unwritten."""
        with self._lock:
            self._drained.wait_for(lambda: self._backlog <= backlog, timeout)

    def _pump(self) -> None:
        while not self._broken:
            with self._lock:
                self._filled.wait_for(lambda: self._pieces)
                data, self._pieces = b"".join(self._pieces), []
            delivered = self._write_all(memoryview(data))
            with self._lock:
                self._broken = not delivered
                self._backlog = self._backlog - len(data) if delivered else 0
                while self._resumers and not self.is_behind:
                    self._resumers.pop()()
                self._drained.notify_all()
        self._on_broken()

    def _write_all(self, data: memoryview) -> bool:
        while data:
            try:
                data = data[write_some(self._descriptor, data) :]
            except OSError:
                return False
        return True


def write_some(descriptor: int, data: bytes | memoryview) -> int:
    """As ``os.write``, but it waits for room even on a non-blocking descriptor, such as Node.js hands out."""
    while True:
        try:
            return os.write(descriptor, data)
        except BlockingIOError:
            select.select([], [descriptor], [])
