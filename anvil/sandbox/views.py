"""What each kind of sandbox sees: a session's, and a private copy's."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from anvil.core.values import Value
from anvil.sandbox.guards import Ban, Guards
from anvil.sandbox.mounts import Mount, holds_a_mount, in_place, is_in, mount_points
from anvil.sandbox.toolchains import Toolchains
from anvil.workspace.workspace import Workspace


class CopyMounts(Value, frozen=True):
    """A private copy of the session's directory, and what is mounted on it: ``.git``, and ignored folders."""

    folder: Path
    layers: tuple[Mount, ...]


class Views(Value, frozen=True):
    """Makes the mounts of a session's sandboxes. ``blank`` is a file of settings that sets nothing."""

    workspace: Workspace
    write: Sequence[Path]
    toolchains: Toolchains
    blank: Path

    @property
    def writable(self) -> tuple[Path, ...]:
        return self.workspace.cwd, *self.workspace.additional, *self.write

    def session(self, git_folders: Sequence[Path], tmp: Path, guards: Guards) -> list[Mount]:
        writable = self.writable
        mounts = self._common(git_folders, tmp, writable)
        mounts += [in_place("write", folder) for folder in writable]
        # A linked worktree's are elsewhere, perhaps in an additional directory.
        banned = [*git_folders, *(Path(path) for path in _banned(guards, Ban.WRITE))]
        mounts += [in_place("read", path) for path in banned if is_in(path, writable)]
        return mounts + self._hidden(guards)

    def read_only(self, git_folders: Sequence[Path], tmp: Path, guards: Guards) -> list[Mount]:
        """Before ``discarding``. Protected paths can be written too, since nothing comes of it."""
        writable = self.writable
        elsewhere = [folder for folder in git_folders if not is_in(folder, writable)]
        mounts = self._common(git_folders, tmp, writable)
        return mounts + [in_place("write", each) for each in (*writable, *elsewhere)] + self._hidden(guards)

    def copy(self, copy: CopyMounts, tmp: Path, guards: Guards) -> list[Mount]:
        """Nothing here reaches the host but the copy, which stands at the real path."""
        cwd, points = self.workspace.cwd, mount_points()
        mounts = self._common((), tmp, (cwd,))
        mounts += [in_place("read", each) for each in self.workspace.additional if not is_in(each, [cwd])]
        mounts += [overlay_or_read(folder, points) for folder in self.write if not is_in(folder, [cwd])]
        mounts.append(Mount("write", cwd, (copy.folder,)))
        for layer in copy.layers:  # The lane may have moved one, or put a symlink in its way.
            place = copy.folder / layer.path.relative_to(cwd) if is_in(layer.path, [cwd]) else layer.path
            if is_in(place, [Path("/run")]) or (os.path.realpath(place) == str(place) and place.exists()):
                mounts.append(layer)
        return mounts + self._hidden(guards)

    def _common(self, git_folders: Sequence[Path], tmp: Path, writable: Sequence[Path]) -> list[Mount]:
        workspace = self.workspace
        mounts = [Mount("empty", Path("/run")), Mount("write", Path("/tmp"), (tmp,))]
        mounts += self.toolchains.mounts(writable)
        # These may lie in /tmp. The interpreter runs the spawner, so no command may change it either.
        python = Path(os.path.realpath(sys.base_prefix))
        needed = dict.fromkeys((workspace.root, *git_folders))
        mounts += [in_place("read", folder) for folder in needed if not is_in(folder, writable)]
        if is_in(python, (*writable, Path("/tmp"))) and python not in writable:
            mounts.append(in_place("read", python))
        if workspace.patches and workspace.patches.is_dir():
            mounts.append(in_place("read", workspace.patches))
            mounts += [Mount("hidden", path) for path in workspace.patches.glob("*/")]  # Of release 0.1.
        return mounts

    def _hidden(self, guards: Guards) -> list[Mount]:
        banned = {
            Path(path) for path, guard in guards.items() if Ban.READ in guard.ban and guard.link is None
        }
        blanks = [
            mount
            for mount in self.toolchains.blanks(self.blank)
            if mount.path in banned and banned.isdisjoint(mount.path.parents)
        ]
        return [*(Mount("hidden", path) for path in sorted(banned)), *blanks]


def overlay_or_read(folder: Path, points: Sequence[Path], upper: Path | None = None) -> Mount:
    return (
        in_place("read", folder)
        if holds_a_mount(folder, points)
        else Mount("overlay", folder, (folder,), upper)
    )


def _banned(guards: Guards, ban: Ban) -> Iterator[str]:
    """Without symlinks, which cannot be mounted on, and without what lies in another such folder."""
    paths = {path for path, guard in guards.items() if ban in guard.ban and guard.link is None}
    return (path for path in sorted(paths) if paths.isdisjoint(map(str, Path(path).parents)))
