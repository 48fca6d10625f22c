"""What the store knows of a session besides its records, and how it words a failure of the disk."""

from __future__ import annotations

import contextlib
import sqlite3
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import msgspec

from anvil.core.errors import StoreError
from anvil.core.tool import PermissionMode


class SessionInfo(msgspec.Struct, frozen=True):
    """A stored session. ``title`` is the start of its first prompt."""

    id: str
    cwd: str
    title: str | None
    updated_at: datetime
    additional_directories: tuple[str, ...] = ()


def unknown(session: str) -> str:
    return f"No stored session has the id {session!r:.100}."


class Choices(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the user chose while the session was open. Part of the stored format."""

    permission_mode: PermissionMode | None = None
    model: str | None = None
    reasoning_effort: str | None = None


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
        if _is_damage(error):
            raise StoreError(
                f"The session store {path} is damaged: {error}. It was left as it is. "
                f"To start a new one, move {path.name}* and the folder journals away. Or pass --no-store."
            ) from None
        raise StoreError(
            f"Sessions cannot be stored in {path}: {error}. "
            "Check the space and the permissions there, set ANVIL_HOME, or pass --no-store."
        ) from None


def _is_damage(error: Exception) -> bool:
    """SQLite's plain error code means a missing table or column, and no code a text that is not UTF-8."""
    if isinstance(error, sqlite3.OperationalError):
        return getattr(error, "sqlite_errorcode", None) in (None, sqlite3.SQLITE_ERROR)
    return not isinstance(error, OSError)
