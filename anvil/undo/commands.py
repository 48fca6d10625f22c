"""``/undo``, ``/redo`` and ``/diff``."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError, UndoError
from anvil.core.held import unheld
from anvil.core.records import Record, Redone, StoredRecord, Undone
from anvil.core.results import listed, storable
from anvil.core.tool import Confirm, Label
from anvil.engine.history import redoable, restore
from anvil.engine.prompt_config import UndoResult
from anvil.file_names import escape, unescape
from anvil.locks import locked
from anvil.undo import restoring, snapshot_files
from anvil.undo.changes import MAX_FILE_BYTES, Change, Read, State, has_content, is_folder, state_at
from anvil.undo.ignored import names_in
from anvil.undo.last_prompt import LastPrompt, all_prompts, as_code, last_prompt, readable
from anvil.undo.session_snapshots import SessionSnapshots
from anvil.workspace.diffs import diffs, hunks
from anvil.workspace.workspace import Workspace

MAX_CHARACTERS = 400_000
MAX_NAMED = 50
WAIT_SECS = 5

OFF = "Undo is off. It needs a stored session, without --no-undo."
NOT_COVERED = (
    "Not covered: what commands did to ignored files or to Git's history, and effects outside the workspace."
)


def undo(
    snapshots: SessionSnapshots | None, arguments: str, confirm: Confirm, token: CancelToken
) -> UndoResult:
    try:
        if snapshots is None:
            raise UndoError(OFF)
        if arguments.lower() not in ("", "all"):
            raise UndoError("`/undo` takes back the whole of the last prompt. Its only argument is `all`.")
        return _undo(snapshots, None if arguments else confirm, token)
    except UndoError as refusal:
        return UndoResult(storable(f"Nothing was undone. {refusal}"), conflicts=refusal.files)


def redo(snapshots: SessionSnapshots | None, arguments: str, token: CancelToken) -> UndoResult:
    try:
        if snapshots is None:
            raise UndoError(OFF)
        if arguments:
            raise UndoError("`/redo` takes no arguments.")
        return _redo(snapshots, token)
    except UndoError as refusal:
        return UndoResult(storable(f"Nothing was redone. {refusal}"), conflicts=refusal.files)


def diff(snapshots: SessionSnapshots | None, arguments: str = "") -> str:
    try:
        if snapshots is None:
            raise UndoError(OFF)
        if arguments.lower() not in ("", "all"):
            raise UndoError("The only argument of `/diff` is `all`, for the whole session.")
        prompt = (all_prompts if arguments else last_prompt)(snapshots, _records(snapshots))
        files = [change for change in prompt.changes if change.is_of_a_file and change.is_kept]
        with readable(), snapshot_files.reading(prompt.archives) as read:
            text = "".join(patch(files, read, snapshots.workspace))
    except UndoError as refusal:
        return storable(f"There is no diff. {refusal}")
    fence = "`" * (max(map(len, re.findall("``+", text)), default=2) + 1)
    other = "other " if prompt.vanished or (arguments and prompt.unknown) else ""
    nothing = f"The {'session' if arguments else 'last prompt'} changed no {other}file."
    caveats = list(_caveats(snapshots, prompt, set() if arguments else _staying(prompt)))
    if arguments and prompt.shared:
        names = _listed(snapshots, sorted(prompt.shared))
        caveats.append(f"Someone else changed these between two calls, and that is included:\n{names}")
    return "\n\n".join((f"{fence}diff\n{text}{fence}", *caveats) if text else (*caveats, nothing))


def _undo(snapshots: SessionSnapshots, confirm: Confirm | None, token: CancelToken) -> UndoResult:
    stored = _records(snapshots)
    prompt = last_prompt(snapshots, stored)
    staying = _staying(prompt)
    changes = [change for change in prompt.changes if change.is_kept and change.path not in staying]
    _refuse_conflicts(snapshots, changes, prompt.shared)
    doubtful = [change.path for change in _due(changes) if not change.is_own]
    if confirm and doubtful and not confirm(_question(snapshots, doubtful), token):
        token.raise_if_cancelled()
        raise UndoError(
            "These changed while a command, a check or a hook ran, so they may hold your own work. "
            f"`/undo all` takes them back too:\n{_listed(snapshots, doubtful)}",
            tuple(map(escape, doubtful)),
        )
    files = _restore(snapshots, prompt, changes, token)
    record = Undone(tuple(map(escape, files)), tuple(_caveats(snapshots, prompt, staying)))
    said = [
        f"Undid the prompt: {_title(prompt)}",
        f"Put back as before it:\n{_listed(snapshots, files)}" if files else "No file had to be put back.",
        *record.caveats,
        f"{NOT_COVERED} Until the next prompt, `/redo` takes this undo back.",
    ]
    return UndoResult("\n\n".join(said), record, restore(_followed_by(stored, record)).transcript)


def _redo(snapshots: SessionSnapshots, token: CancelToken) -> UndoResult:
    stored = _records(snapshots)
    if (undone := redoable(stored)) is None:
        raise UndoError("No undo has been made since the last prompt.")
    stored, put_back = _followed_by(stored, Redone()), set(undone.files)
    prompt = last_prompt(snapshots, stored)
    changes = [
        change.reversed
        for change in prompt.changes
        if change.is_kept and (escape(change.path) in put_back or not change.is_of_a_file)
    ]
    files = _restore(snapshots, prompt, changes, token)
    said = f"Put back as it left them:\n{_listed(snapshots, files)}" if files else "No file had to change."
    record = Redone(tuple(map(escape, files)))
    return UndoResult(f"Redid the prompt: {_title(prompt)}\n\n{said}", record, restore(stored).transcript)


def _followed_by(stored: Sequence[StoredRecord], record: Record) -> list[StoredRecord]:
    return [*stored, StoredRecord(len(stored) + 1, None, None, record)]


def _records(snapshots: SessionSnapshots) -> list[StoredRecord]:
    if not snapshots.wait_for_calls(WAIT_SECS):
        raise UndoError("A call that was cancelled is still running. Try again when it has ended.")
    errors: list[str | None] = []
    snapshots.journal.write(None, [], errors.append)  # Records may be waiting for room on the disk.
    if any(errors):
        raise UndoError(str(errors[0]))
    return snapshots.journal.read()


def _staying(prompt: LastPrompt) -> set[str]:
    """Find the paths that no undo touches: possible last copies, and the files of a nested repository."""
    made = [change.path for change in prompt.changes if is_folder(change.after) and change.before is None]
    tops = [path for path in made if any(unheld(name) == ".git" for name in names_in(path))]
    if tops:  # One may have come from such a place, where its files must not return without it.
        tops += [unescape(path[:-5]) for path in prompt.vanished if path.endswith("/.git")]
    inside = tuple(f"{top}/" for top in tops)
    return {
        change.path
        for change in prompt.changes
        if f"{change.path}/".startswith(inside) or (change.path in prompt.heirs and change.before is None)
    }


def _due(changes: Sequence[Change]) -> list[Change]:
    return [change for change in changes if change.is_of_a_file and state_at(change.path) != change.before]


def _refuse_conflicts(snapshots: SessionSnapshots, changes: Sequence[Change], shared: set[str]) -> None:
    if found := sorted({*restoring.conflicts(changes), *(shared & {change.path for change in changes})}):
        cause = f"Someone else has changed these since:\n{_listed(snapshots, found)}"
        raise UndoError(cause, tuple(map(escape, found)))


def _restore(
    snapshots: SessionSnapshots, prompt: LastPrompt, changes: Sequence[Change], token: CancelToken
) -> list[str]:
    """Put each path back as it was before its change. Returns the files that this changed."""
    if not changes:
        return []
    common = os.path.commonpath([os.path.dirname(change.path) for change in changes])
    with readable(), snapshot_files.reading(prompt.archives) as read:
        try:
            with locked(Path(common), token):
                _refuse_conflicts(snapshots, changes, set())
                files = [change.path for change in _due(changes)]
                token.raise_if_cancelled()
                restoring.restore(changes, read, snapshots.folder)
        except (OSError, ToolError) as error:
            raise UndoError(f"The files cannot be put back: {error}") from None
    return files


def _question(snapshots: SessionSnapshots, paths: Sequence[str]) -> Label:
    names = listed([snapshots.workspace.show(Path(path)) for path in paths], MAX_NAMED)
    title = f"Undo changes that may be your own, made while a command, a check or a hook ran: {names}"
    return Label(title, "edit", tuple(map(escape, paths[:MAX_NAMED])))


def _caveats(snapshots: SessionSnapshots, prompt: LastPrompt, staying: set[str]) -> Iterator[str]:
    if prompt.vanished:
        names = _listed(snapshots, prompt.vanished)
        yield f"These ignored paths vanished during a command, and undo has no copy of them:\n{names}"
    if files := [each.path for each in prompt.changes if each.path in staying and each.is_of_a_file]:
        yield (
            "Undo leaves these as they are, since they may be the last copy of something, or belong to a "
            f"repository of their own:\n{_listed(snapshots, files)}"
        )
    if unkept := [change.path for change in prompt.changes if not change.is_kept]:
        yield (
            f"These changed too, but have no copy, being over {MAX_FILE_BYTES >> 20} MiB, too many, "
            f"unreadable or ignored. They stay as they are:\n{_listed(snapshots, unkept)}"
        )
    yield from (f"{call} What that changed is unknown, and stays as it is." for call in prompt.unknown)


def _title(prompt: LastPrompt) -> str:
    return as_code(textwrap.shorten(prompt.text[:500], 60, placeholder="..."))


def _listed(snapshots: SessionSnapshots, paths: Sequence[str]) -> str:
    lines = [f"- {as_code(snapshots.workspace.show(Path(path)))}" for path in paths[:MAX_NAMED]]
    return "\n".join(lines) + (f"\n- and {len(paths) - MAX_NAMED:,} more" if len(paths) > MAX_NAMED else "")


def patch(changes: Sequence[Change], read: Read, workspace: Workspace) -> Iterator[str]:
    room = MAX_CHARACTERS
    for shown, change in enumerate(changes):
        if room < 0:
            yield f"[{len(changes) - shown:,} more files changed, and are not shown.]\n"
            return
        text = "".join(_of_one_file(workspace, change, read))
        room -= len(text)
        yield text


def _of_one_file(workspace: Workspace, change: Change, read: Read) -> Iterator[str]:
    name = workspace.show(Path(change.path))
    before, after = (state if has_content(state) else None for state in (change.before, change.after))
    old, new = (b"".join(read(state.digest)) if state else b"" for state in (before, after))
    yield f"diff --git a/{name} b/{name}\n"
    if before and after and _mode(before) != _mode(after):
        yield f"old mode {_mode(before)}\nnew mode {_mode(after)}\n"
    elif before and not after:
        yield f"deleted file mode {_mode(before)}\n"
    elif after and not before:
        yield f"new file mode {_mode(after)}\n"
    source, target = f"a/{name}" if before else "/dev/null", f"b/{name}" if after else "/dev/null"
    if old != new and (b"\0" in old or b"\0" in new):
        yield f"Binary files {source} and {target} differ\n"
    elif old != new:
        yield f"--- {source}\n+++ {target}\n"
        for region in diffs(name, old, new, workspace.redact):
            yield from hunks(region)


def _mode(state: State) -> str:
    return "120000" if state.kind == "link" else f"{0o100000 | state.mode:o}"
