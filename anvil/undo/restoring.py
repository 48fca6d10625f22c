"""Puts files back as they were before a prompt.

A file is only ever replaced whole, and one that is already as it was is passed over. So an undo that a kill
interrupted has lost nothing, and the next one finishes it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.undo.changes import Change, Read, State, has_content, is_folder, state_at
from anvil.workspace.atomic_write import Content, Rewrite, Streamed, rewrite_all


def conflicts(changes: Sequence[Change]) -> list[str]:
    """The paths at which restoring would destroy what someone has put there since."""
    paths = {change.path for change in changes}
    return [change.path for change in changes if _conflicts(change, paths)]


def _conflicts(change: Change, restored: set[str]) -> bool:
    now = state_at(change.path)
    if now == change.before or (is_folder(now) and is_folder(change.before)):
        return False
    if not change.is_of_a_file and change.before is None:
        return False  # A new folder is removed only if it is empty.
    is_halfway = now is None and (is_folder(change.before) or is_folder(change.after))
    if now != change.after and not is_halfway:
        return True
    if is_folder(now):  # A file is to take its place.
        walked = os.walk(change.path)
        inside = (os.path.join(top, name) for top, folders, files in walked for name in folders + files)
        return any(path not in restored for path in inside)
    above = (str(folder) for folder in Path(change.path).parents)
    return any(_is_in_the_way(folder) and folder not in restored for folder in above)


def _is_in_the_way(folder: str) -> bool:
    return os.path.islink(folder) or (os.path.exists(folder) and not os.path.isdir(folder))


def restore(changes: Sequence[Change], read: Read, transit: Path) -> None:
    """Call it when there are no ``conflicts``. Raises ``ToolError`` and ``OSError``."""
    folders = [change for change in changes if is_folder(change.before)]
    for change in folders:  # It may have been made read-only.
        if is_folder(change.after):
            _restore_folder(change)
    for change in changes:  # So may a new one, which must be emptied.
        is_new = change.before is None and is_folder(change.after)
        if is_new and is_folder(now := state_at(change.path)) and now and not now.mode & stat.S_IWUSR:
            os.chmod(change.path, now.mode | stat.S_IWUSR)
    # A link that took the place of a folder goes first, so that nothing is written through it.
    links = [change for change in folders if change.after and change.after.kind == "link"]
    for batch in (links, changes):
        rewrites = [each for change in batch if (each := _rewrite(change, read))]
        rewrite_all(rewrites, lambda: None, CancelToken(), transit)
    for change in reversed(changes):
        if is_folder(change.before):
            _restore_folder(change)
        elif is_folder(change.after) and is_folder(state_at(change.path)):
            with contextlib.suppress(OSError):  # It holds files that are not the prompt's.
                os.rmdir(change.path)


def _rewrite(change: Change, read: Read) -> Rewrite | None:
    def content(state: State | None) -> Content | Streamed | None:
        if state is None or not has_content(state):
            return None
        if state.kind == "link":
            return Content(b"".join(read(state.digest)), is_link=True)
        return Streamed(functools.partial(read, state.digest), state.mode)

    if not change.is_of_a_file:
        return None
    now = state_at(change.path)
    if now == change.before or not (has_content(now) or has_content(change.before)):
        return None
    return Rewrite(Path(change.path), change.path, content(change.after), content(change.before))


def _restore_folder(change: Change) -> None:
    """A mode that someone has set since is left as it is."""
    assert change.before is not None
    if not is_folder(change.after) or state_at(change.path) in (change.after, None):
        os.makedirs(change.path, exist_ok=True)
        os.chmod(change.path, change.before.mode)
