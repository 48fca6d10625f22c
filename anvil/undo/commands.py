"""``/undo``, ``/redo`` and ``/diff``, which work from the journal and the snapshots that it names."""

from __future__ import annotations

import itertools
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError, UndoError
from anvil.core.held import unheld
from anvil.core.records import (
    CallBegan,
    CalledFirst,
    LandingBegan,
    Record,
    Redone,
    Replied,
    ReviewBegan,
    SnapshotEnded,
    StoredRecord,
    Undone,
)
from anvil.core.results import listed, storable
from anvil.core.tool import Confirm, Label
from anvil.core.values import Card, Text, UserMessage, Value
from anvil.engine.history import is_request, redoable, restore, standing, start_of_last_prompt
from anvil.engine.prompt_config import UndoResult
from anvil.file_names import escape, unescape
from anvil.locks import locked
from anvil.undo import snapshot_files
from anvil.undo.baseline import names_in
from anvil.undo.changes import (
    MAX_FILE_BYTES,
    Change,
    Read,
    State,
    combined,
    conflicts,
    has_content,
    is_folder,
    put_back,
    state_at,
)
from anvil.undo.session_snapshots import SessionSnapshots
from anvil.workspace.diffs import diffs, hunks
from anvil.workspace.workspace import Workspace

MAX_CHARACTERS = 400_000
MAX_NAMED = 50
WAIT_SECS = 5

OFF = "Undo is off. It needs a stored session, without --no-undo."
NO_SNAPSHOT = "The last prompt has no snapshot."
NOT_COVERED = (
    "Not covered: what commands did to ignored files or to Git's history, and effects outside the workspace."
)


class PromptChanges(Value, frozen=True):
    """The net changes of a prompt. ``shared`` are files that someone else changed between two of its calls.

    ``unknown`` has a sentence on each call whose changes nobody saw. ``vanished`` are the ignored paths that
    went during its commands, and ``heirs`` the new files that may hold all that is left of them.
    """

    text: str
    changes: Sequence[Change]
    shared: set[str]
    unknown: Sequence[str]
    archives: Sequence[Path]
    vanished: Sequence[str]
    heirs: set[str]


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
        prompt = (_all_prompts if arguments else _last_prompt)(snapshots, _records(snapshots))
        files = [change for change in prompt.changes if change.is_of_a_file and change.is_kept]
        with snapshot_files.reading(prompt.archives) as read:
            text = "".join(_patch(files, read, snapshots.workspace))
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
    prompt = _last_prompt(snapshots, stored)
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
    stored, undone_files = _followed_by(stored, Redone()), set(undone.files)
    prompt = _last_prompt(snapshots, stored)
    changes = [
        change.reversed
        for change in prompt.changes
        if change.is_kept and (escape(change.path) in undone_files or not change.is_of_a_file)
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


def _staying(prompt: PromptChanges) -> set[str]:
    """Find the paths that no undo touches: possible last copies, and the files of a nested repository."""
    made = [change.path for change in prompt.changes if is_folder(change.after) and change.before is None]
    tops = [path for path in made if any(unheld(name) == ".git" for name in names_in(path))]
    if tops:  # One may have come from such a place, where its files must not return without it.
        tops += [unescape(os.path.dirname(path)) for path in prompt.vanished if path.endswith("/.git")]
    inside = tuple(f"{top}/" for top in tops)
    return {
        change.path
        for change in prompt.changes
        if f"{change.path}/".startswith(inside) or (change.path in prompt.heirs and change.before is None)
    }


def _due(changes: Sequence[Change]) -> list[Change]:
    """Pick the changes whose files are not back as they were yet."""
    return [change for change in changes if change.is_of_a_file and state_at(change.path) != change.before]


def _refuse_conflicts(snapshots: SessionSnapshots, changes: Sequence[Change], shared: set[str]) -> None:
    if found := sorted({*conflicts(changes), *(shared & {change.path for change in changes})}):
        cause = f"Someone else has changed these since:\n{_listed(snapshots, found)}"
        raise UndoError(cause, tuple(map(escape, found)))


def _restore(
    snapshots: SessionSnapshots, prompt: PromptChanges, changes: Sequence[Change], token: CancelToken
) -> list[str]:
    """Put each path back as it was before its change. Returns the files that this changed."""
    if not changes:
        return []
    common = os.path.commonpath([os.path.dirname(change.path) for change in changes])
    with snapshot_files.reading(prompt.archives) as read:
        try:
            with locked(Path(common), token):
                _refuse_conflicts(snapshots, changes, set())
                files = [change.path for change in _due(changes)]
                token.raise_if_cancelled()
                put_back(changes, read, snapshots.folder)
        except (OSError, ToolError) as error:
            raise UndoError(f"The files cannot be put back: {error}") from None
    return files


def _question(snapshots: SessionSnapshots, paths: Sequence[str]) -> Label:
    names = listed([snapshots.workspace.show(Path(path)) for path in paths], MAX_NAMED)
    title = f"Undo changes that may be your own, made while a command, a check or a hook ran: {names}"
    return Label(title, "edit", tuple(map(escape, paths[:MAX_NAMED])))


def _caveats(snapshots: SessionSnapshots, prompt: PromptChanges, staying: set[str]) -> Iterator[str]:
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


def _title(prompt: PromptChanges) -> str:
    return _as_code(textwrap.shorten(prompt.text[:500], 60, placeholder="..."))


def _listed(snapshots: SessionSnapshots, paths: Sequence[str]) -> str:
    lines = [f"- {_as_code(snapshots.workspace.show(Path(path)))}" for path in paths[:MAX_NAMED]]
    return "\n".join(lines) + (f"\n- and {len(paths) - MAX_NAMED:,} more" if len(paths) > MAX_NAMED else "")


def _patch(changes: Sequence[Change], read: Read, workspace: Workspace) -> Iterator[str]:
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


def _last_prompt(snapshots: SessionSnapshots, stored: Sequence[StoredRecord]) -> PromptChanges:
    """Find what the last prompt changed. Raises ``UndoError`` if there is none, or nothing is known."""
    kept = standing(stored)
    if (start := start_of_last_prompt(kept)) is None:
        raise UndoError("The conversation has no prompt.")
    since = [each for each in stored if each.position >= kept[start].position]
    return _one_prompt(snapshots, kept[start:], since)


def _all_prompts(snapshots: SessionSnapshots, stored: Sequence[StoredRecord]) -> PromptChanges:
    """Add up every prompt that stands. One whose changes are not known is named in ``unknown``."""
    kept = standing(stored)
    prompts: list[PromptChanges] = []
    unknown: list[str] = []
    while (start := start_of_last_prompt(kept)) is not None:
        try:
            prompts.insert(0, _one_prompt(snapshots, kept[start:], kept[start:]))
        except UndoError:
            unknown.insert(0, f"Prompt {sum(map(is_request, kept))} has no snapshot that can be read.")
        del kept[start:]
    changes, shared = combined(change for each in prompts for change in each.changes)
    return PromptChanges(
        "",
        changes,
        shared.union(*(each.shared for each in prompts)),
        [*unknown, *(sentence for each in prompts for sentence in each.unknown)],
        [archive for each in prompts for archive in each.archives],
        [path for each in prompts for path in each.vanished],
        set(),
    )


def _one_prompt(
    snapshots: SessionSnapshots, own: Sequence[StoredRecord], since: Sequence[StoredRecord]
) -> PromptChanges:
    """Add up the snapshots that a prompt's ``own`` records name. ``since`` adds later, undone prompts."""
    request, records = next(filter(is_request, own)), [each.record for each in own]
    cards = {card.id: card for each in records if isinstance(each, Replied) for card in each.cards}
    cards |= {each.card.id: each.card for each in records if isinstance(each, CalledFirst)}
    if request.time is None and cards:
        raise UndoError(f"{NO_SNAPSHOT} An earlier release of Anvil ran it.")
    endings = {each.record.card_id: each.record for each in since if isinstance(each.record, SnapshotEnded)}
    calls: dict[str, Sequence[Change]] = {}
    unknown, failure = [], None
    for call in records:
        match call:
            case CallBegan(mutates=True, watched=False) | LandingBegan(watched=False):
                raise UndoError(f"{NO_SNAPSHOT} It ran with --no-undo.")
            case CallBegan(mutates=True) | ReviewBegan():
                ending, card = endings.get(call.card_id), cards.get(call.card_id)
                if ending and not ending.failure:
                    if ending.changes:
                        calls[call.card_id] = _changes(snapshots, call.card_id, card)
                elif card is None:
                    unknown.append("A landing, a check or a Stop hook has no snapshot.")
                elif ending is None:
                    unknown.append(f"Anvil was stopped during {_as_code(card.title)}.")
                else:
                    failure = ending.failure
                    unknown.append(f"{_as_code(card.title)} has no snapshot. {failure}")
    if failure and not calls:
        raise UndoError(f"{NO_SNAPSHOT} {failure}")
    assert isinstance(request.record, UserMessage)
    text = " ".join(part.text for part in request.record.parts if isinstance(part, Text))
    changes, shared = combined(itertools.chain.from_iterable(calls.values()))
    archives = list(map(snapshots.path_of, calls))
    vanished = list(dict.fromkeys(path for ending in endings.values() for path in ending.vanished))
    heirs = _heirs(endings.values(), calls)
    return PromptChanges(text, changes, shared, list(dict.fromkeys(unknown)), archives, vanished, heirs)


def _heirs(endings: Iterable[SnapshotEnded], calls: Mapping[str, Sequence[Change]]) -> set[str]:
    """Find the files that commands made up to each loss of ignored files, and follow them as they move.

    The endings include those of later prompts that were undone, since no undo brings an ignored file back.
    """
    made, heirs = set[str](), set[str]()
    for ending in endings:
        changes = [each for each in calls.get(ending.card_id, ()) if not each.is_own]
        made |= {each.path for each in changes if each.before is None}
        if ending.vanished or any(each.after is None and each.path in heirs for each in changes):
            heirs |= made
    return heirs


def _changes(snapshots: SessionSnapshots, card_id: str, card: Card | None) -> list[Change]:
    snapshot = snapshot_files.load(snapshots.path_of(card_id))
    if snapshot.cwd != str(snapshots.workspace.cwd):
        raise UndoError(f"The snapshot of the last prompt is of another folder, {snapshot.cwd}.")
    is_edit = card is not None and card.tool in ("write_file", "edit", "task")
    return [replace(each, is_own=is_edit) if each.is_own is None else each for each in snapshot.changes]


def _as_code(text: str) -> str:
    """Quote a name for an answer that clients show as Markdown."""
    ticks = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    pad = " " if len(ticks) > 1 else ""
    return f"{ticks}{pad}{' '.join(text.splitlines())}{pad}{ticks}"
