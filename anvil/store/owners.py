"""Tells whether the runtime that claimed something is still alive.

Each runtime holds a lock on one file, which the kernel drops however the process ends. A lock for each
session would cost a descriptor for each, and a process id can be reused.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path


class Owner:
    """This runtime's lock, in ``folder``."""

    def __init__(self, folder: Path) -> None:
        self.name = os.urandom(8).hex()
        self._folder = folder
        folder.mkdir(0o700, exist_ok=True)
        with self.alone():  # Or another runtime might take the new file for stale before it is locked.
            for stale in [name for name in os.listdir(folder) if not self.is_alive(name)]:
                (folder / stale).unlink(missing_ok=True)
            self._descriptor = os.open(folder / self.name, os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Keep every other runtime out of this block."""
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def is_alive(self, name: str) -> bool:
        try:
            with open(self._folder / name, "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def close(self) -> None:
        with contextlib.suppress(OSError):
            (self._folder / self.name).unlink()
        os.close(self._descriptor)
