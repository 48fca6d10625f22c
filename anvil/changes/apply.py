"""Writes a change: into the workspace, whole or not at all, or into a copy or a layer of Anvil's own."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.changes.merge import content_under, files_in, merge
from anvil.changes.store import Edit
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError, shortage
from anvil.locks import locked
from anvil.workspace.atomic_write import Content, Rewrite, content_at, rewrite_all
from anvil.workspace.removal import remove
from anvil.workspace.workspace import Workspace


def is_current(workspace: Workspace, edits: Sequence[Edit]) -> bool:
    """Tell whether every file is still as the edits expect to find it."""
    try:
        return _outdated(workspace, edits) is None
    except ToolError as error:
        if shortage(error):
            raise
        return False


def folders_for(edits: Sequence[Edit]) -> list[str]:
    """List the folders that new files will go into and that exist already, which a take-back must spare."""
    parents = {parent for edit in edits if edit.old is None for parent in edit.path.parents}
    return [str(parent) for parent in parents if os.path.isdir(parent)]


def apply(
    workspace: Workspace,
    edits: Sequence[Edit],
    token: CancelToken,
    transit: Path,
    spared: Collection[str] = (),
) -> None:
    """Make all the edits or none, and only if each file is as they expect. Raises ``ToolError``.

    A folder that they leave empty is removed, unless it is ``spared``.
    """

    def confirm() -> None:
        if path := _outdated(workspace, edits):
            raise ToolError(f"{workspace.show(path)} changed while the edit was waiting.")

    def write(some: Sequence[Edit], confirm: Callable[[], None], token: CancelToken) -> None:
        rewrites = [Rewrite(each.path, workspace.show(each.path), each.old, each.new) for each in some]
        rewrite_all(rewrites, confirm, token, transit)

    folders = {parent for each in edits if each.new for parent in each.path.parents}
    if links := [each for each in edits if each.path in folders and each.old and each.old.is_link]:
        # Each becomes a folder. It goes first, so that not even a draft is made where it leads.
        with locked(workspace.cwd, token), contextlib.ExitStack() as undo:
            write(links, confirm, token)
            undo.callback(write, [each.reversed for each in links], lambda: None, CancelToken())
            write([each for each in edits if each not in links], lambda: None, token)
            undo.pop_all()
    else:
        write(edits, confirm, token)
    for edit in edits:
        if edit.new is None and edit.path not in folders:
            top = next((parent for parent in edit.path.parents if str(parent) in spared), workspace.cwd)
            _remove_emptied(edit.path.parent, top)


def take_back(
    workspace: Workspace, edits: Sequence[Edit], transit: Path, spared: Collection[str]
) -> list[Path]:
    """Undo those of the edits that were made. What others have saved since stays.

    Returns the files in which the two cannot be told apart, which are left as they are.
    """
    back = merge(workspace, [edit.reversed for edit in edits], transit, may_guess=True)
    if stuck := {conflict.edit.path for conflict in back.conflicts}:
        again = [(_as_formatted(edit) if edit.path in stuck else edit).reversed for edit in edits]
        back = merge(workspace, again, transit, may_guess=True)
    apply(workspace, back.edits, CancelToken(), transit, frozenset(spared))
    made = {edit.path for edit in edits if edit.old is None and not os.path.lexists(edit.path)}
    return [conflict.edit.path for conflict in back.conflicts if conflict.edit.path not in made]


def _as_formatted(edit: Edit) -> Edit:
    """Count a file's new layout as part of the edit, since a check often runs a formatter before it fails."""

    def gist(content: Content) -> bytes:
        return content.data.translate(bytes.maketrans(b"'", b'"'), b" \t\r\n,;()")

    with contextlib.suppress(OSError):
        if edit.new and (now := content_at(edit.path)) and gist(now) == gist(edit.new):
            return Edit(edit.path, edit.old, replace(now, mode=edit.new.mode))
    return edit


def write_edits(folder: Path, top: Path, edits: Sequence[Edit]) -> None:
    """Make edits in a private ``folder`` that stands for ``top``. Raises ``OSError``."""
    for edit in sorted(edits, key=lambda edit: edit.new is not None):
        place = folder / edit.path.relative_to(top)
        if place.parent.resolve() != place.parent:
            raise NotADirectoryError(errno.ENOTDIR, "a symlink is in the way", str(edit.path))
        remove(place)  # It may be a hard link, or the folder that a file replaces.
        if edit.new is None:
            _remove_emptied(place.parent, folder)
            continue
        place.parent.mkdir(parents=True, exist_ok=True)
        if edit.new.is_link:
            os.symlink(edit.new.data, place)
        else:
            place.write_bytes(edit.new.data)
            place.chmod(0o644 if edit.new.mode is None else edit.new.mode)


def write_layer(layer: Path, top: Path, edits: Sequence[Edit]) -> None:
    """Make a new folder which, overlaid on ``top``, shows that with the edits made. Raises ``OSError``."""
    written = {edit.path for edit in edits if edit.new}
    leaving = {edit.path for edit in edits if not edit.new}
    needed = {top, *(parent for path in written for parent in path.parents)}

    @functools.cache
    def is_emptied(folder: Path) -> bool:
        return folder not in needed and leaving.issuperset(files_in(folder))

    layer.mkdir(parents=True)
    write_edits(layer, top, [edit for edit in edits if edit.new])
    gone = set()
    for path in leaving - needed:
        if written.isdisjoint(path.parents):  # Or what took the place of its folder covers it.
            while is_emptied(path.parent):
                path = path.parent
            gone.add(layer / path.relative_to(top))
    for place in gone:
        place.parent.mkdir(parents=True, exist_ok=True)
        os.mknod(place, stat.S_IFCHR)  # To an overlay, device 0 means that there is nothing here.


def _outdated(workspace: Workspace, edits: Sequence[Edit]) -> Path | None:
    """Find the first file that is not as its edit expects."""
    leaving = {edit.path for edit in edits if edit.new is None}
    return next((edit.path for edit in edits if content_under(workspace, edit, leaving) != edit.old), None)


def _remove_emptied(folder: Path, top: Path) -> None:
    with contextlib.suppress(OSError):
        while folder != top and folder.resolve() == folder:
            folder.rmdir()
            folder = folder.parent
