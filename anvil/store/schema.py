"""The stored format, and how a database is brought up to it.

To change the format, append a migration; never edit one. Then store a sample of the new format beside the old
ones in tests/store/fixtures, all of which every release must open.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from anvil.errors import StoreError

APPLICATION_ID = 0x416E766C  # "Anvl"
BUSY_SECONDS = 10

# The statements at index N turn format N into format N + 1.
MIGRATIONS: Sequence[Sequence[str]] = (
    (
        f"PRAGMA application_id = {APPLICATION_ID}",
        """CREATE TABLE sessions (
            id TEXT PRIMARY KEY,
            cwd TEXT NOT NULL,
            additional TEXT NOT NULL,  -- a JSON list of directories
            choices TEXT NOT NULL,     -- Choices, as JSON
            title TEXT,
            updated REAL NOT NULL,     -- seconds since 1970
            owner TEXT                 -- the lock of the runtime that last opened it
        )""",
        """CREATE TABLE records (
            id INTEGER PRIMARY KEY,
            session TEXT NOT NULL,
            lane TEXT,                 -- null for the root
            body BLOB NOT NULL         -- a Record, as JSON
        )""",
        "CREATE INDEX records_by_session ON records (session)",
    ),
)


def connect(path: Path, migrations: Sequence[Sequence[str]] = MIGRATIONS) -> sqlite3.Connection:
    """Open or create the database. The caller keeps other processes from doing so at the same time."""
    _refuse_stump(path)
    with contextlib.suppress(FileExistsError):
        # SQLite gives its side files this mode too. O_EXCL also matters because closing any descriptor of a
        # database that this process has open would drop SQLite's locks on it.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    database = sqlite3.connect(
        path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, cached_statements=16
    )
    try:
        version = _version(database, path, len(migrations))
        # A commit survives a kill without waiting for the disk.
        database.execute("PRAGMA synchronous = NORMAL")
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA secure_delete = ON")
        database.execute("PRAGMA cache_size = -500")
        if version < len(migrations):
            with transaction(database):
                for migration in migrations[version:]:
                    for statement in migration:
                        database.execute(statement)
                database.execute(f"PRAGMA user_version = {len(migrations)}")
    except BaseException:
        database.close()
        raise
    return database


@contextlib.contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield


def _refuse_stump(path: Path) -> None:
    """SQLite takes a file of under two bytes for a new one, and deletes the log that lies beside it."""
    with contextlib.suppress(FileNotFoundError):
        size = path.stat().st_size
        if size == 1 or (size == 0 and os.path.getsize(f"{path}-wal")):
            raise sqlite3.DatabaseError("it has been cut short")


def _version(database: sqlite3.Connection, path: Path, newest: int) -> int:
    """Only reads, so that a file which is not ours to change stays as it is."""
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > newest:
        raise StoreError(
            f"{path} was written by a newer release of Anvil (format version {version}; this one reads up to "
            f"{newest}). Upgrade Anvil. The file was left as it is."
        )
    is_ours = database.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID
    if not is_ours and database.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise sqlite3.DatabaseError("it is the database of another program")
    return version
