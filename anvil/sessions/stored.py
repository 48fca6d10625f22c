"""Reads, copies and erases a stored session, without opening it."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from anvil.config.app_dirs import AppDirs
from anvil.core.errors import StoreError, ToolError, UnknownSessionError
from anvil.core.events import CallFinished, Event, PromptStarted
from anvil.core.records import CallEnded, ChangeProposed, LandingBegan, ModelRequested, Replied, StoredRecord
from anvil.core.values import Usage
from anvil.engine.history import open_changes, replay, start_of_last_prompt, usage_of
from anvil.file_names import escape
from anvil.sessions.runtime_services import RuntimeServices
from anvil.store.info import SessionInfo, unknown
from anvil.store.session_journal import StoredJournal
from anvil.workspace.removal import remove, remove_if_empty


class StoredSession(msgspec.Struct, frozen=True):
    """A session as it is stored now. ``usage`` covers every request, and ``models`` names their models.

    ``events`` are those of ``Session.history``, with a ``PromptFinished`` for each prompt that has ended. If
    the session ``is_open``, a call with no ``CallFinished`` is still to end.
    """

    info: SessionInfo
    is_open: bool
    models: tuple[str, ...]
    usage: Usage
    events: tuple[Event, ...]


def read_session(runtime: RuntimeServices, session_id: str, *, lanes: bool) -> StoredSession:
    if runtime.stores and not runtime.has_store:
        raise UnknownSessionError(unknown(session_id))
    store = runtime.store()
    info, is_open = store.query(lambda index: index.look_up(session_id))
    stored = StoredJournal(store, session_id).load(info)
    events = list(replay(session_id, (each for each in stored if lanes or each.lane is None), endings=True))
    if is_open:  # A replay takes a call with no result for one that a kill interrupted.
        ended = {each.record.card_id for each in stored if isinstance(each.record, CallEnded)}
        last = max(
            (n for n, event in enumerate(events) if isinstance(event, PromptStarted) and not event.lane),
            default=0,
        )
        events[last:] = [e for e in events[last:] if not isinstance(e, CallFinished) or e.call_id in ended]
    requests = [each.record for each in stored if isinstance(each.record, ModelRequested)]
    models = tuple(dict.fromkeys(request.model for request in requests if request.model))
    return StoredSession(info, is_open, models, usage_of(stored), tuple(events))


def copy_session(runtime: RuntimeServices, source: str, fork: str) -> None:
    """Fill the new and empty session ``fork``, so that it needs nothing of the source, which may be open."""
    store, dirs = runtime.store(), runtime.dirs
    info, is_open = store.query(lambda index: index.look_up(source))
    stored = StoredJournal(store, source).load(info)
    if is_open and open_changes(stored):  # Those changes are the source's to land.
        stored = stored[: start_of_last_prompt(stored)]
    try:
        commits = _copy_changes(dirs.changes(source), dirs.changes(fork), runtime.environ)
        for folder_of in dirs.snapshots, dirs.patches, dirs.outputs:
            _copy_files(folder_of(source), folder_of(fork))
    except (OSError, ToolError) as error:
        raise StoreError(f"The files of the session {source} cannot be copied: {error}") from None
    with store.explained():
        store.journal_file(fork).fill(_moved(stored, source, fork, dirs, commits))
    store.query(lambda index: index.look_up(source))  # It may have been deleted while it was copied.
    store.query(lambda index: index.choose(fork, index.choices(source)))
    if title := info.title:
        store.query(lambda index: index.rename(fork, title))


def _copy_changes(source: Path, target: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Copy the changes that have not landed. Returns the commit of each copy, by that of its original."""
    from anvil.changes.store import ChangeStore

    old, new = (ChangeStore(folder, Path("/"), environ) for folder in (source, target))
    commits = [ref.name for ref in (source / "refs/changes").glob("*")]
    if commits:
        new.create()
    return {commit: new.save(old.load(commit)) for commit in commits}


def _copy_files(source: Path, target: Path) -> None:
    for path in source.glob("*"):
        if path.is_file():
            target.mkdir(0o700, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # Old ones are removed to make room.
                shutil.copy2(path, target)


def _moved(
    stored: Sequence[StoredRecord], source: str, fork: str, dirs: AppDirs, commits: Mapping[str, str]
) -> list[StoredRecord]:
    """Give the records the fork's lanes, commits and folders. A reply stays, since it may be signed."""
    paths = {
        msgspec.json.encode(escape(form(of(source))))[1:-1]: msgspec.json.encode(escape(form(of(fork))))[1:-1]
        for of in (dirs.patches, dirs.outputs)
        for form in (os.path.abspath, os.path.realpath)
    }

    def move(each: StoredRecord) -> StoredRecord:
        record = each.record
        if isinstance(record, ChangeProposed):
            record = replace(record, lane=fork + record.lane.removeprefix(source))
        if isinstance(record, ChangeProposed | LandingBegan):
            record = replace(record, commit=commits.get(record.commit, record.commit))
        if not isinstance(record, Replied):
            data = msgspec.json.encode(record)
            for old, new in paths.items():
                data = data.replace(old, new)
            record = msgspec.json.decode(data, type=type(record))
        return replace(each, lane=each.lane and fork + each.lane.removeprefix(source), record=record)

    return list(map(move, stored))


def erase_session(runtime: RuntimeServices, session_id: str) -> None:
    dirs = runtime.dirs
    if runtime.has_store:
        from anvil.store.store import make_room_to_delete

        make_room_to_delete(dirs.database, session_id)
        runtime.store().query(lambda index: index.delete(session_id))
        shutil.rmtree(dirs.snapshots(session_id), ignore_errors=True)
    remove(dirs.changes(session_id))
    for path in list(dirs.patches(session_id).glob("*")):
        if not path.name.startswith("blocked-"):  # Release 0.1 moved files of the user's there.
            remove(path)
    remove_if_empty(dirs.patches(session_id))
    shutil.rmtree(dirs.outputs(session_id), ignore_errors=True)
