"""Carries a stored session from one machine's store to another's, as the compressed file of its records."""

from __future__ import annotations

import contextlib
import os
import time
import zlib

import anvil
from anvil.config.app_dirs import AppDirs
from anvil.store.journal_file import journal_path
from anvil.store.session_journal import TITLE_LENGTH
from anvil.store.store import SessionIndex, explained


def export(session: str) -> bytes | None:
    """Return None if this machine has no records of the session."""
    with contextlib.suppress(FileNotFoundError):
        return zlib.compress(journal_path(AppDirs.find(os.environ).database, session).read_bytes(), 1)
    return None


def adopt(session: str, cwd: str, title: str, data: bytes) -> None:
    """Store a session here, in place of any earlier copy. Raises ``AnvilError``."""
    database = AppDirs.find(os.environ).database
    with contextlib.closing(SessionIndex(database)) as index, explained(database):
        try:
            index.claim(session)
        except anvil.UnknownSessionError:
            index.create(session, cwd, ())
        path = journal_path(database, session)
        path.parent.mkdir(0o700, exist_ok=True)
        (draft := path.with_suffix(".tmp")).touch(0o600)
        draft.write_bytes(zlib.decompress(data))
        draft.replace(path)
        index.relocate(session, cwd, ())
        index.touch(session, " ".join(title.split())[:TITLE_LENGTH], time.time())
        index.release(session)
