"""The folders that worktrees live in. Each has a lock, so any runtime can tell which were left by a crash."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from actors.cancel import CancelToken
from actors.errors import ToolError
from anvil.places import Places
from anvil.store.owners import Owner
from anvil.tools.names import escape
from anvil.tools.workspace import Workspace

if TYPE_CHECKING:
    from anvil.worktrees.worktree import Worktree

_LOCKS = "locks"


class Worktrees:
    """One for each runtime. Any thread may use it."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._owners: dict[Path, Owner] = {}
        with contextlib.suppress(OSError), contextlib.closing(Owner(places.worktrees / _LOCKS)) as owner:
            for name in os.listdir(places.worktrees):
                if name != _LOCKS and not owner.is_alive(name):
                    _remove(places.worktrees / name)

    def open(self, workspace: Workspace, session_id: str, token: CancelToken) -> Worktree:
        """Copy the workspace as it is now. Raises ``ToolError`` or ``CancelledError``, and leaves nothing."""
        from anvil.worktrees.copying import copy_workspace
        from anvil.worktrees.worktree import Worktree

        with contextlib.ExitStack() as undo:
            try:
                folder = self._claim()
                undo.callback(self._release, folder)
                cwd = copy_workspace(workspace, folder, token)
            except (OSError, ToolError) as error:
                raise ToolError(
                    f"No worktree could be made: {escape(str(error)).removesuffix('.')}. "
                    "Use permission_mode inherit instead."
                ) from None
            return Worktree(workspace, cwd, self._places.patches(session_id), token, undo.pop_all().close)

    def close(self) -> None:
        for folder in list(self._owners):
            self._release(folder)

    def _claim(self) -> Path:
        """A folder's lock is taken before the folder is made, and dropped after it is gone."""
        self._places.worktrees.mkdir(0o700, parents=True, exist_ok=True)
        owner = Owner(self._places.worktrees / _LOCKS)
        folder = self._places.worktrees / owner.name
        self._owners[folder] = owner
        return folder

    def _release(self, folder: Path) -> None:
        _remove(folder)
        if owner := self._owners.pop(folder, None):
            owner.close()


def _remove(folder: Path) -> None:
    import shutil

    with contextlib.suppress(RecursionError):  # A lane can nest folders about as deep as Python can recurse.
        shutil.rmtree(folder, ignore_errors=True)
