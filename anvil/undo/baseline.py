"""A copy of a workspace's files, from which a command's changes are told and their old content is taken.

The copy is a file with no name, so a kill leaves nothing of it. A later scan reads only the files whose
times or size differ, and asks Git only when it meets a new name or a changed ``.gitignore``.
"""

from __future__ import annotations

import errno
import hashlib
import os
import stat
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import shortage
from anvil.core.held import is_held
from anvil.core.values import Value
from anvil.undo.changes import BLOCK_BYTES, MAX_FILE_BYTES, State, TooLargeError, is_folder, state_of
from anvil.undo.ignored import Listings, ignored_paths, listings_below, names_in
from anvil.workspace.workspace import Workspace

MAX_FILES = 50_000
MAX_BYTES = 500 << 20
_SLACK_BYTES = 64 << 20  # Old content that a pack may hold, beyond as much as is current.

_Stamp = tuple[int, ...]
_Walked = tuple[dict[str, os.stat_result], dict[str, _Stamp | None]]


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
    skipped: Mapping[str, _Stamp | None]
    pack: Pack
    listings: Listings
    excess: Sequence[str] = ()


class Baseline:
    """The copy of one directory, which the sessions there share. Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._pack: Pack | None = None
        self._known: dict[str, tuple[_Stamp | None, State]] = {}
        self._ignored: set[str] | None = None
        self._rules: dict[str, _Stamp] = {}
        self._listings: Listings = {}

    @property
    def size(self) -> int:
        return pack.size if (pack := self._pack) else 0

    def scan(self, workspace: Workspace, token: CancelToken, since: Scan | None = None) -> Scan:
        """It covers what the scan ``since`` covered and skips what that skipped, even if the rules changed.

        Raises ``TooLargeError``, ``OSError``, ``ToolError`` and ``CancelledError``.
        """
        with self._lock:
            try:
                return self._scan(workspace, token, since)
            except TooLargeError:
                if since is None:
                    raise
                folders = [
                    str(workspace.cwd),
                    *(path for path, was in since.states.items() if is_folder(was)),
                ]
                names = (os.path.join(folder, name) for folder in folders for name in names_in(folder))
                new = [path for path in names if path not in since.states and path not in since.skipped]
                without = replace(since, skipped={**since.skipped, **dict.fromkeys(new)})
                return replace(self._scan(workspace, token, without), excess=new)

    def _scan(self, workspace: Workspace, token: CancelToken, since: Scan | None) -> Scan:
        began, walked = time.time_ns(), None
        if self._ignored is not None:
            walked = self._walk(workspace, self._ignored, since, token, only_known=True)
        if walked is None or _rules(walked[0]) != self._rules:
            self._ignored = ignored_paths(workspace, workspace.cwd, token)
            walked = self._walk(workspace, self._ignored, since, token, only_known=False)
        assert walked is not None
        found, skipped = walked
        self._rules = _rules(found)
        try:
            pack = self._copy(found, began, token)
        except OSError:
            self._pack, self._known = None, {}  # The disk may be full, and the journal needs it more.
            raise
        ignored = [path for path, identity in skipped.items() if identity and not path.endswith("/.git")]
        self._listings = listings_below(ignored, self._listings, token)
        return Scan({path: state for path, (_, state) in self._known.items()}, skipped, pack, self._listings)

    def _walk(
        self,
        workspace: Workspace,
        ignored: set[str],
        since: Scan | None,
        token: CancelToken,
        *,
        only_known: bool,
    ) -> _Walked | None:
        """With ``only_known``, it gives up at a name that Git has not been asked about."""
        if since:
            ignored = {path for path in ignored if path not in since.states}.union(since.skipped)
        private = {str(place) for place in workspace.private}
        found: dict[str, os.stat_result] = {}
        skipped, folders = dict[str, _Stamp | None](), [str(workspace.cwd)]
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
                        elif about := _about(entry):
                            found[path] = about
                            if stat.S_ISDIR(about.st_mode):
                                folders.append(path)
            except OSError as error:  # It cannot be entered, or is gone, or lies too deep for a path.
                if shortage(error):
                    raise
                skipped[folder] = None
        return found, skipped

    def _copy(self, found: Mapping[str, os.stat_result], began: int, token: CancelToken) -> Pack:
        size = sum(about.st_size for about in found.values() if about.st_size <= MAX_FILE_BYTES)
        if size > MAX_BYTES:
            raise TooLargeError(f"The files of the workspace take more than {MAX_BYTES >> 20} MiB.")
        if self._pack is None or self._pack.size > 2 * size + _SLACK_BYTES:
            disk = os.statvfs(self._folder)
            if disk.f_bavail * disk.f_frsize < 2 * size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            self._pack, self._known = Pack(self._folder), {}
        known = {}
        for path, about in found.items():
            stamp, entry = _stamp(about), self._known.get(path)
            if entry and entry[0] == stamp:
                known[path] = entry
                continue
            token.raise_if_cancelled()
            if state := state_of(path, about, self._pack.keep):
                known[path] = (stamp if _has_settled(about, began) else None, state)
        self._known = known
        return self._pack


def identity_of(path: str) -> _Stamp | None:
    """What a rename keeps. The inode alone would not do, since a new file may get that of a deleted one."""
    try:
        about = os.lstat(path)
    except OSError:
        return None
    return about.st_dev, about.st_ino, about.st_mtime_ns, about.st_size


def _about(entry: os.DirEntry[str]) -> os.stat_result | None:
    try:
        return entry.stat(follow_symlinks=False)
    except FileNotFoundError:
        return None


def _stamp(about: os.stat_result) -> _Stamp:
    return about.st_ctime_ns, about.st_mtime_ns, about.st_size, about.st_ino, about.st_mode


def _has_settled(about: os.stat_result, now: int) -> bool:
    """A file that changes twice in one tick of its file system's clock may keep its stamp."""
    tick = 20_000_000 if about.st_ctime_ns % 1_000_000_000 else 2_000_000_000
    return about.st_ctime_ns + tick < now


def _rules(found: Mapping[str, os.stat_result]) -> dict[str, _Stamp]:
    return {path: _stamp(about) for path, about in found.items() if path.endswith("/.gitignore")}
