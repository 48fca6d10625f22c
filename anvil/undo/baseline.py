"""A copy of a workspace's files, from which a command's changes are told and their old content is taken.

The copy is a file with no name, so a kill leaves nothing of it. A later scan reads only the files whose
stamps differ, and asks Git only when it meets a new name or a changed ``.gitignore``. Of ignored files it
notes only the names, to tell when one vanishes.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import stat
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from anvil.changes.stamps import has_settled, stamp_of
from anvil.config.app_dirs import git_root
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import AnvilError, shortage
from anvil.core.held import is_held
from anvil.core.values import Value
from anvil.undo.changes import BLOCK_BYTES, MAX_FILE_BYTES, State, is_folder, state_of
from anvil.workspace.git import tracked_but_ignored, walker
from anvil.workspace.workspace import Workspace

MAX_FILES = 50_000
MAX_BYTES = 500 << 20
MAX_LISTED_FOLDERS = 50_000
MAX_BASELINES = 32
MAX_BASELINE_BYTES = 1 << 30  # Of all baselines together.
BYTECODE = "/__pycache__"

_SLACK_BYTES = 64 << 20  # Old content that a pack may hold, beyond as much as is current.

_Identity = tuple[int, ...]


class TooLargeError(AnvilError):
    """The workspace is past the limits of a snapshot."""


class Listing(NamedTuple):
    """What an ignored folder holds. It has no ``stamp`` if it changed too recently to trust one."""

    stamp: int | None
    names: str  # Joined by slashes, to save memory.
    folders: tuple[str, ...]


class Pack:
    """Contents by their digest, in a file that goes when the last scan that uses it does."""

    def __init__(self, folder: Path) -> None:
        with tempfile.TemporaryFile(dir=folder) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._places: dict[str, tuple[int, int]] = {}
        self.size = 0

    def __contains__(self, digest: str) -> bool:
        return digest in self._places

    def keep(self, blocks: Iterable[bytes]) -> str:
        """Append content, and return its digest. If that is known already, the next content overwrites it."""
        end, digest = self.size, hashlib.sha256()
        for block in blocks:
            digest.update(block)
            rest = memoryview(block)
            while rest:
                done = os.pwrite(self._descriptor, rest, end)
                rest, end = rest[done:], end + done
        if (name := digest.hexdigest()) not in self._places:
            self._places[name], self.size = (self.size, end), end
        return name

    def read(self, digest: str) -> Iterator[bytes]:
        start, end = self._places[digest]
        for at in range(start, end, BLOCK_BYTES):
            yield os.pread(self._descriptor, min(BLOCK_BYTES, end - at), at)


class Scan(Value, frozen=True):
    """A workspace at one moment. ``skipped`` are the files and folders that were not looked into.

    Those that are ignored, and each ``.git``, have their ``identity_of``. ``listings`` hold the names inside
    ignored folders. ``excess`` are the new paths that took the workspace past its limits.
    """

    states: Mapping[str, State]
    skipped: Mapping[str, _Identity | None]
    pack: Pack
    listings: Mapping[str, Listing]
    excess: Sequence[str] = ()


class Baseline:
    """The copy of one directory, which the sessions there share. Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._pack: Pack | None = None
        self._known: dict[str, tuple[int | None, State]] = {}  # Each with its stamp.
        self._ignored: set[str] | None = None
        self._rules: dict[str, int] = {}  # The stamp of each .gitignore.
        self._listings: dict[str, Listing] = {}

    @property
    def size(self) -> int:
        return pack.size if (pack := self._pack) else 0

    def scan(self, workspace: Workspace, token: CancelToken, since: Scan | None = None) -> Scan:
        """Update the copy. Raises ``TooLargeError``, ``OSError``, ``ToolError`` and ``CancelledError``.

        It covers what the scan ``since`` covered and skips what that skipped, even if the rules changed.
        """
        with self._lock:
            try:
                return self._scan(workspace, token, since)
            except TooLargeError:
                if since is None:
                    raise
                inner = (path for path, state in since.states.items() if is_folder(state))
                folders = [str(workspace.cwd), *inner]
                names = (os.path.join(folder, name) for folder in folders for name in names_in(folder))
                new = [path for path in names if path not in since.states and path not in since.skipped]
                without = replace(since, skipped={**since.skipped, **dict.fromkeys(new)})
                return replace(self._scan(workspace, token, without), excess=new)

    def _scan(self, workspace: Workspace, token: CancelToken, since: Scan | None) -> Scan:
        began = time.time_ns()
        walked = None if self._ignored is None else self._walk(workspace, since, token, only_known=True)
        if walked is None or _rules(walked[0]) != self._rules:
            self._ignored = ignored_paths(workspace, workspace.cwd, token)
            walked = self._walk(workspace, since, token, only_known=False)
        assert walked is not None
        found, skipped = walked
        self._rules = _rules(found)
        try:
            pack = self._copy(found, began, token)
        except OSError:
            self._pack, self._known = None, {}  # The disk may be full, and the journal needs it more.
            raise
        ignored = [path for path, identity in skipped.items() if identity and not path.endswith("/.git")]
        self._listings = _listings_below(ignored, self._listings, token)
        return Scan({path: state for path, (_, state) in self._known.items()}, skipped, pack, self._listings)

    def _walk(
        self, workspace: Workspace, since: Scan | None, token: CancelToken, *, only_known: bool
    ) -> tuple[dict[str, os.stat_result], dict[str, _Identity | None]] | None:
        """Return the paths found and skipped. With ``only_known``, give up at one that is new to Git."""
        ignored = self._ignored or set()
        if since:
            ignored = {path for path in ignored if path not in since.states}.union(since.skipped)
        private = {str(place) for place in workspace.private}
        found: dict[str, os.stat_result] = {}
        skipped, folders = dict[str, _Identity | None](), [str(workspace.cwd)]
        while folders:
            token.raise_if_cancelled()
            try:
                with os.scandir(folder := folders.pop()) as entries:
                    for entry in entries:
                        if (path := entry.path) in private or is_held(entry.name):
                            skipped[path] = None
                        elif path in ignored or entry.name == ".git":
                            skipped[path] = identity_of(path)
                        elif only_known and path not in self._known:
                            return None
                        elif len(found) == MAX_FILES:
                            raise TooLargeError(f"The workspace has more than {MAX_FILES:,} files.")
                        else:
                            try:
                                found[path] = status = entry.stat(follow_symlinks=False)
                            except FileNotFoundError:
                                continue
                            if stat.S_ISDIR(status.st_mode):
                                folders.append(path)
            except OSError as error:  # It cannot be entered, or is gone, or lies too deep for a path.
                if shortage(error):
                    raise
                skipped[folder] = None
        return found, skipped

    def _copy(self, found: Mapping[str, os.stat_result], began: int, token: CancelToken) -> Pack:
        size = sum(status.st_size for status in found.values() if status.st_size <= MAX_FILE_BYTES)
        if size > MAX_BYTES:
            raise TooLargeError(f"The files of the workspace take more than {MAX_BYTES >> 20} MiB.")
        if self._pack is None or self._pack.size > 2 * size + _SLACK_BYTES:
            disk = os.statvfs(self._folder)
            if disk.f_bavail * disk.f_frsize < 2 * size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._pack, self._known = Pack(self._folder), {}
        known = {}
        for path, status in found.items():
            stamp, entry = stamp_of(status), self._known.get(path)
            if entry and entry[0] == stamp:
                known[path] = entry
                continue
            token.raise_if_cancelled()
            if state := state_of(path, status, self._pack.keep):
                known[path] = (stamp if has_settled(status, began) else None, state)
        self._known = known
        return self._pack


class Baselines:
    """One runtime's copies of the directories in which commands have run. The least recent give way."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._copies: dict[Path, tuple[Baseline, set[str]]] = {}  # Each with the sessions that use it.

    def get(self, cwd: Path, session: str) -> Baseline:
        with self._lock:
            baseline, sessions = self._copies.pop(cwd, (Baseline(self._folder), set()))
            while self._copies and self._is_full():
                del self._copies[next(iter(self._copies))]
            self._copies[cwd] = baseline, sessions | {session}
            return baseline

    def release(self, cwd: Path, session: str) -> None:
        with self._lock:
            if copy := self._copies.get(cwd):
                _, sessions = copy
                sessions.discard(session)
                if not sessions:
                    del self._copies[cwd]

    def _is_full(self) -> bool:
        size = sum(baseline.size for baseline, _ in self._copies.values())
        return len(self._copies) >= MAX_BASELINES or size > MAX_BASELINE_BYTES


def identity_of(path: str) -> _Identity | None:
    """Return what a rename keeps. The inode alone would not do, since a new file may get a deleted one's."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size


def _rules(found: Mapping[str, os.stat_result]) -> dict[str, int]:
    return {path: stamp_of(status) for path, status in found.items() if path.endswith("/.gitignore")}


def _listings_below(tops: list[str], earlier: dict[str, Listing], token: CancelToken) -> dict[str, Listing]:
    """List these folders and those below them, nearest first. Only a folder that changed is read again."""
    listings, folders, now = dict[str, Listing](), deque(tops), time.time_ns()
    while folders and len(listings) < MAX_LISTED_FOLDERS:
        token.raise_if_cancelled()
        with contextlib.suppress(OSError):
            status = os.lstat(folder := folders.popleft())
            if stat.S_ISDIR(status.st_mode) and not folder.endswith(BYTECODE):
                listing, stamp = earlier.get(folder), stamp_of(status)
                if listing is None or listing.stamp != stamp:
                    with os.scandir(folder) as entries:
                        kinds = {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
                    inner = tuple(f"{folder}/{name}" for name, is_inner in kinds.items() if is_inner)
                    listing = Listing(stamp if has_settled(status, now) else None, "/".join(kinds), inner)
                listings[folder] = listing
                folders += listing.folders
    return listings


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def ignored_paths(workspace: Workspace, folder: Path, token: CancelToken) -> set[str]:
    """Find the files and whole folders below a folder that a rule ignores, less what Git tracks anyway."""
    with walker(workspace, folder, token) as git:
        status = git.names("status", "-z", "--untracked-files=all", "--ignored=matching", ".")
        is_top = git_root(folder) in (None, folder)
        top = str(folder) if is_top else os.fsdecode(git.run("rev-parse", "--show-toplevel"))[:-1]
    ignored, inner = set[str](), set[str]()
    for entry in status:
        if entry.startswith("!!"):
            ignored.add(os.path.join(top, entry[3:].removesuffix("/")))
        elif entry.endswith("/"):  # Git stops at a repository inside another.
            inner |= ignored_paths(workspace, Path(top, entry[3:]), token)
    if ignored:
        for name in tracked_but_ignored(workspace, folder, token):
            _let_in(folder / name, ignored)
    return ignored | inner


def _let_in(path: Path, ignored: set[str]) -> None:
    """Take a path out of ``ignored``. An ignored folder above it gives way to its entries."""
    for folder in map(str, reversed(path.parents)):
        if folder in ignored:
            ignored.remove(folder)
            ignored.update(os.path.join(folder, name) for name in names_in(folder))
    ignored.discard(str(path))
