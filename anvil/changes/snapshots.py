"""Snapshots a folder into the store, and checks a snapshot out into a private copy.

Both go by stamps, so only the files that have changed since the last time are read or written.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import math
import os
import re
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.changes.apply import write_edits
from anvil.changes.stamps import PERMISSIONS, has_settled, stamp_of, statuses
from anvil.changes.store import ChangeStore, Edit
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError, shortage
from anvil.core.held import is_held
from anvil.core.values import Value
from anvil.locks import acquired
from anvil.processes.runner import ProcessRunner
from anvil.workspace.atomic_write import Content, content_at
from anvil.workspace.git import Git
from anvil.workspace.removal import remove

LARGE_FILE_BYTES = 16 << 20  # Git reads such a file itself.

_RULE_FILES = (".gitignore", ".gitattributes")
_unsettled = itertools.count(1)


class Snapshot(Value, frozen=True):
    """A folder at one moment: its ``tree`` in the store, and the top folder of each repository in it."""

    tree: str
    stamps: Mapping[str, int]  # By name.
    tops: Sequence[Path]
    empty_submodules: Sequence[str]


class Snapshotter:
    """Takes snapshots of the files in ``cwd`` that Git tracks or does not ignore. Any thread may use it.

    ``leaves_out`` returns a test for the absolute paths that must not enter the store, if there are any.
    """

    def __init__(
        self,
        store: ChangeStore,
        cwd: Path,
        runner: ProcessRunner,
        leaves_out: Callable[[CancelToken], Callable[[str], object] | None] = lambda token: None,
        most_bytes: float = math.inf,
    ) -> None:
        self._store, self._cwd, self._runner = store, cwd, runner
        self._leaves_out, self._most_bytes = leaves_out, most_bytes
        self._lock = threading.Lock()
        self._last: Snapshot | None = None
        self._last_began = 0

    def take(self, token: CancelToken) -> Snapshot:
        """Snapshot the folder as it is now. Raises ``OSError``, ``ToolError`` and ``CancelledError``."""
        asked = time.monotonic_ns()
        with acquired(self._lock, token):
            if self._last is None or self._last_began <= asked:  # Lanes that start together share one.
                began = time.monotonic_ns()
                self._last, self._last_began = self._take(token), began
            return self._last

    def fingerprint(self, token: CancelToken) -> int:
        """Return a number that changes with the files. It reads none, and stores nothing."""
        files = self._files([self._store.root], [], token)
        return sum(hash((name, stamp_of(status))) for name, status in files)

    def _files(
        self, tops: list[Path], empty_submodules: list[str], token: CancelToken
    ) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the files of a snapshot, and add the repositories that are found to the two lists."""
        root, is_left_out = self._store.root, self._leaves_out(token)
        above = [folder for folder in self._cwd.parents if folder.is_relative_to(root)]
        rule_files = (self._store.name_of(folder / name) for folder in above for name in _RULE_FILES)

        def listed(folder: Path) -> Iterator[str]:
            """Git gives a repository inside another as one name, so each is asked in turn."""
            for name, is_repository in self._names(folder, token):
                yield name
                if not is_repository or (inner := root / name) in (folder, *tops) or inner.resolve() != inner:
                    continue
                if is_left_out and is_left_out(str(inner)):
                    continue
                if os.access(inner / ".git", os.F_OK):
                    tops.append(inner)
                    yield from listed(inner)
                elif os.path.isdir(inner):
                    empty_submodules.append(name)

        names: Iterable[str] = itertools.chain(listed(self._cwd), rule_files)
        if is_left_out:
            names = (name for name in names if not is_left_out(f"{root}/{name}"))
        return statuses(root, names, token)

    def _take(self, token: CancelToken) -> Snapshot:
        root, last, now = self._store.root, self._last, time.time_ns()
        tops, empty_submodules = [root], list[str]()
        known = last.stamps if last else {}
        stamps, changed, size = dict[str, int](), [], 0
        for name, status in self._files(tops, empty_submodules, token):
            stamps[name] = stamp_of(status)
            size += status.st_size
            if stamps[name] != known.get(name):
                changed.append(name)
                if not has_settled(status, now):  # Give it a stamp that no later one can equal.
                    stamps[name] = -next(_unsettled) << 9 | status.st_mode & PERMISSIONS
        if size > self._most_bytes:
            limit = self._most_bytes / 2**30
            raise ToolError(f"the files that Git does not ignore hold more than {limit:g} GiB")

        def files() -> Iterator[tuple[str, Content | Path | None]]:
            yield from ((name, None) for name in known.keys() - stamps.keys())
            for name in changed:
                if (content := _content(f"{root}/{name}")) is None:
                    stamps.pop(name, None)
                yield name, content

        tree = self._store.tree(last.tree if last else None, files(), token)
        return Snapshot(tree, stamps, tops, empty_submodules)

    def _names(self, folder: Path, token: CancelToken) -> Iterator[tuple[str, bool]]:
        """Yield the names that Git lists, and whether each is a repository."""
        git = Git(folder, self._runner, token, may_filter=False)
        listing = os.fsdecode(git.run("ls-files", "-z", "-t", "--stage", "--others", "--exclude-standard"))
        start = "" if folder == self._store.root else f"{self._store.name_of(folder)}/"
        for entry in re.finditer(r"(?:\? |\w (\d+) [^\t]+\t)([^\0]+)\0", listing):
            if not is_held(name := start + entry[2]):
                yield name.removesuffix("/"), entry[1] == "160000" or name[-1] == "/"


def _content(path: str) -> Content | Path | None:
    """Read a file for ``ChangeStore.tree``. It takes fewer system calls than ``content_at``."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
        return content_at(Path(path))
    try:
        status = os.fstat(descriptor)
        if status.st_size > LARGE_FILE_BYTES:
            return Path(path)
        mode = status.st_mode
        return Content(os.read(descriptor, status.st_size), mode) if stat.S_ISREG(mode) else None
    finally:
        os.close(descriptor)


class Copy:
    """A private copy of the store's root, in ``folder``. It can be used again for a later snapshot."""

    def __init__(self, store: ChangeStore, folder: Path) -> None:
        self.folder = folder
        self.sources: dict[str, int] = {}  # The stamp of each file's original.
        self.stamps: dict[str, int] = {}  # The stamp of each file as it was placed here.
        self._store = store
        self._folders: set[str] = set()

    def check_out(
        self,
        snapshot: Snapshot,
        token: CancelToken,
        more: Mapping[str, int] = {},
        template: Copy | None = None,
    ) -> None:
        """Hold the snapshot's files, and ``more`` of the root's, with their modes and times.

        With a ``template`` that holds them already, they are hard links. That suits only a copy whose files
        are replaced and never written in place.
        """
        wanted = {**more, **snapshot.stamps} if more else snapshot.stamps
        self.forget([name for name, stamp in self.sources.items() if wanted.get(name) != stamp])
        self._set_folders({name.rpartition("/")[0] for name in wanted} | {*snapshot.empty_submodules})
        here, there = f"{self.folder}/", f"{template.folder if template else self._store.root}/"
        raced = []  # The files whose originals may have changed since the snapshot.
        for name, stamp in wanted.items():
            if name not in self.sources:
                token.raise_if_cancelled()
                if not (template and _link(there + name, here + name)):
                    copied, self.stamps[name] = _copy(there + name, here + name, token)
                    if copied != stamp and name in snapshot.stamps and not template:
                        raced.append(name)
                self.sources[name] = stamp
        for name, content in zip(raced, self._store.read(snapshot.tree, raced), strict=True):
            path = self.folder / name
            if content and not content.is_link:
                content = replace(content, mode=wanted[name] & PERMISSIONS)
            if content != content_at(path):
                write_edits(self.folder, self.folder, [Edit(path, None, content)])
                self.stamps[name] = stamp_of(path.lstat())

    def forget(self, names: Iterable[str]) -> None:
        """Remove these files and folders, so that the next checkout places them anew."""
        # A symlink that took a folder's place goes before the files of that folder.
        for name in sorted(names):
            remove(self.folder / name)
            with contextlib.suppress(OSError):  # A file may need the place of a folder that the lane made.
                for parent in Path(name).parents[:-1]:
                    if str(parent) in self._folders:
                        break
                    (self.folder / parent).rmdir()
            self.sources.pop(name, None)
            self.stamps.pop(name, None)

    def scan(self) -> tuple[set[str], set[str]]:
        """Return the files that are changed, new or gone, and the new folders. Raises ``OSError``."""
        changed, made, unseen, folders = set[str](), set[str](), set(self.stamps), [""]
        while folders:
            folder = folders.pop()
            place = f"{self.folder}/{folder}"
            if folder[:-1] not in self._folders and not os.access(place, os.R_OK | os.X_OK):
                changed.add(folder[:-1])
                continue
            with os.scandir(place) as entries:
                for entry in entries:
                    name = folder + entry.name
                    if entry.name == ".git":
                        made.add(name)
                    elif entry.is_dir(follow_symlinks=False):
                        folders.append(f"{name}/")
                        if name not in self._folders:
                            made.add(name)
                    else:
                        unseen.discard(name)
                        if stamp_of(entry.stat(follow_symlinks=False)) != self.stamps.get(name):
                            changed.add(name)
        return changed | unseen, made

    def _set_folders(self, holding: set[str]) -> None:
        """Make these folders and those above them, and remove the ones that are no longer needed."""
        needed = {""}
        for name in holding:
            while name not in needed:
                needed.add(name)
                name = name.rpartition("/")[0]
        for name in sorted(self._folders - needed):
            remove(self.folder / name)
        self._folders = needed
        for name in sorted(self._folders):
            with contextlib.suppress(FileExistsError):
                os.mkdir(f"{self.folder}/{name}")


def _link(source: str, target: str) -> bool:
    with contextlib.suppress(OSError):  # Not every file system has hard links.
        os.link(source, target, follow_symlinks=False)
        return True
    return False


def _copy(source: str, target: str, token: CancelToken) -> tuple[int | None, int]:
    """Copy a file with its time, so that Git sees no change. Returns the stamps of original and copy."""
    try:
        old = os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        if shortage(error):
            raise
        if error.errno != errno.ELOOP:
            return None, 0
        os.symlink(os.readlink(source), target)
        return stamp_of(os.lstat(source)), stamp_of(os.lstat(target))
    try:
        new = os.open(target, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_TRUNC, 0o600)
        try:
            while block := os.read(old, 1 << 16):
                token.raise_if_cancelled()
                while block:
                    block = block[os.write(new, block) :]
            status = os.fstat(old)
            os.fchmod(new, status.st_mode & PERMISSIONS)
            os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
            return stamp_of(status), stamp_of(os.fstat(new))
        finally:
            os.close(new)
    finally:
        os.close(old)
