"""The private copy of a lane that has a shell, and the search for what the lane changed there.

Besides a snapshot, it holds the small ignored files. Each ignored folder and ``.git`` is an overlay: the
sandbox shows the real one, and sends writes to a layer. Where there are no overlays, ignored folders are
read-only, and ``.git`` borrows the user's objects.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from anvil.changes.merge import files_in
from anvil.changes.snapshots import Copy, Snapshot
from anvil.changes.stamps import stamps_in, statuses
from anvil.changes.store import ChangeStore, Edit
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.held import is_held
from anvil.file_names import escape
from anvil.lanes.copies import COMMON, GitFolders, IsolatedWorkspace, LaneCopy, is_real_file, left_out_by
from anvil.sandbox.mounts import Mount, in_place, mount_points, overlay_or_read, work_folder
from anvil.sandbox.sandbox import Sandbox, SessionSandbox
from anvil.sandbox.views import CopyMounts
from anvil.workspace.git import ignored_among, wholly_ignored
from anvil.workspace.workspace import Workspace

MAX_IGNORED_FILE_BYTES = 8 << 20  # A larger one is mounted, read-only.

_BYTECODE = "__pycache__"  # Every lane writes its own, so where Git does not ignore it they would conflict.


class ConfinedCopy(LaneCopy):
    """The copy of a lane that has a shell. Its layers and its ``/tmp`` lie in ``folder``."""

    sandbox: Sandbox

    def __init__(
        self, origin: Workspace, store: ChangeStore, copy: Copy, session: SessionSandbox, folder: Path
    ) -> None:
        super().__init__(origin, store, copy)
        self.folder = folder
        self._session = session
        self._layers: list[Mount] = []  # Over what Git ignores.
        self._git_layers: list[Mount] = []
        self._stand_ins: dict[str, int] = {}  # The inodes of the empty files that large ones are mounted on.
        self._landing: set[str] = set()  # The files of the change that it last proposed.
        self._is_mounted = False
        self._last_scan: tuple[set[str], set[str]] | None = None  # It holds while the sandbox is stopped.
        self.workspace = ConfinedWorkspace(origin, self.cwd, self._layers)

    def check_out(self, snapshot: Snapshot, token: CancelToken, template: Copy | None = None) -> None:
        """Hold this snapshot. For a repair, what the lane wrote in ignored places and in its Git stays."""
        self._last_scan = None
        if self._is_mounted:
            self.sandbox.restart()
            self.copy.forget(self._landing)
        else:
            self._find_ignored(snapshot, token)
        super().check_out(snapshot, token)
        for layer in self._layers:
            (place := self._in_copy(layer.path)).parent.mkdir(parents=True, exist_ok=True)
            if layer.path.is_dir():
                place.mkdir(exist_ok=True)
            elif not os.path.lexists(place):
                place.touch()
                self._stand_ins[self._store.name_of(layer.path)] = place.stat().st_ino
        if not self._is_mounted:
            for top, folders in self._repositories.items():
                self._add_git(top, folders)
            (tmp := self.folder / "tmp").mkdir()
            self.workspace.tmp = tmp
            mounts = CopyMounts(self.cwd, (*self._layers, *self._git_layers))
            self.sandbox, self._is_mounted = self._session.for_copy(mounts, tmp), True

    def state(self) -> object:
        changed = [name for name in self.copy.scan()[0] if not _never_lands(name)]
        return dict.fromkeys(changed) | stamps_in(self.copy.folder, changed, CancelToken())

    def edits(self) -> tuple[list[Edit], list[str]]:
        """Stop the sandbox and search the copy. A file that was moved to an ignored path lands too."""
        self.sandbox.stop()
        here, stand_ins = self.copy.folder, set(self._stand_ins.values())
        changed, _ = self._last_scan = self.copy.scan()
        gone = {name for name in changed if name in self.copy.stamps and not is_real_file(here / name)}
        places = {name: here / name for name in changed - gone if not _never_lands(name)}
        places = {name: place for name, place in places.items() if place.lstat().st_ino not in stand_ins}
        for layer in self._layers:
            if upper := layer.upper:
                for file in filter(is_real_file, files_in(upper)):
                    if not _never_lands(name := self._store.name_of(layer.path / file.relative_to(upper))):
                        places[name] = file
        tracked = self.copy.stamps.keys() - set(self._loose)
        gone &= tracked
        left = self._ignored(places.keys() - tracked) - self._named()
        left -= self._moved(gone, {name: places[name] for name in left})
        landing = {name: places[name] for name in places.keys() - left} | {name: here / name for name in gone}
        self._landing = set(landing)
        return self._edits(landing), sorted({self._outermost(name) for name in left})

    def clean(self) -> None:
        self.sandbox.stop()
        changed, made = self._last_scan or self.copy.scan()
        self.copy.forget(changed | made)

    def with_commits(self) -> Iterator[tuple[Path, Path]]:
        """Yield the top of each repository that may have a new object, and a folder of it in the copy."""
        for top in self._repositories:
            layers = (each for each in self._git_layers if top / ".git" in (each.path, each.path.parent))
            uppers = [each.upper for each in layers if each.upper]
            if not uppers or any(os.path.lexists(upper / "objects") for upper in uppers):
                yield top, self._in_copy(max(top, self._origin.cwd))

    def _find_ignored(self, snapshot: Snapshot, token: CancelToken) -> None:
        """Sort what Git ignores into layers, and loose files that are small enough to copy."""
        origin, folders, files = self._origin, list[str](), list[str]()
        is_left_out = left_out_by(origin, self._session, token)
        for top in snapshot.tops:
            start = max(top, origin.cwd)
            git = self._git(start, token)
            listing = git.names(
                "ls-files", "-z", "--others", "--exclude-standard", "--ignored", "--directory"
            )
            names = [name for name in listing if not _never_lands(name)]
            # Git also names a folder that holds only ignored files, where a new file would not be ignored.
            named = [f"{start}/{name[:-1]}" for name in names if name[-1] == "/" and name != "./"]
            folders += wholly_ignored(git, named)
            files += [f"{start}/{name}" for name in names if name[-1] != "/"]
        whole, points = set(map(Path, folders)), mount_points()
        for path in map(Path, sorted([*folders, *files])):
            if not whole.isdisjoint(path.parents) or (is_left_out and is_left_out(str(path))):
                continue
            if path in whole:
                keeps_writes = self._session.bwrap.has_overlays and not self.folder.is_relative_to(path)
                upper = self._new_layer() if keeps_writes else None
                self._layers.append(overlay_or_read(path, points, upper))
            elif os.path.lexists(path) and path.lstat().st_size > MAX_IGNORED_FILE_BYTES:
                self._layers.append(in_place("read", path))
            else:
                self._loose.append(self._store.name_of(path))

    def _new_layer(self) -> Path:
        upper = Path(tempfile.mkdtemp(prefix="layer-", dir=self.folder))
        upper.chmod(0o755)
        work_folder(upper).mkdir()
        return upper

    def _add_git(self, top: Path, folders: GitFolders) -> None:
        """Give the lane's Git the user's history, and a layer in which to commit, stash and branch."""
        dot_git = top / ".git"
        if not top.is_relative_to(self._origin.cwd) and folders.common != dot_git:
            # This .git is a file outside the copy, and no folder can cover a file.
            self._git_layers.append(in_place("overlay", folders.common))
            return
        own = shared = self._new_layer()
        if not self._session.bwrap.has_overlays:
            folders.borrow(own, objects := Path("/run/git", own.name))
            self._git_layers += (
                Mount("write", dot_git, (own,)),
                Mount("read", objects, ((folders.common / "objects").resolve(),)),
            )
            return
        if folders.has_own_refs:
            shared = self._new_layer()
            self._git_layers.append(Mount("overlay", dot_git, (folders.own,), own))
        folders.copy_state(own, shared, more=b"worktree = ..\n")
        place = dot_git if shared == own else dot_git / COMMON
        self._git_layers.append(Mount("overlay", place, (folders.common,), shared))

    def _ignored(self, names: Iterable[str]) -> set[str]:
        """Ask which of these the copy's rules ignore. Git reads no ``.git`` that the lane could write."""
        by_top: dict[Path, list[str]] = {}
        for name in names:
            top = max(top for top in self._repositories if (self._origin.root / name).is_relative_to(top))
            by_top.setdefault(top, []).append(name)
        ignored, here = set[str](), f"{self.copy.folder}/"
        layered = tuple(f"{self._store.name_of(layer.path)}/" for layer in self._layers)
        for top, some in by_top.items():
            ignored |= self._ignored_in_layers(top, [name for name in some if name.startswith(layered)])
            tree = self._in_copy(top)
            git = self._git(tree, GIT_DIR=str(self._repositories[top].own), GIT_WORK_TREE=str(tree))
            found = ignored_among(git, [here + name for name in some if not name.startswith(layered)])
            ignored |= {path.removeprefix(here) for path in found}
        return ignored

    def _ignored_in_layers(self, top: Path, names: Sequence[str]) -> set[str]:
        """Ask the real workspace which of these it ignores, since an overlaid folder may hold the rules."""
        git, start = self._git(top), f"{self._origin.root}/"
        paths = [start + name for name in names]
        new = [path for path in paths if not os.path.lexists(path) and os.path.realpath(path) == path]
        admitted = set(new) - set(ignored_among(git, new))
        folders = (str(layer.path) for layer in self._layers)
        holders = [folder for folder in folders if any(path.startswith(f"{folder}/") for path in admitted)]
        # A rule may have gone since, as when the user deletes a cache that has its own .gitignore.
        still = tuple(f"{folder}/" for folder in wholly_ignored(git, holders))
        return set(names) - {path.removeprefix(start) for path in admitted if path.startswith(still)}

    def _moved(self, gone: Collection[str], ignored: Mapping[str, Path]) -> set[str]:
        """Find the ignored files that came from a path that is gone, or else only the deletion would land.

        A move keeps a file's size and time. One that has kept its name may have been edited too.
        """
        if not gone:
            return set()
        originals = statuses(self._origin.root, gone, CancelToken())
        marks = {(status.st_size, status.st_mtime_ns) for _, status in originals}
        names = set(map(os.path.basename, gone))
        beside = {name: os.path.join(os.path.dirname(name), "anvil-probe") for name in ignored}
        in_ignored_folders = self._ignored(set(beside.values()))

        def has_moved(name: str, place: Path) -> bool:
            status = place.lstat()
            is_new_namesake = place.name in names and name not in self.copy.stamps
            is_same = (status.st_size, status.st_mtime_ns) in marks
            return is_same or (is_new_namesake and beside[name] not in in_ignored_folders)

        return {name for name, place in ignored.items() if has_moved(name, place)}

    def _outermost(self, name: str) -> str:
        """Name an ignored file as a model should, by the first folder above it that holds nothing to land."""
        parts = Path(name).relative_to(self._origin.cwd.relative_to(self._origin.root)).parts
        for count in range(1, len(parts)):
            folder = self._origin.cwd.joinpath(*parts[:count])
            start = f"{self._store.name_of(folder)}/"
            is_new = not folder.exists() and not any(each.startswith(start) for each in self._landing)
            if is_new or any(layer.path == folder for layer in self._layers):
                return "/".join(parts[:count])
        return "/".join(parts)


class ConfinedWorkspace(IsolatedWorkspace):
    """Shows the file tools what the lane's commands see, under the names that they print."""

    def __init__(self, origin: Workspace, cwd: Path, layers: Sequence[Mount]) -> None:
        super().__init__(origin, cwd)
        self.shown_cwd = origin.cwd
        self._layers = layers  # Over what Git ignores.

    def resolve(self, path: str, *, write: bool = False) -> Path:
        real = self._in_copy(path)
        if not real.is_relative_to(self.cwd):
            return super().resolve(path, write=write)
        original = self._origin.cwd / real.relative_to(self.cwd)
        layer = next((layer for layer in self._layers if original.is_relative_to(layer.path)), None)
        if layer and not write:
            return self._in_layer(layer, original)
        if write and not real.is_dir():
            if layer:
                raise ToolError(
                    f"Git ignores {self._origin.show(layer.path)}, so a change to it would not land. "
                    "To change it for yourself alone, use a command."
                )
            self._note_write(path, real)
        return real

    def _in_copy(self, path: str) -> Path:
        """Resolve a path, where the real workspace stands for the copy, also if a symlink names it."""
        given = self.locate(path)
        for _ in range(8):
            if given.is_relative_to(self._origin.cwd) and not given.is_relative_to(self.cwd):
                path = str(self.cwd / given.relative_to(self._origin.cwd))
            given = Workspace.resolve(self, path)
            if given.is_relative_to(self.cwd) or not given.is_relative_to(self._origin.cwd):
                return given
        raise ToolError(f"{escape(path)}: Too many levels of symbolic links.")

    def _in_layer(self, layer: Mount, original: Path) -> Path:
        """Return the file that the lane has written in a layer, or else the user's."""
        if layer.upper:
            own = Path(os.path.realpath(layer.upper / original.relative_to(layer.path)))
            if own.is_relative_to(layer.upper) and own.exists() and not (own.is_dir() and original.is_dir()):
                return own
        return Workspace.resolve(self, str(original))


def _never_lands(name: str) -> bool:
    return is_held(name) or not {_BYTECODE, ".git"}.isdisjoint(name.lower().split("/"))
