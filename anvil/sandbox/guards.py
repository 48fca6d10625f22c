"""Finds the paths that commands may not read or write, and notices when they change.

A mount guards only what exists, and only until the host replaces it. So before and after each command, the
folders whose entries have changed are listed again. That costs one ``lstat`` for each folder.
"""

from __future__ import annotations

import contextlib
import enum
import math
import os
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator

from anvil.core.cancel_token import CancelToken
from anvil.core.values import Value

_CLOCK_TICK_NS = 20_000_000  # A folder could change again this soon, and keep its time.
_NOT_FILES = ("/proc", "/sys", "/dev", "/run")


class Ban(enum.Flag):
    """What a command may not do with a path."""

    READ = enum.auto()
    WRITE = enum.auto()


class Guard(Value, frozen=True):
    """A file, folder or symlink that has a ban: its own, or that of the symlink ``through``."""

    ban: Ban
    inode: int
    link: str | None = None
    through: str | None = None
    changed: int = 0  # The change time of a hidden file, since a second save may reuse the first one's inode.


Guards = dict[str, Guard]


def guard_at(path: str, ban: Ban) -> Guard | None:
    try:
        status = os.lstat(path)
        link = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
        is_hidden_file = Ban.READ in ban and stat.S_ISREG(status.st_mode)
        return Guard(ban, status.st_ino, link, changed=status.st_ctime_ns * is_hidden_file)
    except OSError:
        return None


class _Listing(Value, frozen=True):
    version: tuple[int, int] | None
    guards: Guards


class GuardFinder:
    """Watches the ``deep`` folders with all below them, and the entries of the ``shallow`` ones.

    Of a folder that Git ignores, which ``ignored`` picks from a list, only the entries are watched too. With
    ``searches_ignored``, the rest of it is searched once. One thread uses the finder at a time.
    """

    def __init__(
        self,
        deep: Collection[str],
        shallow: Collection[str],
        ban_of: Callable[[str, bool], Ban],
        ignored: Callable[[list[str], CancelToken], Collection[str]],
        *,
        searches_ignored: bool,
    ) -> None:
        self._ban_of = ban_of
        self._ignored = ignored
        self._searches_ignored = searches_ignored
        self._tops = {*deep, *shallow}
        self._shallow = set(shallow) - set(deep)
        self._watched = dict.fromkeys(self._tops, _Listing(None, {}))  # Each comes after its parent.
        self._new: list[str] = []
        self._unwatched: dict[str, Ban] = {}

    def refresh(self, token: CancelToken) -> Guards:
        for folder, listing in list(self._watched.items()):
            # Below a folder that has become a symlink, the same name is some other folder.
            is_reached = folder in self._tops or folder.rpartition("/")[0] in self._watched
            if is_reached and (version := _version(folder)):
                if version != listing.version:
                    token.raise_if_cancelled()
                    self._watch(folder)
            elif folder not in self._tops:
                del self._watched[folder]
                self._shallow.discard(folder)
        while self._new:  # A level at a time, so that Git is asked once for each.
            ignored = self._ignored(self._new, token)
            self._shallow.update(ignored)
            self.search(ignored if self._searches_ignored else (), token)
            level, self._new = self._new, []
            for folder in level:
                self._watch(folder)
        found = {path: guard for listing in self._watched.values() for path, guard in listing.guards.items()}
        return {
            path: guard for path, ban in self._unwatched.items() if (guard := guard_at(path, ban))
        } | found

    def search(self, tops: Iterable[str], token: CancelToken, depth: float = math.inf) -> None:
        """Look once for what may not be read."""
        folders = [(top, depth) for top in tops]
        while folders:
            token.raise_if_cancelled()
            folder, depth = folders.pop()
            for path, ban, is_folder in self._entries(folder):
                if Ban.READ in ban:
                    self._unwatched[path] = ban
                elif is_folder and depth > 1 and path not in _NOT_FILES:
                    folders.append((path, depth - 1))

    def _watch(self, folder: str) -> None:
        version, guards = _version(folder), {}
        for path, ban, is_folder in self._entries(folder):
            if ban and (guard := guard_at(path, ban)):
                guards[path] = guard
            if is_folder and not (path in self._watched or folder in self._shallow):
                self._new.append(path)
        is_settled = version and abs(time.time_ns() - version[1]) > _CLOCK_TICK_NS
        self._watched[folder] = _Listing(version if is_settled else None, guards)

    def _entries(self, folder: str) -> Iterator[tuple[str, Ban, bool]]:
        """Each path, its ban, and whether it is a folder that may hold more to guard."""
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                ban = self._ban_of(entry.path, is_folder)
                may_hide = self._searches_ignored and ban == Ban.WRITE and entry.name != ".git"
                yield entry.path, ban, is_folder and (may_hide or not ban)


def _version(folder: str) -> tuple[int, int] | None:
    """None unless it is still a folder. Unlike its modification time, no command can set this back."""
    try:
        status = os.lstat(folder)
    except OSError:
        return None
    return (status.st_ino, status.st_ctime_ns) if stat.S_ISDIR(status.st_mode) else None
