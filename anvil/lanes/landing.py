"""Lands a change so that a kill leaves it whole or absent, and settles what a kill has left.

One landing at a time runs in a repository, whatever the session or the process. While it runs, a note in the
data folder names its commit. Removing the note is the moment at which it has landed. Whoever finds a note
that nobody is working on takes that change back.
"""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.changes.apply import is_current, take_back
from anvil.changes.store import ChangeStore, Edit
from anvil.config.app_dirs import AppDirs, file_name_of
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import StoreError, ToolError
from anvil.core.records import (
    CallEnded,
    ChangeKept,
    ChangeLanded,
    ChangeProposed,
    Checked,
    LandingBegan,
    Record,
    StoredRecord,
)
from anvil.core.results import listed, settled, storable
from anvil.core.tool import Intent
from anvil.core.values import ChangeReport, Outcome
from anvil.engine.history import open_changes
from anvil.file_names import escape
from anvil.locks import file_lock
from anvil.workspace.atomic_write import Content
from anvil.workspace.diffs import diffs, whole_diffs
from anvil.workspace.workspace import Workspace

logger = logging.getLogger("anvil")

MAX_NAMED = 50
MAX_DIFFS = 200  # That a result holds. A question shows them all.


class Landings:
    """The landings in one workspace's repository. Methods raise ``OSError`` and ``ToolError``."""

    def __init__(self, workspace: Workspace, dirs: AppDirs) -> None:
        self._workspace = workspace
        name = file_name_of(storable(str(workspace.root)))
        self._lock, self._note = dirs.cache / "queues" / name, dirs.landings / name

    @contextlib.contextmanager
    def alone(self, wait: CancelToken | bool) -> Iterator[None]:
        """Keep other landings out, so that none comes between a check and its own."""
        self._lock.parent.mkdir(0o700, parents=True, exist_ok=True)
        with file_lock(self._lock, wait=wait):
            self._take_back_what_a_kill_left()
            yield

    def begin(self, store: ChangeStore, commit: str, spared: Sequence[str]) -> None:
        self._note.parent.mkdir(0o700, parents=True, exist_ok=True)
        note = json.dumps([str(store.folder), commit, str(self._workspace.cwd), *spared])
        self._note.write_text(f"{note}\n")

    def end(self) -> None:
        self._note.unlink()

    def _take_back_what_a_kill_left(self) -> None:
        if not self._note.exists():
            return
        if (text := self._note.read_text()).endswith("\n"):  # Or the kill came before any file was written.
            folder, commit, cwd, *spared = json.loads(text)
            store = ChangeStore(Path(folder), self._workspace.root, self._workspace.environ)
            if store.folder.is_dir():
                place = Workspace(Path(cwd), environ=self._workspace.environ)
                left = left_alone(place, take_back(place, store.load(commit), store.folder, spared))
                logger.warning("A landing that Anvil was stopped in has been taken back.%s", left)
        self.end()


def left_alone(workspace: Workspace, paths: Sequence[Path]) -> str:
    """Return a sentence on the files that could not be taken back, or no text if there are none."""
    names = listed(list(map(workspace.show, paths)), MAX_NAMED)
    return names and f" These files were saved again meanwhile, so they may still hold part of it: {names}."


def recover(
    workspace: Workspace, dirs: AppDirs, session_id: str, stored: Sequence[StoredRecord]
) -> list[Record]:
    """Settle the landing and the changes that a kill left open. Returns the records that say so."""
    try:
        with contextlib.suppress(BlockingIOError), Landings(workspace, dirs).alone(wait=False):
            pass
    except (OSError, ToolError) as error:
        raise StoreError(f"A landing that Anvil was stopped in cannot be taken back: {error}") from None
    store = ChangeStore(dirs.changes(session_id), workspace.root, workspace.environ)
    records: list[Record] = []
    for card_id, steps in open_changes(stored).items():
        proposed = next(step for step in reversed(steps) if isinstance(step, ChangeProposed))
        last = next(step for step in reversed(steps) if not isinstance(step, Checked))
        checks = [step.check for step in steps if isinstance(step, Checked)]
        has_landed = isinstance(last, ChangeLanded)
        with contextlib.suppress(OSError, ToolError):  # The kill may have come just before that record.
            if isinstance(last, LandingBegan):
                has_landed = is_current(workspace, [edit.reversed for edit in store.load(last.commit)])
                if last.commit != proposed.commit:  # Stored records may name one commit for both.
                    store.release(last.commit)
            if has_landed:
                store.release(proposed.commit)
        if has_landed:
            change = replace(proposed.change, status="landed", patch=None)
            text = f"{proposed.answer}\n\n[Applied its changes to {listed(change.files, MAX_NAMED)}.]"
            outcome = Outcome(text, check=checks[-1] if checks else None, change=change)
        else:
            cause = f"Its change did not land, because Anvil was stopped. {kept_at(proposed.change)}"
            outcome = not_landed(cause, proposed.answer, proposed.change)
        if not isinstance(last, ChangeLanded | ChangeKept):
            records.append(ChangeLanded(card_id) if has_landed else ChangeKept(card_id))
        records.append(CallEnded(card_id, settled(outcome)))
    return records


def not_landed(cause: str, answer: str, change: ChangeReport | None) -> Outcome:
    return Outcome(f"{cause}\n\nIts answer:\n{answer}", failed=True, cause=cause, change=change)


def kept_at(change: ChangeReport, stuck: str = "") -> str:
    """Say where a change is kept. ``stuck`` tells of any part that could not be taken back."""
    holds = f"{stuck.strip() or 'Nothing was applied.'} The change holds {listed(change.files, MAX_NAMED)}."
    return f"{holds} Its patch, for git apply, is kept at {change.patch}" if change.patch else holds


def intent_of(
    workspace: Workspace, paths: Sequence[Path], edits: Sequence[Edit], *, is_protected: bool
) -> Intent:
    """Describe merged edits for the gate. ``paths`` are all that the lane changed."""
    shown = [side for edit in edits for side in _shown(edit)]
    return Intent(
        paths=tuple(map(str, paths)),
        diffs=tuple(diff for each in shown[:MAX_DIFFS] for diff in diffs(*each, workspace.redact)),
        whole_diffs=lambda: tuple(diff for each in shown for diff in whole_diffs(*each, workspace.redact)),
        protected=is_protected or any(map(workspace.is_protected, paths)),
        caution=workspace.caution(paths),
        same_as=("write_file", "edit") if all(map(_changes_only_text, edits)) else ("write_file",),
    )


def _changes_only_text(edit: Edit) -> bool:
    old, new = edit.old, edit.new
    return bool(old and new and not (old.is_link or new.is_link) and old.mode == new.mode)


def _shown(edit: Edit) -> Iterator[tuple[str, bytes | None, bytes]]:
    """Yield an edit in the form that ``diffs`` takes. What has no text of its own is put into words."""
    path, old, new = escape(edit.path), edit.old, edit.new
    if old is None or new is None or (old.data, old.is_link) != (new.data, new.is_link):
        yield path, _text(old) if old else None, _text(new) if new else b"[deleted]\n"
    if old and new and old.mode and new.mode and old.mode != new.mode:
        yield path, b"[mode %o]\n" % old.mode, b"[mode %o]\n" % new.mode


def _text(content: Content) -> bytes:
    return b"[symlink to %s]\n" % content.data if content.is_link else content.data
