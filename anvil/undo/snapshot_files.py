"""The snapshots in the data folder: a ZIP file for each call that changed something.

One holds the call's changes, and the old and new content of those files alone. The journal says which are
complete. There is no lock and no index, so a kill leaves nothing that could stop the next snapshot.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from anvil.core.errors import UndoError
from anvil.undo.changes import BLOCK_BYTES, Change, Read, has_content
from anvil.workspace.removal import remove_if_empty

MAX_TOTAL_BYTES = 1 << 30
PRUNE_AFTER_BYTES = 16 << 20

_BLOCK = 4096
_UNREADABLE = "The snapshot of the last prompt cannot be read."
_CHANGES = "changes.json"
_TALLY = "written"  # It grows by a byte for each block that any process writes.


class Snapshot(msgspec.Struct, frozen=True):
    """What one call changed, in a session whose directory was ``cwd``."""

    cwd: str
    changes: Sequence[Change]


def save(path: Path, snapshot: Snapshot, read: Read) -> None:
    """Write a snapshot into its session's folder. Older files may be removed to make up for it."""
    states = (state for change in snapshot.changes for state in (change.before, change.after))
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                archive.writestr(_CHANGES, json.dumps(msgspec.to_builtins(snapshot)))  # Takes any name.
                for digest in dict.fromkeys(state.digest for state in states if state and has_content(state)):
                    with archive.open(digest, "w") as member:
                        member.writelines(read(digest))
            _tally(path.parent.parent, file.tell())
    except OSError:
        path.unlink(missing_ok=True)
        raise


def load(path: Path) -> Snapshot:
    """Read the changes of a snapshot. Raises ``UndoError``."""
    with _readable(), _checked(path), zipfile.ZipFile(path) as archive:
        return msgspec.convert(json.loads(archive.read(_CHANGES)), Snapshot)


@contextlib.contextmanager
def reading(paths: Iterable[Path]) -> Iterator[Read]:
    """Give a function that reads any content of these snapshots. Raises ``UndoError``."""
    homes: dict[str, Path] = {}
    for path in paths:
        with _readable(), _checked(path), zipfile.ZipFile(path) as archive:
            homes |= dict.fromkeys(archive.namelist(), path)
    opened = functools.lru_cache(16)(zipfile.ZipFile)  # One closes when it is dropped.

    def read(digest: str) -> Iterator[bytes]:
        if digest not in homes:
            raise UndoError(f"{_UNREADABLE} The content of a file is missing.")
        with _checked(homes[digest]), opened(homes[digest]).open(digest) as member:
            yield from iter(lambda: member.read(BLOCK_BYTES), b"")

    try:
        with _readable():
            yield read
    finally:
        opened.cache_clear()


def _tally(folder: Path, size: int) -> None:
    """Count what was written, and prune once that is enough. Adding up every session's files is slow."""
    with open(folder / _TALLY, "ab") as tally:
        tally.write(bytes(size // _BLOCK + 1))
        if tally.tell() * _BLOCK >= PRUNE_AFTER_BYTES:
            tally.truncate(0)
            _prune(folder)


def _prune(folder: Path) -> None:
    files = []
    for path in folder.glob("*/*.zip"):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            files.append((status.st_mtime_ns, max(status.st_size, _BLOCK), path))
    room = MAX_TOTAL_BYTES - PRUNE_AFTER_BYTES
    for _, size, path in sorted(files, reverse=True):
        if (room := room - size) < 0:
            path.unlink(missing_ok=True)
            remove_if_empty(path.parent)


@contextlib.contextmanager
def _checked(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, msgspec.ValidationError):
        raise UndoError(f"{_UNREADABLE} {path} is damaged.") from None


@contextlib.contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        gone = "The snapshot of the last prompt is gone. Old ones are removed to make room."
        raise UndoError(gone) from None
    except OSError as error:
        raise UndoError(f"{_UNREADABLE} {error}") from None
