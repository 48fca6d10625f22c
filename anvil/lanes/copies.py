"""The private copy that one lane works in, and the search for what the lane changed there.

A copy holds a snapshot of the workspace. For a lane with a shell it also holds the small ignored files, and
each ignored folder and ``.git`` is an overlay: the sandbox shows the real one, and sends writes to a layer.
Where there are no overlays, ignored folders are read-only, and ``.git`` borrows the user's objects.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.changes.apply import write_edits
from anvil.changes.merge import files_in
from anvil.changes.snapshots import Copy, Snapshot
from anvil.changes.stamps import PERMISSIONS, stamp_of, statuses
from anvil.changes.store import ChangeStore, Edit
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.held import is_held
from anvil.lanes.lane_git import COMMON, GitFolders, LaneCommits
from anvil.lanes.workspaces import ConfinedWorkspace, IsolatedWorkspace
from anvil.sandbox.bans import Ban
from anvil.sandbox.mounts import Mount, in_place, mount_points, overlay_or_read, work_folder
from anvil.sandbox.sandbox import Sandbox, SessionSandbox
from anvil.sandbox.views import CopyMounts
from anvil.workspace.atomic_write import content_at
from anvil.workspace.git import Git, ignored_among, wholly_ignored
from anvil.workspace.removal import remove
from anvil.workspace.workspace import Workspace

MAX_IGNORED_FILE_BYTES = 8 << 20  # A larger one is mounted, read-only.
MAX_CHANGE_BYTES = 256 << 20

_BYTECODE = "__pycache__"  # Every lane writes its own, so where Git does not ignore it they would conflict.


class LaneCopy:
    """The copy of a lane that has only the file tools. Methods raise ``OSError`` and ``ToolError``."""

    sandbox: Sandbox | None = None

    def __init__(self, origin: Workspace, store: ChangeStore, copy: Copy) -> None:
        self.copy = copy
        self.cwd = copy.folder / origin.cwd.relative_to(origin.root)
        self.workspace = IsolatedWorkspace(origin, self.cwd)
        self._origin, self._store = origin, store
        self._git: dict[Path, GitFolders] = {}  # By the top folder of each repository.
        self._given: set[str] = set()  # The files that Anvil wrote for a repair.

    def check_out(self, snapshot: Snapshot, token: CancelToken, twin: Copy | None = None) -> None:
        """Hold this snapshot, in place of whatever the copy held."""
        self.copy.forget(self._named())
        self.workspace.written.clear()
        self.tree, self._given = snapshot.tree, set()
        self._fill(snapshot, token, twin)
        self.cwd.mkdir(parents=True, exist_ok=True)
        for top in snapshot.tops:
            self._git[top] = folders = GitFolders.of(Git(top, self._origin.runner, token, may_filter=False))
            remove(mirror := self._twin(top) / ".git")
            mirror.parent.mkdir(parents=True, exist_ok=True)
            folders.mirror(mirror)

    def put(self, edits: Sequence[Edit]) -> None:
        """Make these edits, which then count as the lane's."""
        write_edits(self.copy.folder, self._origin.root, edits)
        self._given = {self._store.name_of(edit.path) for edit in edits}

    def state(self) -> object:
        """Return a value that changes whenever the lane changes a file."""
        return dict(self._stamps(self._named()))

    def edits(self) -> tuple[list[Edit], list[str]]:
        """Return the lane's change, and the names of what it wrote that is no part of that."""
        return self._edits({name: self.copy.folder / name for name in self._named()}), []

    def clean(self) -> None:
        """Make the copy fit for another lane."""
        self.copy.forget([*self._named(), *(self._store.name_of(top / ".git") for top in self._git)])

    def _fill(self, snapshot: Snapshot, token: CancelToken, twin: Copy | None) -> None:
        self.copy.check_out(snapshot, token, twin=twin)

    def _named(self) -> set[str]:
        """Name the files that Anvil's own tools have written, which land even where Git ignores them."""
        return self._given | {str(path.relative_to(self.copy.folder)) for path in self.workspace.written}

    def _stamps(self, names: Iterable[str]) -> Iterator[tuple[str, int]]:
        return ((name, stamp_of(status)) for name, status in statuses(self.copy.folder, names, CancelToken()))

    def _edits(self, places: Mapping[str, Path]) -> list[Edit]:
        """Compare the files at these places with the snapshot."""
        sizes = {name: place.lstat().st_size for name, place in places.items() if _is_real(place)}
        if sum(sizes.values()) > MAX_CHANGE_BYTES:
            raise ToolError(f"the files that it changed hold more than {MAX_CHANGE_BYTES >> 20} MiB")
        edits, names = [], sorted(places)
        for name, old in zip(names, self._store.read(self.tree, names), strict=True):
            path, stamp = self._origin.root / name, self.copy.sources.get(name)
            if old is None and stamp and os.path.lexists(path) and stamp == stamp_of(path.lstat()):
                old = content_at(path)  # It is ignored, so the snapshot lacks it.
            if old and stamp and not old.is_link:
                old = replace(old, mode=stamp & PERMISSIONS)
            new = content_at(places[name]) if name in sizes else None
            new = new and replace(new, mode=new.mode and new.mode & PERMISSIONS)
            if old != new:
                edits.append(Edit(path, old, new))
        return edits

    def _twin(self, real: Path) -> Path:
        return self.copy.folder / real.relative_to(self._origin.root)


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
        self._loose: list[str] = []  # The ignored files that are copied.
        self._stand_ins: dict[str, int] = {}  # The inodes of the empty files that large ones are mounted on.
        self._landing: set[str] = set()
        self._is_mounted = False
        self._last_scan: tuple[set[str], set[str]] | None = None  # It holds while the sandbox is stopped.
        self.workspace = ConfinedWorkspace(origin, self.cwd, self._layers)

    def check_out(self, snapshot: Snapshot, token: CancelToken, twin: Copy | None = None) -> None:
        """For a repair, what the lane wrote in ignored places and in its Git stays."""
        self._last_scan = None
        if self._is_mounted:
            self.sandbox.restart()
            self.copy.forget(self._landing)
        else:
            self._find_ignored(snapshot, token)
        super().check_out(snapshot, token)
        for layer in self._layers:
            (place := self._twin(layer.path)).parent.mkdir(parents=True, exist_ok=True)
            if layer.path.is_dir():
                place.mkdir(exist_ok=True)
            elif not os.path.lexists(place):
                place.touch()
                self._stand_ins[self._store.name_of(layer.path)] = place.stat().st_ino
        if not self._is_mounted:
            for top, folders in self._git.items():
                self._add_git(top, folders)
            (tmp := self.folder / "tmp").mkdir()
            self.workspace.tmp = tmp
            mounts = CopyMounts(self.cwd, (*self._layers, *self._git_layers))
            self.sandbox, self._is_mounted = self._session.for_copy(mounts, tmp), True

    def state(self) -> object:
        changed = [name for name in self.copy.scan()[0] if not _never_lands(name)]
        return dict.fromkeys(changed) | dict(self._stamps(changed))

    def edits(self) -> tuple[list[Edit], list[str]]:
        """Stop the sandbox and search the copy. A file that was moved to an ignored path lands too."""
        self.sandbox.stop()
        here, stand_ins = self.copy.folder, set(self._stand_ins.values())
        changed, _ = self._last_scan = self.copy.scan()
        gone = {name for name in changed if name in self.copy.stamps and not _is_real(here / name)}
        places = {name: here / name for name in changed - gone if not _never_lands(name)}
        places = {name: place for name, place in places.items() if place.lstat().st_ino not in stand_ins}
        for layer in self._layers:
            if upper := layer.upper:
                found = ((layer.path / file.relative_to(upper), file) for file in files_in(upper))
                places |= {self._store.name_of(path): file for path, file in found if _is_real(file)}
        tracked = self.copy.stamps.keys() - set(self._loose)
        outside = [name for name in places if name not in tracked and not _never_lands(name)]
        gone -= set(self._loose)
        left = self._ignored(outside) - self._named()
        self._landing = places.keys() - left
        left -= self._moved(gone, {name: places[name] for name in left})
        landing = {
            name: place for name, place in places.items() if name not in left and not _never_lands(name)
        }
        self._landing = {*landing, *gone}
        edits = self._edits(landing | {name: here / name for name in gone})
        return edits, sorted({self._outermost(name) for name in left})

    def clean(self) -> None:
        self.sandbox.stop()
        changed, made = self._last_scan or self.copy.scan()
        self.copy.forget(changed | made)

    def with_commits(self) -> Iterator[tuple[Path, LaneCommits]]:
        """Yield each repository to which the lane may have added an object. The sandbox must be running."""
        for top in self._git:
            uppers = [
                each.upper
                for each in self._git_layers
                if each.upper and top / ".git" in (each.path, each.path.parent)
            ]
            if not uppers or any(os.path.lexists(upper / "objects") for upper in uppers):
                yield (
                    top,
                    LaneCommits(self._origin, top, self.sandbox, self._twin(max(top, self._origin.cwd))),
                )

    def _fill(self, snapshot: Snapshot, token: CancelToken, twin: Copy | None) -> None:
        loose = {name: stamp_of(status) for name, status in statuses(self._origin.root, self._loose, token)}
        self.copy.check_out(snapshot, token, loose)

    def _find_ignored(self, snapshot: Snapshot, token: CancelToken) -> None:
        """Git also names a folder that holds only ignored files, where a new file would not be ignored."""
        origin, folders, files = self._origin, list[str](), list[str]()
        is_left_out = left_out_by(origin, self._session, token)
        for top in snapshot.tops:
            git = Git(start := max(top, origin.cwd), origin.runner, token, may_filter=False)
            listing = git.run("ls-files", "-z", "--others", "--exclude-standard", "--ignored", "--directory")
            names = [name for name in os.fsdecode(listing).split("\0")[:-1] if not _never_lands(name)]
            folders += wholly_ignored(
                git, [f"{start}/{name[:-1]}" for name in names if name[-1] == "/" and name != "./"]
            )
            files += [f"{start}/{name}" for name in names if name[-1] != "/"]
        whole, points = set(map(Path, folders)), mount_points()
        for path in map(Path, sorted([*folders, *files])):
            if not whole.isdisjoint(path.parents) or (is_left_out and is_left_out(str(path))):
                continue
            if path in whole:
                keeps_writes = self._session.bwrap.has_overlays and not self.folder.is_relative_to(path)
                self._layers.append(
                    overlay_or_read(path, points, self._new_layer() if keeps_writes else None)
                )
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
        if (
            not top.is_relative_to(self._origin.cwd) and folders.common != dot_git
        ):  # No folder can cover a file.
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
        self._git_layers.append(
            Mount("overlay", dot_git if shared == own else dot_git / COMMON, (folders.common,), shared)
        )

    def _ignored(self, names: Sequence[str]) -> set[str]:
        """Ask which of these the copy's rules ignore. Git reads no ``.git`` that the lane could write."""
        by_top: dict[Path, list[str]] = {}
        for name in names:
            top = max(top for top in self._git if (self._origin.root / name).is_relative_to(top))
            by_top.setdefault(top, []).append(name)
        ignored, start = set[str](), f"{self._origin.root}/"
        layered = tuple(f"{self._store.name_of(layer.path)}/" for layer in self._layers)
        for top, some in by_top.items():
            # The rules for an overlaid folder may lie inside it, so the real workspace answers for those.
            real = Git(top, self._origin.runner, CancelToken(), may_filter=False)
            inside = {start + name for name in some if name.startswith(layered)}
            new = [path for path in inside if not os.path.lexists(path) and os.path.realpath(path) == path]
            admitted = set(new) - set(ignored_among(real, new))
            holders = {
                str(layer.path)
                for layer in self._layers
                if any(path.startswith(f"{layer.path}/") for path in admitted)
            }
            # A rule may have gone since, as when the user deletes a cache that has its own .gitignore.
            still = tuple(f"{folder}/" for folder in wholly_ignored(real, sorted(holders)))
            ignored |= {
                path.removeprefix(start)
                for path in inside
                if not (path in admitted and path.startswith(still))
            }
            env = {"GIT_DIR": str(self._git[top].own), "GIT_WORK_TREE": str(self._twin(top))}
            git, here = (
                Git(self._twin(top), self._origin.runner, CancelToken(), env, may_filter=False),
                f"{self.copy.folder}/",
            )
            found = ignored_among(git, [here + name for name in some if not name.startswith(layered)])
            ignored |= {path.removeprefix(here) for path in found}
        return ignored

    def _moved(self, gone: Collection[str], ignored: Mapping[str, Path]) -> set[str]:
        """Find the ignored files that came from a path that is gone, or else only the deletion would land.

        A move keeps a file's size and time. One that has kept its name may have been edited too.
        """
        marks = {
            (was.st_size, was.st_mtime_ns) for _, was in statuses(self._origin.root, gone, CancelToken())
        }
        names = set(map(os.path.basename, gone))
        beside = {
            name: os.path.join(os.path.dirname(name), "anvil-probe") for name in (ignored if gone else ())
        }
        in_ignored_folders = self._ignored(list(set(beside.values())))
        return {
            name
            for name, place in (ignored.items() if gone else ())
            if (place.lstat().st_size, place.lstat().st_mtime_ns) in marks
            or (
                place.name in names
                and name not in self.copy.stamps
                and beside[name] not in in_ignored_folders
            )
        }

    def _outermost(self, name: str) -> str:
        """Name an ignored file as a model should, by the first folder above it that holds nothing to land."""
        parts = Path(name).relative_to(self._origin.cwd.relative_to(self._origin.root)).parts
        for count in range(1, len(parts)):
            folder = self._origin.cwd.joinpath(*parts[:count])
            is_new = not folder.exists() and not any(
                each.startswith(f"{self._store.name_of(folder)}/") for each in self._landing
            )
            if is_new or any(layer.path == folder for layer in self._layers):
                return "/".join(parts[:count])
        return "/".join(parts)


def left_out_by(
    workspace: Workspace, sandbox: SessionSandbox | None, token: CancelToken
) -> Callable[[str], object] | None:
    """Return a test for the paths that enter no copy and no store: hidden ones, and Anvil's own."""
    guards = sandbox.bans.current(token) if sandbox else {}
    places = [*(Path(path) for path, guard in guards.items() if Ban.READ in guard.ban), *workspace.private]
    starts, rules = (
        tuple(f"{place}/" for place in places if workspace.cwd in place.parents),
        workspace.hidden(),
    )
    return (lambda path: f"{path}/".startswith(starts) or rules.match(path)) if starts or rules else None


def _never_lands(name: str) -> bool:
    return is_held(name) or not {_BYTECODE, ".git"}.isdisjoint(name.lower().split("/"))


def _is_real(path: Path) -> bool:
    """Tell whether a file or a symlink is at this very path, and not behind another symlink."""
    return (os.path.islink(path) or os.path.isfile(path)) and os.path.realpath(path.parent) == str(
        path.parent
    )
