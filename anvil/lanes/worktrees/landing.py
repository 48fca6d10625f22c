"""Merges a lane's changes with the workspace as it is now, into one edit for the gate to judge."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.results import listed
from anvil.core.tool import Action, Intent
from anvil.core.values import Outcome
from anvil.lanes.worktrees.comparing import merged
from anvil.lanes.worktrees.isolated import Change
from anvil.workspace.atomic_write import Content, Rewrite, content_at, rewrite_all
from anvil.workspace.diffs import diffs, whole_diffs
from anvil.workspace.file_errors import file_errors
from anvil.workspace.file_names import escape
from anvil.workspace.folder_lock import locked
from anvil.workspace.workspace import Workspace

MAX_NAMED = 50
MAX_DIFFS = 200  # That a result holds. A question shows them all.
MAX_FILE_BYTES = 256 << 20


def merge(workspace: Workspace, changes: Sequence[Change], own: Path, token: CancelToken) -> list[Change]:
    """Each change that is still to be made, now from the workspace as it is. A conflict is a ``ToolError``.

    ``own`` is a folder of Anvil's, for scratch files and drafts.
    """
    found, conflicts, leaving = [], [], _leaving(changes)
    for change in changes:
        token.raise_if_cancelled()
        try:
            current = _current(workspace, change, leaving)
            if (new := merged(workspace, change, current, own, token)) != current:
                found.append(Change(change.path, current, new))
        except ToolError as error:
            conflicts.append(f"\n- {workspace.show(change.path)}: {error}")
    if conflicts:
        raise ToolError(f"It conflicts with the workspace:{listed(conflicts, MAX_NAMED, '')}")
    return found


def prepare_landing(
    workspace: Workspace, changes: Sequence[Change], pending: Sequence[Change], own: Path, token: CancelToken
) -> Action:
    """``pending`` is what ``merge`` made of the lane's ``changes``."""
    shown = [side for each in pending for side in _shown(each)]
    only_edits = all(_is_edit(each) for each in pending)
    intent = Intent(
        paths=tuple(str(change.path) for change in changes),
        diffs=tuple(diff for each in shown[:MAX_DIFFS] for diff in diffs(*each, workspace.redact)),
        whole_diffs=lambda: tuple(diff for each in shown for diff in whole_diffs(*each, workspace.redact)),
        protected=any(change.protected or workspace.is_protected(change.path) for change in changes),
        caution=workspace.caution(change.path for change in changes),
        same_as=("write_file", "edit") if only_edits else ("write_file",),
    )

    def run() -> Outcome:
        apply(workspace, pending, token, own)
        workspace.note_approved(each.path for each in pending)
        names = listed([workspace.show(each.path) for each in pending], MAX_NAMED)
        text = f"Applied its changes to {names}." if pending else "The workspace already had its changes."
        return Outcome(text, diffs=intent.diffs)

    return Action(run, intent)


def apply(
    workspace: Workspace, pending: Sequence[Change], token: CancelToken, own: Path | None = None
) -> None:
    """All or none, and only if each file is still as ``merge`` found it."""
    leaving = _leaving(pending)

    def confirm() -> None:
        for each in pending:
            token.raise_if_cancelled()
            if _current(workspace, each, leaving) != each.base:
                raise ToolError(f"{workspace.show(each.path)} changed while the edit was waiting.")

    def write(changes: Sequence[Change], confirm: Callable[[], None], token: CancelToken) -> None:
        rewrites = [Rewrite(each.path, workspace.show(each.path), each.base, each.new) for each in changes]
        rewrite_all(rewrites, confirm, token, own)

    folders = {parent for each in pending if each.new for parent in each.path.parents}
    if links := [each for each in pending if each.path in folders and each.base and each.base.is_link]:
        # Each becomes a folder. It goes first, so that not even a draft is made where it leads.
        with locked(workspace.cwd, token), contextlib.ExitStack() as undo:
            write(links, confirm, token)
            undo.callback(
                write, [Change(each.path, None, each.base) for each in links], lambda: None, CancelToken()
            )
            write([each for each in pending if each not in links], lambda: None, token)
            undo.pop_all()
    else:
        write(pending, confirm, token)
    for path in leaving - folders:
        _remove_emptied(path.parent, workspace.cwd)


def _leaving(changes: Sequence[Change]) -> set[Path]:
    return {change.path for change in changes if change.new is None}


def _current(workspace: Workspace, change: Change, leaving: Collection[Path]) -> Content | None:
    """What is at the change's own path. No symlink is followed, so no landing can be led elsewhere."""
    path, name = change.path, workspace.show(change.path)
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
            if change.new and any(other not in leaving for other in files_in(path)):
                raise ToolError(f"{name} is a directory.")
            return None
        if os.path.lexists(path) and path.lstat().st_size > MAX_FILE_BYTES:
            raise ToolError(f"{name} is over {MAX_FILE_BYTES >> 20} MiB.")
        current = content_at(path)
    if current is None and os.path.lexists(path):
        raise ToolError(f"{name} is not a regular file.")
    # A lane that found it read-only has made it writable, or deleted it, on purpose.
    is_known = current and change.base and change.base.mode is not None and not change.base.mode & 0o200
    if current and not (current.is_link or is_known or os.access(path, os.W_OK)):
        raise ToolError(f"{name} is read-only.")
    return current


def files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        links = (name for name in folders if os.path.islink(f"{parent}/{name}"))
        yield from (Path(parent, name) for name in (*files, *links))


def _remove_emptied(folder: Path, top: Path) -> None:
    with contextlib.suppress(OSError):
        while folder != top and folder.resolve() == folder:
            folder.rmdir()
            folder = folder.parent


def _is_edit(change: Change) -> bool:
    old, new = change.base, change.new
    return bool(old and new and not (old.is_link or new.is_link) and old.mode == new.mode)


def _shown(change: Change) -> Iterator[tuple[str, bytes | None, bytes]]:
    """For ``diffs``. What has no text of its own is put into words."""
    path, old, new = escape(change.path), change.base, change.new
    if old is None or new is None or (old.data, old.is_link) != (new.data, new.is_link):
        yield path, _text(old) if old else None, _text(new) if new else b"[deleted]\n"
    if old and new and old.mode and new.mode and old.mode != new.mode:
        yield path, b"[mode %o]\n" % old.mode, b"[mode %o]\n" % new.mode


def _text(content: Content) -> bytes:
    return b"[symlink to %s]\n" % content.data if content.is_link else content.data
