"""The tables of the index, and how a store is brought up to the newest format.

To change the format, append a migration; never edit one. Then store a sample of the new format beside the old
ones in tests/store/fixtures, all of which every release must open.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from anvil.core.errors import StoreError

APPLICATION_ID = 0x416E766C  # "Anvl"
BUSY_SECONDS = 10

IsAlive = Callable[[str], bool]  # Whether the runtime that claimed a session still runs.
# A statement, or a function that also changes other files. It says how to undo that if a later step fails.
Step = str | Callable[[sqlite3.Connection, Path, IsAlive, contextlib.ExitStack], None]


def _move_records(
    database: sqlite3.Connection, path: Path, is_alive: IsAlive, undo: contextlib.ExitStack
) -> None:
    if database.execute("SELECT 1 FROM sessions").fetchone():
        from anvil.store.from_format_1 import move_records

        move_records(database, path, is_alive, undo)


# The steps at index N turn format N into format N + 1.
MIGRATIONS: Sequence[Sequence[Step]] = (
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
    (_move_records, "DROP TABLE records"),
    (),  # Format 3 adds kinds of record, which an earlier release could not read.
)


def connect(
    path: Path, is_alive: IsAlive, migrations: Sequence[Sequence[Step]] = MIGRATIONS
) -> sqlite3.Connection:
    """Open or create the database. The caller keeps other processes from doing so at the same time."""
    _refuse_truncated(path)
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
        database.execute("PRAGMA secure_delete = OFF")  # It would write a dropped table's size in zeros.
        database.execute("PRAGMA cache_size = -500")
        if version < len(migrations):
            with contextlib.ExitStack() as undo:
                with transaction(database):
                    for step in (step for migration in migrations[version:] for step in migration):
                        if isinstance(step, str):
                            database.execute(step)
                        else:
                            step(database, path, is_alive, undo)
                    database.execute(f"PRAGMA user_version = {len(migrations)}")
                undo.pop_all()
            if version:
                with contextlib.suppress(sqlite3.OperationalError):  # The next delete does it too.
                    scrub(database)
    except BaseException:
        database.close()
        raise
    return database


@contextlib.contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield


def scrub(database: sqlite3.Connection) -> None:
    """Erase deleted text from the write-ahead log, and from wherever SQLite once moved a row out of a page.

    ``secure_delete`` does not reach those old copies. Only rebuilding the file does.
    """
    database.execute("VACUUM")
    for _ in range(3):
        if not database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            return
        time.sleep(0.1)  # Another process is at its own checkpoint.
    raise sqlite3.OperationalError("another program is reading it")


def _refuse_truncated(path: Path) -> None:
    """Refuse a file that was cut to under two bytes. SQLite would take it for new, and delete its log."""
    with contextlib.suppress(FileNotFoundError):
        size = path.stat().st_size
        if size == 1 or (size == 0 and os.path.getsize(f"{path}-wal")):
            raise sqlite3.DatabaseError("it has been cut short")


def _version(database: sqlite3.Connection, path: Path, newest: int) -> int:
    """Return the format's version. It only reads, so that a file which is not ours stays as it is."""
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
