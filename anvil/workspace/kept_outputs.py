"""The files that hold the output of a session's commands, where it was too long for a result."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import BinaryIO

MAX_OUTPUT_BYTES = 64 << 20
MAX_SESSION_BYTES = 256 << 20
MAX_AGE_SECS = 7 * 24 * 3600


class KeptOutputs:
    """One session's folder, among those of others. Tools may read it. It is made when first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = Path(os.path.realpath(folder))

    def create(self) -> BinaryIO:
        """A new file, for which the oldest make room. Raises ``OSError``."""
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.suppress(OSError):  # Another session may be doing the same.
            self._sweep()
        self.folder.mkdir(0o700, exist_ok=True)
        return open(self.folder / f"{os.urandom(4).hex()}.txt", "xb", buffering=0)

    def finish(self, file: BinaryIO) -> str:
        """Close the file and name it for its content, so that the same output gives the same result."""
        import hashlib

        file.close()
        with contextlib.suppress(OSError), open(file.name, "rb") as kept:
            named = self.folder / f"{hashlib.file_digest(kept, 'sha256').hexdigest()[:16]}.txt"
            return str(Path(file.name).replace(named))
        return file.name

    def own_copy(self, path: Path) -> Path:
        """Return this session's copy of another session's output, or the path itself if it has none.

        A fork's replies are copied unchanged, so they name files in the folder of a session that may be gone.
        """
        if path.parts[:-2] == self.folder.parts[:-1] and os.path.isfile(self.folder / path.name):
            return self.folder / path.name
        return path

    def remove(self) -> None:
        _remove(self.folder)

    def _sweep(self) -> None:
        for folder in self.folder.parent.iterdir():
            if folder.stat().st_mtime < time.time() - MAX_AGE_SECS:
                _remove(folder)
        room = MAX_SESSION_BYTES - MAX_OUTPUT_BYTES
        for file in sorted(self.folder.iterdir(), key=os.path.getmtime, reverse=True):
            if (room := room - file.stat().st_size) < 0:
                file.unlink()


def _remove(folder: Path) -> None:
    with contextlib.suppress(OSError):
        for file in folder.iterdir():
            file.unlink(missing_ok=True)
        folder.rmdir()
