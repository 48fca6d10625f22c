"""What is at a path, and how a call or a whole prompt changed that."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

import msgspec

from anvil.core.errors import AnvilError, shortage

MAX_FILE_BYTES = 50 << 20

BLOCK_BYTES = 1 << 18

Keep = Callable[[Iterable[bytes]], str]  # Takes content in blocks, and returns its digest.
Read = Callable[[str], Iterable[bytes]]  # From a digest to its content, in blocks.


class TooLargeError(AnvilError):
    """The workspace is past the limits of a snapshot."""


class State(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What is at a path. ``digest`` names a file's bytes or a link's target.

    A file that is too large or cannot be read is ``unkept``, and its digest only shows whether it changed.
    """

    kind: Literal["file", "link", "folder", "unkept"]
    mode: int = 0
    digest: str = ""


class Change(msgspec.Struct, frozen=True, array_like=True):
    """``path`` is absolute, with no symlink among its folders. None means that nothing is there.

    ``is_own`` says that a file tool or a landing made the change. Format 2 did not record that.
    """

    path: str
    before: State | None
    after: State | None
    is_own: bool | None = None

    @property
    def reversed(self) -> Change:
        return Change(self.path, self.after, self.before, self.is_own)

    @property
    def is_kept(self) -> bool:
        return not any(state and state.kind == "unkept" for state in (self.before, self.after))

    @property
    def is_of_a_file(self) -> bool:
        return any(state and state.kind != "folder" for state in (self.before, self.after))


def is_folder(state: State | None) -> bool:
    return state is not None and state.kind == "folder"


def has_content(state: State | None) -> bool:
    return state is not None and state.kind in ("file", "link")


def digest_of(blocks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def state_at(path: str, keep: Keep = digest_of) -> State | None:
    """Return what is at a path. Behind a symlink there is nothing: what lies there has a path of its own."""
    folder = os.path.dirname(path)
    try:
        found = os.lstat(path) if os.path.realpath(folder, strict=True) == folder else None
    except PermissionError:
        return State("unkept")
    except OSError:  # It is missing, or lies behind a loop of symlinks.
        return None
    return found and state_of(path, found, keep)


def state_of(path: str, found: os.stat_result, keep: Keep) -> State | None:
    mode = stat.S_IMODE(found.st_mode)
    if stat.S_ISDIR(found.st_mode):
        return State("folder", mode)
    try:
        if stat.S_ISLNK(found.st_mode):
            return State("link", 0, keep([os.fsencode(os.readlink(path))]))
        if stat.S_ISREG(found.st_mode) and found.st_size <= MAX_FILE_BYTES:
            # A background process may have put a link or a pipe there by now.
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", buffering=0) as file:
                return State("file", mode, keep(iter(lambda: file.read(BLOCK_BYTES), b"")))
    except FileNotFoundError:
        return None
    except OSError as error:
        if shortage(error):
            raise
    return State("unkept", mode, f"{found.st_ino}-{found.st_size}-{found.st_mtime_ns}")


def between(before: Mapping[str, State | None], after: Mapping[str, State | None]) -> list[Change]:
    if before == after:
        return []
    paths = sorted(path for path in before.keys() | after.keys() if before.get(path) != after.get(path))
    return [Change(path, before.get(path), after.get(path), is_own=False) for path in paths]


def combined(changes: Iterable[Change]) -> tuple[list[Change], set[str]]:
    """The sum of changes in their order, and the files among those that someone else changed in between."""
    sums: dict[str, Change] = {}
    shared = set()
    for change in changes:
        earlier = sums.get(change.path)
        if earlier and earlier.after != change.before and change.is_of_a_file:
            shared.add(change.path)
        first = earlier or change
        sums[change.path] = Change(change.path, first.before, change.after, first.is_own and change.is_own)
    net = [change for _, change in sorted(sums.items()) if change.before != change.after]
    return net, shared & {change.path for change in net}
