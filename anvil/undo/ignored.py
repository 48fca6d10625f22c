"""Finds the ignored files, which a snapshot leaves out, and notes their names to tell when one vanishes."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from anvil.config.app_dirs import git_root
from anvil.core.cancel_token import CancelToken
from anvil.workspace.git import tracked_but_ignored, walker
from anvil.workspace.workspace import Workspace

MAX_LISTED_FOLDERS = 50_000
_BYTECODE = "/__pycache__"

# For each folder: its change time unless that is too recent to trust, its entries, and its subfolders.
Listings = Mapping[str, tuple[int | None, str, tuple[str, ...]]]


def listings_below(tops: Iterable[str], earlier: Listings, token: CancelToken) -> Listings:
    """List these folders and those below them, nearest first. Only a folder that changed is read again."""
    listings: dict[str, tuple[int | None, str, tuple[str, ...]]] = {}
    folders, settled = deque(tops), time.time_ns() - 20_000_000
    while folders and len(listings) < MAX_LISTED_FOLDERS:
        token.raise_if_cancelled()
        with contextlib.suppress(OSError):
            about = os.lstat(folder := folders.popleft())
            if stat.S_ISDIR(about.st_mode) and not folder.endswith(_BYTECODE):
                if (listing := earlier.get(folder)) is None or listing[0] != about.st_ctime_ns:
                    with os.scandir(folder) as entries:
                        kinds = {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
                    inner = tuple(f"{folder}/{name}" for name, is_inner in kinds.items() if is_inner)
                    listing = (
                        about.st_ctime_ns if about.st_ctime_ns < settled else None,
                        "/".join(kinds),
                        inner,
                    )
                listings[folder] = listing
                folders += listing[2]
    return listings


def vanished_from(before: Listings, after: Listings) -> Iterator[str]:
    """Yield each entry that is missing from a folder that is still there."""
    for folder, listing in before.items():
        if (now := after.get(folder)) and now[1] != listing[1]:
            missing = set(listing[1].split("/")) - {"", *now[1].split("/")}
            yield from (f"{folder}/{name}" for name in missing)


def is_replaceable(path: str) -> bool:
    return path.endswith((_BYTECODE, ".pyc"))


def names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def ignored_paths(workspace: Workspace, folder: Path, token: CancelToken) -> set[str]:
    """The files and whole folders below a folder that an ignore rule names, less what Git tracks anyway."""
    with walker(workspace, folder, token) as git:
        status = git.run("status", "-z", "--untracked-files=all", "--ignored=matching", ".")
        is_top = git_root(folder) in (None, folder)
        top = str(folder) if is_top else os.fsdecode(git.run("rev-parse", "--show-toplevel"))[:-1]
    ignored, inner = set[str](), set[str]()
    for entry in os.fsdecode(status).split("\0")[:-1]:
        if entry.startswith("!!"):
            ignored.add(os.path.join(top, entry[3:].removesuffix("/")))
        elif entry.endswith("/"):  # Git stops at a repository inside another.
            inner |= ignored_paths(workspace, Path(top, entry[3:]), token)
    if ignored:
        for name in tracked_but_ignored(workspace, folder, token):
            _let_in(folder / name, ignored)
    return ignored | inner


def _let_in(path: Path, ignored: set[str]) -> None:
    """An ignored folder above the path gives way to its entries."""
    for folder in map(str, reversed(path.parents)):
        if folder in ignored:
            ignored.remove(folder)
            with contextlib.suppress(OSError):
                ignored.update(os.path.join(folder, name) for name in os.listdir(folder))
    ignored.discard(str(path))
