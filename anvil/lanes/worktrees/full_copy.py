"""A copy of the workspace that commands can run in, and the search for what they changed.

What Git does not ignore is copied, and so are small ignored files. Each ignored folder, and ``.git``, is an
overlay: the sandbox shows the real one, and sends writes to a layer of this copy's own.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.held import is_held
from anvil.core.values import Value
from anvil.lanes.worktrees import copying
from anvil.lanes.worktrees.file_cache import Version, version_of
from anvil.lanes.worktrees.gitdir import copy_git_state
from anvil.lanes.worktrees.ignored_work import moved_in_copy, work_in_layer
from anvil.lanes.worktrees.isolated import Change
from anvil.lanes.worktrees.landing import files_in
from anvil.lanes.worktrees.originals import Extent
from anvil.lanes.worktrees.scratch import Site
from anvil.sandbox.guards import Ban
from anvil.sandbox.mounts import Mount, in_place, mount_points, work_folder
from anvil.sandbox.sandbox import Sandbox, SessionSandbox
from anvil.sandbox.views import Copy, overlay_or_read
from anvil.workspace.atomic_write import Content, content_at
from anvil.workspace.git import Git
from anvil.workspace.ignored import wholly_ignored
from anvil.workspace.removal import remove
from anvil.workspace.workspace import Workspace

MAX_IGNORED_FILE_BYTES = 8 << 20  # A larger one is mounted, read-only.
MAX_CHANGE_BYTES = 256 << 20

_BYTECODE = "__pycache__"  # Every lane writes its own, so where Git does not ignore it they would conflict.
_UNTRACKED = ("ls-files", "-z", "--others", "--exclude-standard")


class _Copied(Value, frozen=True):
    version: Version
    mode: int
    content: Extent | Content


class FullCopy:
    """One copy, which lives in ``folder``, and its sandbox."""

    def __init__(self, origin: Workspace, session: SessionSandbox, folder: Path, site: Site) -> None:
        self._origin = origin
        self._session = session
        self._folder = folder
        self._site = site
        self._tree = folder / "tree"
        self.cwd = self.twin(origin.cwd)
        self.layers: list[Mount] = []
        self._copied: dict[str, _Copied] = {}
        self._ignored: set[str] = set()
        self._stand_ins: set[tuple[int, int]] = set()  # The empty files that large ones are mounted on.
        self.sandbox: Sandbox | None = None
        self._git_dirs: dict[Path, Path] = {}  # By the top folder of each repository.

    def twin(self, real: Path) -> Path:
        return self._tree / real.relative_to(self._origin.root)

    def fill(self, token: CancelToken) -> None:
        """Raises ``OSError``, ``ToolError`` or ``CancelledError``."""
        origin, found = self._origin, copying.survey(self._origin, token)
        tops = copying.repositories(found)
        guards = self._session.bans.current(token)
        hidden = {path for path, guard in guards.items() if Ban.READ in guard.ban}
        hidden |= {str(place) for place in origin.private if place.is_relative_to(origin.cwd)}
        hidden = {path for path in hidden if origin.cwd in Path(path).parents}
        below_hidden = tuple(f"{path}/" for path in hidden)
        folders, loose = self._find_ignored(tops, token)
        found = {
            path: status
            for path, status in (loose | folders | found).items()
            if not f"{path}/".startswith(below_hidden)
        }
        large = {path for path in loose if path in found and found[path].st_size > MAX_IGNORED_FILE_BYTES}
        self._ignored = {str(self.twin(Path(path))) for path in (*loose, *folders)}
        (self._folder / "tmp").mkdir(0o700, parents=True)
        with self._site.cache.turn(token):
            small = {path: status for path, status in found.items() if path not in large}
            copying.fill(self._tree, origin.root, small, self._supply, token)
        points = mount_points()
        for file in map(Path, sorted(large)):
            self.twin(file).parent.mkdir(parents=True, exist_ok=True)
            self.twin(file).touch()
            self._stand_ins.add(_identity(self.twin(file).stat()))
            self.layers.append(in_place("read", file))
        for folder in map(Path, sorted(folders.keys() & found.keys())):
            keeps_writes = not self._folder.is_relative_to(folder)
            self.layers.append(overlay_or_read(folder, points, self._new_layer() if keeps_writes else None))
        for top in tops:
            self._add_git(top, token)
        for path, status in small.items():
            if stat.S_ISLNK(status.st_mode) and (link := content_at(twin := self.twin(Path(path)))):
                self._copied[str(twin)] = _Copied(version_of(twin.lstat()), 0, link)
        self.sandbox = self._session.for_copy(Copy(self.cwd, tuple(self.layers)), self._folder / "tmp")

    def stop(self) -> None:
        if self.sandbox:
            self.sandbox.stop()

    def close(self) -> None:
        """Unmounting a layer writes out all that waits for the disk, so the files are deleted first."""
        self.stop()
        with contextlib.suppress(OSError, RecursionError):
            for parent, _, files in os.walk(self._tree):
                for name in files:
                    os.unlink(f"{parent}/{name}")
        if self.sandbox:
            self.sandbox.close()

    def changes(self, written: Collection[Path]) -> tuple[list[Change], list[str]]:
        """What is to land, and the names of what is not, since Git ignores it. It stops the sandbox.

        What the file tools have ``written`` lands even so. So does what was moved to an ignored path.
        Raises ``OSError`` or ``ToolError``.
        """
        self.stop()
        wanted = {*self._listed(), *map(str, written)}
        now = dict(copying.statuses([*wanted, *self._copied], CancelToken(), must_reach=True))
        changed = [
            path
            for path in sorted({*now, *self._copied})
            if (path in now and version_of(now[path]))
            != (path in self._copied and self._copied[path].version)
        ]
        stand_ins = {path for path in changed if path in now and _identity(now[path]) in self._stand_ins}
        landing = {path for path in changed if path in wanted or path not in self._ignored} - stand_ins
        gone = {path: self._copied[path].version for path in landing if path not in now}
        ignored = self._new_ignored(landing)
        sources = {path: Path(path) for path in (*landing & now.keys(), *moved_in_copy(ignored, gone))}
        for layer in self._ignored_layers():
            found = work_in_layer(self._origin, layer, gone)
            sources |= {str(self.twin(path)): file for path, file in found.items()}
        sources = {path: file for path, file in sources.items() if not self._is_never_written(path)}
        if sum(file.lstat().st_size for file in sources.values()) > MAX_CHANGE_BYTES:
            raise ToolError(f"the files that it changed hold more than {MAX_CHANGE_BYTES >> 20} MiB")
        changes = []
        for path in sorted(landing := {*sources, *gone}):
            new = content_at(sources[path]) if path in sources else None
            new = new and Content(new.data, new.mode and new.mode & 0o777, new.is_link)
            if new != (base := self._original(path)):
                changes.append(Change(self._origin.cwd / self._name(path), base, new, protected=False))
        outermost = (path for path in ignored if not _is_below(path, ignored))
        left = {*changed, *outermost} - landing - self._mounted()
        places = {path: Path(path) for path in left}
        places |= {str(self.twin(layer.path)): layer.upper for layer in self._ignored_layers() if layer.upper}
        known = {*map(str, sources.values()), *self._copied}
        names = (self._name(path) for path, place in places.items() if _holds_more(place, known))
        return changes, sorted(name for name in names if _BYTECODE not in name)

    def may_have_committed_in(self) -> list[Path]:
        """The top folder of each repository, but those to which the lane is known to have added no object."""
        layers = {each.path.parent: each.upper for each in self.layers if each.path.name == ".git"}
        return [
            top
            for top in self._git_dirs
            if not (upper := layers.get(top)) or os.path.lexists(upper / "objects")
        ]

    def _is_never_written(self, path: str) -> bool:
        return is_held(path) or bool({_BYTECODE, ".git"} & set(self._name(path).lower().split("/")))

    def _name(self, path: str) -> str:
        return path.removeprefix(f"{self.cwd}/")

    def _supply(self, source: str, status: os.stat_result, target: str, token: CancelToken) -> None:
        version, extent = self._site.originals.copy(source, status, target, token)
        self._copied[target] = _Copied(version, status.st_mode & 0o777, extent)

    def _original(self, path: str) -> Content | None:
        copied = self._copied.get(path)
        if copied is None:
            return None
        if isinstance(copied.content, Content):
            return copied.content
        return Content(self._site.originals.read(copied.content), copied.mode)

    def _find_ignored(self, tops: list[Path], token: CancelToken) -> tuple[copying.Found, copying.Found]:
        """The folders, and the files outside them. Git also names a folder that holds only ignored files."""
        folders, files = [], []
        for top in tops:
            git = Git(start := max(top, self._origin.cwd), self._origin.runner, token)
            names = [name for name in _names(git, "--ignored", "--directory") if _BYTECODE not in name]
            listed = [f"{start}/{name[:-1]}" for name in names if name.endswith("/") and name != "./"]
            folders += wholly_ignored(git, listed)
            files += [f"{start}/{name}" for name in names if not name.endswith("/")]
        known = set(folders)
        outermost = ([path for path in paths if not _is_below(path, known)] for paths in (folders, files))
        return dict(copying.statuses(next(outermost), token)), dict(copying.statuses(next(outermost), token))

    def _new_layer(self) -> Path:
        (upper := self._folder / f"layer-{len(self.layers)}").mkdir()
        work_folder(upper).mkdir()
        return upper

    def _add_git(self, top: Path, token: CancelToken) -> None:
        """The lane's Git has the user's history, and a layer in which to commit, stash and branch."""
        own, common = copying.mirror(self._origin, top, self._tree, token)
        self._git_dirs[top] = own
        if not top.is_relative_to(self._origin.cwd) and common != top / ".git":  # No folder can cover a file.
            self.layers.append(in_place("overlay", common))
            return
        copy_git_state(own, common, state := self._new_layer(), more=b"worktree = ..\n")
        self.layers.append(Mount("overlay", top / ".git", (common,), state))

    def _listed(self, *options: str) -> Iterator[str]:
        """With no index, Git names every file that it does not ignore. It reads no ``.git`` of the lane's."""
        for top, git_dir in self._git_dirs.items():
            start = self.twin(max(top, self._origin.cwd))
            if not start.is_dir() or start.resolve() != start:
                continue
            places = {
                "GIT_DIR": git_dir,
                "GIT_WORK_TREE": self.twin(top),
                "GIT_INDEX_FILE": self._folder / "none",
            }
            git = Git(start, self._origin.runner, CancelToken(), {key: str(at) for key, at in places.items()})
            known = {f"{self.twin(top)}/" for top in self._git_dirs}
            paths = [f"{start}/{name}" for name in _names(git, *options)]
            while made := [path for path in paths if path[-1] == "/" and path not in known and not options]:
                for path in made:  # Git does not look into a repository that the lane made, or moved.
                    remove(Path(path, ".git"))
                    known.add(path)
                paths = [f"{start}/{name}" for name in _names(git)]
            yield from (path.removesuffix("/") for path in paths if path not in known)

    def _mounted(self) -> set[str]:
        return {str(self.twin(each.path)) for each in self.layers if self._origin.root in each.path.parents}

    def _ignored_layers(self) -> list[Mount]:
        return [layer for layer in self.layers if layer.upper and layer.path.name != ".git"]

    def _new_ignored(self, landing: set[str]) -> set[str]:
        """The files and folders that the lane made in the copy itself, and that Git ignores."""
        holding = {str(parent) for path in (*landing, *self._ignored) for parent in Path(path).parents}
        known = landing | self._mounted() | holding | self._copied.keys()
        return set(self._listed("--ignored", "--directory")) - known


def _names(git: Git, *options: str) -> list[str]:
    return os.fsdecode(git.run(*_UNTRACKED, *options)).split("\0")[:-1]


def _is_below(path: str, folders: Collection[str]) -> bool:
    while path := path.rpartition("/")[0]:
        if path in folders:
            return True
    return False


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_ino, status.st_mtime_ns


def _holds_more(place: Path, known: Collection[str]) -> bool:
    """Than bytecode, and the files that are ``known``."""
    with contextlib.suppress(RecursionError):
        if os.path.isdir(place) and not os.path.islink(place):
            return any(str(file) not in known and _BYTECODE not in file.parts for file in files_in(place))
    return True
