"""The private copy that one lane works in: its files, its ``.git``, and what its file tools may reach.

A copy holds a snapshot of the workspace. ``confined_copies.py`` adds what a lane with a shell needs.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.changes.apply import write_edits
from anvil.changes.snapshots import Copy, Snapshot
from anvil.changes.stamps import PERMISSIONS, stamp_of, stamps_in
from anvil.changes.store import ChangeStore, Edit
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.held import is_held
from anvil.core.values import Value
from anvil.file_names import escape
from anvil.permissions.rules import PathPatterns
from anvil.sandbox.bans import Ban
from anvil.sandbox.sandbox import Sandbox, SessionSandbox
from anvil.workspace.atomic_write import content_at
from anvil.workspace.git import Git
from anvil.workspace.removal import remove
from anvil.workspace.workspace import Workspace

MAX_CHANGE_BYTES = 256 << 20
COMMON = "common"  # Where a linked worktree with reftable finds the repository's shared refs.

# A copied file has another inode and ctime. Were those compared, Git would read every file again, and find
# changes wherever a filter had been at work.
_CONFIG = b"\n[core]\nbare = false\ncheckStat = minimal\ntrustctime = false\n"
_NOT_LINKED = {"HEAD", "index", "config", "commondir", "gitdir"}


class LaneCopy:
    """The copy of a lane that has only the file tools. Methods raise ``OSError`` and ``ToolError``."""

    sandbox: Sandbox | None = None

    def __init__(self, origin: Workspace, store: ChangeStore, copy: Copy) -> None:
        self.copy = copy
        self.cwd = copy.folder / origin.cwd.relative_to(origin.root)
        self.workspace = IsolatedWorkspace(origin, self.cwd)
        self._origin, self._store = origin, store
        self._repositories: dict[Path, GitFolders] = {}  # By the top folder of each repository.
        self._given: set[str] = set()  # The files that Anvil wrote for a repair.
        self._loose: list[str] = []  # The ignored files that are copied too.

    def check_out(self, snapshot: Snapshot, token: CancelToken, template: Copy | None = None) -> None:
        """Hold this snapshot, in place of whatever the copy held."""
        self.copy.forget(self._named())
        self.workspace.written.clear()
        self.tree, self._given = snapshot.tree, set()
        self.copy.check_out(snapshot, token, stamps_in(self._origin.root, self._loose, token), template)
        self.cwd.mkdir(parents=True, exist_ok=True)
        for top in snapshot.tops:
            self._repositories[top] = folders = GitFolders.of(self._git(top, token))
            remove(mirror := self._in_copy(top) / ".git")
            mirror.parent.mkdir(parents=True, exist_ok=True)
            folders.mirror(mirror)

    def put(self, edits: Sequence[Edit]) -> None:
        """Make these edits, which then count as the lane's."""
        write_edits(self.copy.folder, self._origin.root, edits)
        self._given = {self._store.name_of(edit.path) for edit in edits}

    def state(self) -> object:
        """Return a value that changes whenever the lane changes a file."""
        return stamps_in(self.copy.folder, self._named(), CancelToken())

    def edits(self) -> tuple[list[Edit], list[str]]:
        """Return the lane's change, and the names of what it wrote that is no part of that."""
        return self._edits({name: self.copy.folder / name for name in self._named()}), []

    def clean(self) -> None:
        """Make the copy fit for another lane."""
        mirrors = (self._store.name_of(top / ".git") for top in self._repositories)
        self.copy.forget([*self._named(), *mirrors])

    def _named(self) -> set[str]:
        """Name the files that Anvil's own tools have written, which land even where Git ignores them."""
        return self._given | {str(path.relative_to(self.copy.folder)) for path in self.workspace.written}

    def _edits(self, places: Mapping[str, Path]) -> list[Edit]:
        """Compare the files at these places with the snapshot."""
        sizes = {name: place.lstat().st_size for name, place in places.items() if is_real_file(place)}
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

    def _in_copy(self, real: Path) -> Path:
        return self.copy.folder / real.relative_to(self._origin.root)

    def _git(self, folder: Path, token: CancelToken | None = None, **env: str) -> Git:
        return Git(folder, self._origin.runner, token or CancelToken(), env, may_filter=False)


class IsolatedWorkspace(Workspace):
    """The workspace of a lane with no shell. Every write starts with ``resolve``, which notes its file."""

    def __init__(self, origin: Workspace, cwd: Path) -> None:
        inside = [place for place in origin.private if place.is_relative_to(origin.cwd)]
        super().__init__(
            cwd,
            environ=origin.environ,
            additional=origin.additional,
            readable=(origin.cwd, *origin.readable),
            # They are not copied, but Git could still show them.
            private=(*origin.private, *(cwd / place.relative_to(origin.cwd) for place in inside)),
            outputs=origin.outputs,
            redact=origin.redact,
        )
        self.rules, self.has_undo = origin.rules, origin.has_undo
        self._origin, self.command_environ = origin, origin.command_environ
        self.patches = origin.patches
        self.written: dict[Path, bool] = {}  # By the file tools, and whether under a protected name.

    def resolve(self, path: str, *, write: bool = False) -> Path:
        real = super().resolve(path)
        if not real.is_relative_to(self.cwd) and real.is_relative_to(self._origin.cwd):
            # A parent's prompt, or a symlink, can name the real workspace.
            twin = self.cwd / real.relative_to(self._origin.cwd)
            if write:
                advice = f"Use {self.show(twin)} instead."
                raise ToolError(f"{escape(path)} is outside your private copy. {advice}")
            return super().resolve(str(twin)) if os.path.lexists(twin) else real
        if write and not self._in_tmp(real):
            self._note_write(path, real)
        return real

    def spellings(self, path: str, real: Path) -> tuple[str, ...]:
        """Spell a path in the copy as its twin in the real workspace, which is what rules are about."""
        places = map(Path, super().spellings(path, real))
        return tuple(dict.fromkeys(str(self._in_origin(place)) for place in places))

    def hidden(self, target: Path | None = None) -> PathPatterns:
        hidden = super().hidden(target and self._in_origin(target))
        return hidden.for_copy(str(self.cwd), str(self._origin.cwd))

    def _in_origin(self, path: Path) -> Path:
        return self._origin.cwd / path.relative_to(self.cwd) if path.is_relative_to(self.cwd) else path

    def _note_write(self, path: str, real: Path) -> None:
        if not real.is_relative_to(self.cwd):
            raise ToolError(f"{escape(path)} is outside your private copy, so it can only be read.")
        if is_held(str(real)):
            raise ToolError(f"{escape(path)} is held for the user, so a worktree lane cannot change it.")
        if ".git" in map(str.casefold, real.relative_to(self.cwd).parts):
            raise ToolError(f"{escape(path)} is Git's own, which a worktree lane cannot change.")
        # The landing does not see the name that was used.
        self.written[real] = self.written.get(real, False) or self.is_protected(self.locate(path))


class GitFolders(Value, frozen=True):
    """Where a repository is kept. The two differ in a linked worktree."""

    own: Path
    common: Path

    @classmethod
    def of(cls, git: Git) -> GitFolders:
        return cls(git.folder("--git-dir"), git.folder("--git-common-dir"))

    @property
    def has_own_refs(self) -> bool:
        """Tell whether its HEAD is in a table of its own, which cannot be folded into the shared one."""
        return self.own != self.common and (self.own / "reftable").is_dir()

    def mirror(self, target: Path) -> None:
        """Make a ``.git`` for Anvil's own commands. Those only read, so symlinks are enough."""
        target.mkdir()
        shared = target / COMMON if self.has_own_refs else target
        self.copy_state(target, shared)
        places = {target / entry.name: entry for entry in self.own.iterdir()}
        for link, entry in (places | {shared / entry.name: entry for entry in self.common.iterdir()}).items():
            if entry.name not in _NOT_LINKED and not link.exists():
                link.symlink_to(entry)

    def copy_state(self, target: Path, shared: Path, more: bytes = b"") -> None:
        """Copy what tells one working tree from another. ``more`` is added to the config's core section."""
        shared.mkdir(exist_ok=True)
        for file in self.own / "HEAD", self.own / "index", *self.own.glob("sharedindex.*"):
            with contextlib.suppress(FileNotFoundError):
                shutil.copy2(file, target)
        config = self.common / "config"
        (shared / "config").write_bytes((config.read_bytes() if config.exists() else b"") + _CONFIG + more)
        if self.has_own_refs:
            (target / COMMON).mkdir(exist_ok=True)
            (target / "commondir").write_text(f"{COMMON}\n")

    def borrow(self, target: Path, objects: Path) -> None:
        """Make a ``.git`` with copies of the refs, which reads the user's objects from another folder."""
        shared = target / COMMON if self.has_own_refs else target
        self.copy_state(target, shared, b"worktree = ..\n")
        sources = {target: self.own, shared: self.common}  # Where the two copies are one, ``common`` wins.
        for name in ("refs", "packed-refs", "reftable", "logs", "info", "shallow"):
            for copy, source in sources.items():
                if (source / name).is_dir():
                    shutil.copytree(source / name, copy / name, symlinks=True)
                elif (source / name).exists():
                    shutil.copy2(source / name, copy)
        (shared / "objects/info").mkdir(parents=True)
        (shared / "objects/info/alternates").write_text(f"{objects}\n")


def left_out_by(
    workspace: Workspace, sandbox: SessionSandbox | None, token: CancelToken
) -> Callable[[str], object] | None:
    """Return a test for the paths that enter no copy and no store: hidden ones, and Anvil's own."""
    guards = sandbox.bans.current(token) if sandbox else {}
    places = [*(Path(path) for path, guard in guards.items() if Ban.READ in guard.ban), *workspace.private]
    starts = tuple(f"{place}/" for place in places if workspace.cwd in place.parents)
    rules = workspace.hidden()
    return (lambda path: f"{path}/".startswith(starts) or rules.match(path)) if starts or rules else None


def is_real_file(path: Path) -> bool:
    """Tell whether a file or a symlink is at this very path, and not behind another symlink."""
    folder = str(path.parent)
    return (os.path.islink(path) or os.path.isfile(path)) and os.path.realpath(folder) == folder
