"""Merges a change with the workspace as it is now. A conflict is part of the result, and no error."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from anvil.changes.store import Edit
from anvil.changes.text_merge import MergedText, ScratchGit, merge_text, scratch_git
from anvil.core.errors import ToolError, shortage
from anvil.core.values import Value
from anvil.workspace.atomic_write import Content, content_at, file_errors
from anvil.workspace.workspace import Workspace

MAX_FILE_BYTES = 256 << 20


class Conflict(Value, frozen=True):
    """Why one edit does not fit.

    ``marked`` is the file with conflict markers. Where those cannot show it, ``met`` is the other change.
    """

    edit: Edit
    cause: str
    excerpts: Sequence[str] = ()
    marked: Edit | None = None
    met: Edit | None = None


class Merged(Value, frozen=True):
    """The ``edits`` that are still to be made, from the files as they are, and those that cannot be.

    ``guesses`` show the lines of each merge that only a check, and then a reader, can judge.
    """

    edits: Sequence[Edit]
    conflicts: Sequence[Conflict] = ()
    guesses: Sequence[str] = ()


def merge(
    workspace: Workspace,
    edits: Sequence[Edit],
    spare: Path,
    *,
    may_guess: bool = False,
    ahead: Mapping[Path, Content | None] = {},
) -> Merged:
    """Merge with the files on disk or, where ``ahead`` has them, as earlier changes will leave them.

    ``spare`` is a folder of Anvil's, for scratch files when the system's temporary folder is full.
    """
    git = functools.partial(scratch_git, workspace.environ, spare)
    pending, conflicts, guesses = list[Edit](), list[Conflict](), list[str]()
    leaving = {edit.path for edit in edits if edit.new is None}
    for edit in edits:
        now = None
        try:
            now = ahead[edit.path] if edit.path in ahead else content_under(workspace, edit, leaving)
            new, text = _merged(edit, now, git, may_guess)
        except ToolError as error:
            if shortage(error):
                raise
            conflicts.append(Conflict(edit, str(error), met=Edit(edit.path, edit.old, now) if now else None))
            continue
        if text and text.conflicts:
            cause = "both changed the same lines." if edit.old else "both created it, with different content."
            conflicts.append(Conflict(edit, cause, text.conflicts, Edit(edit.path, now, new)))
        elif new != now:
            pending.append(Edit(edit.path, now, new))
            guesses += (f"{workspace.show(edit.path)}, {guess}" for guess in (text.guesses if text else ()))
    return Merged(pending, conflicts, guesses)


def _merged(
    edit: Edit, now: Content | None, git: ScratchGit, may_guess: bool
) -> tuple[Content | None, MergedText | None]:
    old, new, text = edit.old, edit.new, None
    if _same(now, new) or _same(now, old):
        data = new.data if new else None
    elif now is None:
        raise ToolError("it was deleted or moved meanwhile.")
    elif new is None:
        raise ToolError("the lane deleted or moved it, but it was changed meanwhile.")
    elif old and _same(new, old):  # The lane changed only its mode.
        data = now.data
    elif any(side and (side.is_link or b"\0" in side.data) for side in (old, new, now)):
        raise ToolError("it was changed meanwhile, and a symlink or a binary file cannot be merged.")
    else:
        text = merge_text(
            old.data if old else b"", (now.data, new.data), git, may_guess=may_guess and bool(old)
        )
        data = text.data
    if new is None or data is None:
        return None, None
    if now and old and _same(new, old) and now.is_link != new.is_link:
        raise ToolError("the lane changed its mode, but it has become a symlink.")
    keeps_mode = now and not (new.is_link or now.is_link) and new.mode in (None, old and old.mode)
    return Content(data, now.mode if now and keeps_mode else new.mode, new.is_link), text


def _same(one: Content | None, other: Content | None) -> bool:
    return (one and (one.data, one.is_link)) == (other and (other.data, other.is_link))


def content_under(workspace: Workspace, edit: Edit, leaving: Collection[Path]) -> Content | None:
    """Return what an edit would replace, or raise ``ToolError``. No symlink can lead it elsewhere."""
    path, name = edit.path, workspace.show(edit.path)
    if workspace.is_private(path):
        raise ToolError(f"{name} is among Anvil's own files.")
    for parent in reversed(path.parents[: len(path.parts) - len(workspace.cwd.parts)]):
        is_link = os.path.islink(parent)
        if parent in leaving and (is_link or os.path.isfile(parent)):
            return None
        if is_link:
            raise ToolError(f"{name} leads through a symlink that the lane did not have.")
        if os.path.isfile(parent):
            raise ToolError(f"{workspace.show(parent)} is no longer a directory.")
    with file_errors(name):
        if os.path.isdir(path) and not os.path.islink(path):
            if edit.new and any(other not in leaving for other in files_in(path)):
                raise ToolError(f"{name} is a directory.")
            return None
        if os.path.lexists(path) and path.lstat().st_size > MAX_FILE_BYTES:
            raise ToolError(f"{name} is over {MAX_FILE_BYTES >> 20} MiB.")
        now = content_at(path)
    if now is None and os.path.lexists(path):
        raise ToolError(f"{name} is not a regular file.")
    # A lane that found it read-only has made it writable, or deleted it, on purpose.
    is_known = edit.old and edit.old.mode is not None and not edit.old.mode & 0o200
    if now and not (now.is_link or is_known or os.access(path, os.W_OK)):
        raise ToolError(f"{name} is read-only.")
    return now


def files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        links = (name for name in folders if os.path.islink(f"{parent}/{name}"))
        yield from (Path(parent, name) for name in (*files, *links))
