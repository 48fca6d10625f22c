"""What each kind of sandbox sees: a session's, and a private copy's."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from anvil.core.values import Value
from anvil.sandbox.bans import xdg_folder
from anvil.sandbox.guards import Ban, Guards
from anvil.sandbox.mounts import Mount, holds_a_mount, in_place, mount_points
from anvil.workspace.workspace import Workspace


class CopyMounts(Value, frozen=True):
    """A private copy of the session's directory, and what is mounted on it: ``.git``, and ignored folders."""

    folder: Path
    layers: tuple[Mount, ...]


def session_view(
    workspace: Workspace, write: Sequence[Path], git_folders: Sequence[Path], tmp: Path, guards: Guards
) -> list[Mount]:
    writable = (workspace.cwd, *workspace.additional, *write)
    mounts = _common(workspace, git_folders, tmp, writable)
    mounts += [in_place("write", folder) for folder in writable]
    # A linked worktree's are elsewhere, perhaps in an additional directory.
    banned = [*git_folders, *(Path(path) for path in _banned(guards, Ban.WRITE))]
    mounts += [in_place("read", path) for path in banned if _is_in(path, writable)]
    return mounts + _hidden(guards)


def read_only_view(
    workspace: Workspace, write: Sequence[Path], git_folders: Sequence[Path], tmp: Path, guards: Guards
) -> list[Mount]:
    """Before ``discarding``. Protected paths can be written too, since nothing comes of it."""
    writable = (workspace.cwd, *workspace.additional, *write)
    elsewhere = [folder for folder in git_folders if not _is_in(folder, writable)]
    mounts = _common(workspace, git_folders, tmp, writable)
    return mounts + [in_place("write", folder) for folder in (*writable, *elsewhere)] + _hidden(guards)


def copy_view(
    workspace: Workspace, write: Sequence[Path], copy: CopyMounts, tmp: Path, guards: Guards
) -> list[Mount]:
    """Nothing here reaches the host but the copy, which stands at the real path."""
    cwd, points = workspace.cwd, mount_points()
    mounts = _common(workspace, (), tmp, (cwd,))
    mounts += [in_place("read", folder) for folder in workspace.additional if not _is_in(folder, [cwd])]
    mounts += [overlay_or_read(folder, points) for folder in write if not _is_in(folder, [cwd])]
    mounts.append(Mount("write", cwd, (copy.folder,)))
    for layer in copy.layers:  # The lane may have moved one, or put a symlink in its way.
        place = copy.folder / layer.path.relative_to(cwd) if _is_in(layer.path, [cwd]) else layer.path
        if os.path.realpath(place) == str(place) and os.path.exists(place):
            mounts.append(layer)
    return mounts + _hidden(guards)


def overlay_or_read(folder: Path, points: Sequence[Path], upper: Path | None = None) -> Mount:
    return (
        in_place("read", folder)
        if holds_a_mount(folder, points)
        else Mount("overlay", folder, (folder,), upper)
    )


def _common(
    workspace: Workspace, git_folders: Sequence[Path], tmp: Path, writable: Sequence[Path]
) -> list[Mount]:
    mounts = [Mount("empty", Path("/run")), Mount("write", Path("/tmp"), (tmp,))]
    # These may lie in /tmp. The interpreter runs the spawner, so no command may change it either.
    python = Path(os.path.realpath(sys.base_prefix))
    needed = dict.fromkeys((workspace.root, *git_folders))
    mounts += [in_place("read", folder) for folder in needed if not _is_in(folder, writable)]
    if _is_in(python, (*writable, Path("/tmp"))) and python not in writable:
        mounts.append(in_place("read", python))
    cache = Path(os.path.realpath(xdg_folder(workspace.environ, "XDG_CACHE_HOME", ".cache")))
    if cache.is_dir() and not _is_in(cache, writable):  # Tools stay warm, and the host stays unchanged.
        mounts.append(overlay_or_read(cache, mount_points()))
    if workspace.patches and workspace.patches.is_dir():
        mounts.append(in_place("read", workspace.patches))
        mounts += [Mount("hidden", path) for path in workspace.patches.glob("*/")]  # Release 0.1 made these.
    return mounts


def _banned(guards: Guards, ban: Ban) -> Iterator[str]:
    """Without symlinks, which cannot be mounted on, and without what lies in another such folder."""
    paths = {path for path, guard in guards.items() if ban in guard.ban and guard.link is None}
    return (path for path in sorted(paths) if paths.isdisjoint(map(str, Path(path).parents)))


def _hidden(guards: Guards) -> list[Mount]:
    banned = (path for path, guard in guards.items() if Ban.READ in guard.ban and guard.link is None)
    return [Mount("hidden", Path(path)) for path in sorted(banned)]


def _is_in(path: Path, folders: Sequence[Path]) -> bool:
    return any(map(path.is_relative_to, folders))
