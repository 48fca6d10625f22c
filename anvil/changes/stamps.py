"""Tells whether a file has changed from its status alone, without reading it."""

from __future__ import annotations

import functools
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import shortage

PERMISSIONS = 0o777


def stamp_of(status: os.stat_result) -> int:
    """Return a number that changes whenever the file does. Its lowest bits are the file's permissions."""
    facts = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode
    return abs(hash(facts)) << 9 | status.st_mode & PERMISSIONS


def has_settled(status: os.stat_result, now: int) -> bool:
    """Tell whether a further change would show. Two in one tick of the clock may leave the same stamp."""
    return status.st_ctime_ns + (20_000_000 if status.st_ctime_ns % 10**9 else 2 * 10**9) < now


def statuses(root: Path, names: Iterable[str], token: CancelToken) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the files and symlinks among these. An index may name some that are gone, or behind a symlink."""

    @functools.cache
    def is_real(folder: str) -> bool:
        token.raise_if_cancelled()
        return not folder or (is_real(folder.rpartition("/")[0]) and not os.path.islink(f"{root}/{folder}"))

    start = f"{root}/"
    for name in names:
        try:
            status = os.lstat(start + name)
        except OSError as error:
            if shortage(error):
                raise
            continue
        if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK) and is_real(name.rpartition("/")[0]):
            yield name, status


def stamps_in(root: Path, names: Iterable[str], token: CancelToken) -> dict[str, int]:
    return {name: stamp_of(status) for name, status in statuses(root, names, token)}
