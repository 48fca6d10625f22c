"""The folders that copies and sandboxes live in. By their locks, any runtime can tell which a crash left."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from anvil.locks import Owner
from anvil.workspace.removal import remove

_LOCKS = "locks"


class Scratch:
    """Hands out folders under ``home``, and removes them. Any thread may use it.

    They lie in one folder that has the name of a lock, which is held for as long as there are any.
    """

    def __init__(self, home: Path) -> None:
        self._home = home
        self._lock = threading.Lock()
        self._owner: Owner | None = None
        self._in_use: set[Path] = set()
        self._sweepers: list[threading.Thread] = []
        with contextlib.suppress(OSError), contextlib.closing(Owner(home / _LOCKS)) as owner:
            for name in os.listdir(home):
                if name != _LOCKS and not owner.is_alive(name):  # A crash has left it.
                    remove(home / name)

    def claim(self) -> Path:
        with self._lock:
            self._home.mkdir(0o700, parents=True, exist_ok=True)
            self._owner = self._owner or Owner(self._home / _LOCKS)
            folder = Path(os.path.realpath(self._home), self._owner.name, os.urandom(4).hex())
            self._in_use.add(folder)
            folder.mkdir(0o700, parents=True)
            return folder

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        folder = self.claim()
        try:
            yield folder
        finally:
            self.release(folder)

    def release(self, folder: Path, first: Callable[[], object] = lambda: None) -> None:
        """Remove a folder in the background, since that can take seconds. ``first`` runs before."""

        def sweep() -> None:
            first()
            self._give_up(folder)

        sweeper = threading.Thread(target=sweep, name="anvil-worktrees", daemon=True)
        with self._lock:
            sweeper.start()
            self._sweepers = [*filter(threading.Thread.is_alive, self._sweepers), sweeper]

    def close(self) -> None:
        for sweeper in self._sweepers:
            sweeper.join()
        for folder in self._in_use.copy():
            self._give_up(folder)

    def _give_up(self, folder: Path) -> None:
        remove(folder)
        with self._lock:
            self._in_use.discard(folder)
            if self._owner and not self._in_use:
                remove(folder.parent)
                self._owner.close()
                self._owner = None
