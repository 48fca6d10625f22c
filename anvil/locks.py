"""Every lock between processes. Each is an ``flock``, so it ends with its process however that ends.

Writers lock folders themselves, which leaves no file and needs no shared home. A writer locks its folder
exclusively and each folder above it shared. That excludes whoever writes in, above or below that folder, even
from a workspace that starts elsewhere.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.file_names import escape

PATIENCE_SECS = 30

_held = threading.local()


@contextlib.contextmanager
def file_lock(path: Path, *, shared: bool = False, wait: CancelToken | bool = True) -> Iterator[None]:
    """Hold the lock of a folder, or of a file that is made if it is missing.

    A token as ``wait`` can cancel the wait. With False, a lock that is taken raises ``BlockingIOError``.
    """
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o600)
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        while True:
            try:
                fcntl.flock(descriptor, kind if wait is True else kind | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if isinstance(wait, bool):
                    raise
                wait.wait(0.02)
                wait.raise_if_cancelled()
        yield
    finally:
        _release(descriptor)


def is_locked(path: Path) -> bool:
    """Tell whether a living process holds a file's lock exclusively."""
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


@contextlib.contextmanager
def acquired(lock: threading.Lock | threading.Semaphore, token: CancelToken) -> Iterator[None]:
    """Hold a lock of this process, in a wait that can be cancelled."""
    while not lock.acquire(timeout=0.05):
        token.raise_if_cancelled()
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def locked(folder: Path, token: CancelToken) -> Iterator[None]:
    """Be the only Anvil writer at or below a resolved folder, which need not exist. Hold it briefly.

    Inside the block, the same thread may lock that folder or one below it again. Raises ``OSError``,
    ``CancelledError``, and ``ToolError`` if the wait is too long.
    """
    outer: Path | None = getattr(_held, "folder", None)
    if outer and folder.is_relative_to(outer):
        yield
        return
    with _acquire(folder, token):
        _held.folder = folder
        try:
            yield
        finally:
            _held.folder = outer


def nearest_folder(path: str) -> str:
    """The path if it is a folder, or else the nearest one above it."""
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


def _acquire(folder: Path, token: CancelToken) -> contextlib.ExitStack:
    """Take a folder's locks by polling, since a blocked ``flock`` cannot be cancelled."""
    deadline, pause = time.monotonic() + PATIENCE_SECS, 0.0005
    while True:
        with contextlib.ExitStack() as locks:
            if (busy := _try(nearest_folder(str(folder)), locks)) is None:
                return locks.pop_all()
        if time.monotonic() > deadline:
            raise ToolError(f"Another program has held a lock on {escape(busy)} for {PATIENCE_SECS} s.")
        token.wait(pause := min(pause * 2, 0.01))
        token.raise_if_cancelled()


def _try(folder: str, locks: contextlib.ExitStack) -> str | None:
    """Take every lock, from the top down. Returns the folder that is in the way, if one is."""
    names = folder.removesuffix("/").split("/")
    for depth in range(1, len(names) + 1):
        path = "/".join(names[:depth]) or "/"
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except PermissionError:  # A folder that can only be passed through, such as /home may be.
            continue
        except (FileNotFoundError, NotADirectoryError):  # It was there a moment ago.
            return path
        locks.callback(_release, descriptor)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_EX if depth == len(names) else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return path
        except OSError:  # Its file system has no locks.
            continue
    return None


def _release(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # Closing alone would leave the lock to a process forked meanwhile.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


class Owner:
    """Shows that this runtime is alive, by a locked file in ``folder``, so that its claims can name it.

    A lock for each claim would cost a descriptor for each, and a process id can be reused.
    """

    def __init__(self, folder: Path) -> None:
        self.name = os.urandom(8).hex()
        self._folder = folder
        self._held = contextlib.ExitStack()
        folder.mkdir(0o700, exist_ok=True)
        with self.alone():  # Or another runtime might take the new file for stale before it is locked.
            for stale in [name for name in os.listdir(folder) if not self.is_alive(name)]:
                (folder / stale).unlink(missing_ok=True)
            self._held.enter_context(file_lock(folder / self.name))

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """Keep every other runtime out of this block."""
        return file_lock(self._folder)

    def is_alive(self, name: str) -> bool:
        return is_locked(self._folder / name)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            (self._folder / self.name).unlink()
        self._held.close()
