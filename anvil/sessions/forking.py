"""Copies a stored session with all that its records refer to, so the copy needs nothing of the first."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from anvil.changes.store import ChangeStore
from anvil.config.app_dirs import AppDirs
from anvil.core.errors import StoreError, ToolError
from anvil.core.records import ChangeProposed, Replied, StoredRecord
from anvil.engine.history import open_changes, start_of_last_prompt
from anvil.file_names import escape
from anvil.sessions.runtime_services import RuntimeServices
from anvil.store.session_journal import StoredJournal


def copy_session(runtime: RuntimeServices, source: str, fork: str) -> None:
    """Fill the new and empty session ``fork``. The source may be open, here or in another process."""
    store, dirs = runtime.store(), runtime.dirs
    info, is_open = store.query(lambda index: index.look_up(source))
    stored = StoredJournal(store, source).load(info)
    if is_open and open_changes(stored):  # Those changes are the source's to land.
        stored = stored[: start_of_last_prompt(stored)]
    try:
        _copy_changes(dirs.changes(source), dirs.changes(fork), runtime.environ)
        for folder_of in dirs.snapshots, dirs.patches, dirs.outputs:
            _copy_files(folder_of(source), folder_of(fork))
    except (OSError, ToolError) as error:
        raise StoreError(f"The files of the session {source} cannot be copied: {error}") from None
    with store.explained():
        store.journal_file(fork).fill(_moved(stored, source, fork, dirs))
    store.query(lambda index: index.look_up(source))  # It may have been deleted while it was copied.
    store.query(lambda index: index.choose(fork, index.choices(source)))
    if title := info.title:
        store.query(lambda index: index.rename(fork, title))


def _copy_changes(source: Path, target: Path, environ: Mapping[str, str]) -> None:
    """Copy the changes that have not landed. A commit's id depends only on the change, so it stays."""
    old, new = (ChangeStore(folder, Path("/"), environ) for folder in (source, target))
    for commit in (source / "refs/changes").glob("*"):
        new.create()
        new.save(old.load(commit.name))


def _copy_files(source: Path, target: Path) -> None:
    for path in source.glob("*"):
        if path.is_file():
            target.mkdir(0o700, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # Old ones are removed to make room.
                shutil.copy2(path, target)


def _moved(stored: Sequence[StoredRecord], source: str, fork: str, dirs: AppDirs) -> list[StoredRecord]:
    """Give the records the fork's ids of lanes and its folders. A reply stays, since it may be signed."""
    paths = {
        msgspec.json.encode(escape(form(of(source))))[1:-1]: msgspec.json.encode(escape(form(of(fork))))[1:-1]
        for of in (dirs.patches, dirs.outputs)
        for form in (os.path.abspath, os.path.realpath)
    }

    def move(each: StoredRecord) -> StoredRecord:
        record = each.record
        if isinstance(record, ChangeProposed):
            record = replace(record, lane=fork + record.lane.removeprefix(source))
        if not isinstance(record, Replied):
            data = msgspec.json.encode(record)
            for old, new in paths.items():
                data = data.replace(old, new)
            record = msgspec.json.decode(data, type=type(record))
        return replace(each, lane=each.lane and fork + each.lane.removeprefix(source), record=record)

    return list(map(move, stored))
