"""What is at a path, how a call or a whole prompt changed that, and how to put it back.

A file is only ever replaced whole, and one that is already as it was is passed over. So an undo that a kill
interrupted has lost nothing, and the next one finishes it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import shortage
from anvil.workspace.atomic_write import Content, Rewrite, Streamed, rewrite_all

MAX_FILE_BYTES = 50 << 20
BLOCK_BYTES = 1 << 18

Keep = Callable[[Iterable[bytes]], str]  # Takes content in blocks, and returns its digest.
Read = Callable[[str], Iterable[bytes]]  # From a digest to its content, in blocks.


class State(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What is at a path. ``digest`` names a file's bytes or a link's target.

    A file that is too large or cannot be read is ``unkept``, and its digest only shows whether it changed.
    """

    kind: Literal["file", "link", "folder", "unkept"]
    mode: int = 0
    digest: str = ""


class Change(msgspec.Struct, frozen=True, array_like=True):
    """A change at an absolute ``path`` with no symlink among its folders. None means that nothing is there.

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
    """Add up changes in their order. Also returns those files that someone else changed in between."""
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


def conflicts(changes: Sequence[Change]) -> list[str]:
    """List the paths at which ``put_back`` would destroy what someone has put there since."""
    paths = {change.path for change in changes}
    return [change.path for change in changes if _conflicts(change, paths)]


def _conflicts(change: Change, restored: set[str]) -> bool:
    now = state_at(change.path)
    if now == change.before or (is_folder(now) and is_folder(change.before)):
        return False
    if not change.is_of_a_file and change.before is None:
        return False  # A new folder is removed only if it is empty.
    is_halfway = now is None and (is_folder(change.before) or is_folder(change.after))
    if now != change.after and not is_halfway:
        return True
    if is_folder(now):  # A file is to take its place.
        walked = os.walk(change.path)
        inside = (os.path.join(top, name) for top, folders, files in walked for name in folders + files)
        return any(path not in restored for path in inside)
    above = (str(folder) for folder in Path(change.path).parents)
    return any(_is_in_the_way(folder) and folder not in restored for folder in above)


def _is_in_the_way(folder: str) -> bool:
    return os.path.islink(folder) or (os.path.exists(folder) and not os.path.isdir(folder))


def put_back(changes: Sequence[Change], read: Read, transit: Path) -> None:
    """Undo changes that have no ``conflicts``. Raises ``ToolError`` and ``OSError``."""
    folders = [change for change in changes if is_folder(change.before)]
    for change in folders:  # It may have been made read-only.
        if is_folder(change.after):
            _restore_folder(change)
    for change in changes:  # So may a new one, which must be emptied.
        is_new = change.before is None and is_folder(change.after)
        now = state_at(change.path) if is_new else None
        if now and is_folder(now) and not now.mode & stat.S_IWUSR:
            os.chmod(change.path, now.mode | stat.S_IWUSR)
    # A link that took the place of a folder goes first, so that nothing is written through it.
    links = [change for change in folders if change.after and change.after.kind == "link"]
    for batch in (links, changes):
        rewrites = [each for change in batch if (each := _rewrite(change, read))]
        rewrite_all(rewrites, lambda: None, CancelToken(), transit)
    for change in reversed(changes):
        if is_folder(change.before):
            _restore_folder(change)
        elif is_folder(change.after) and is_folder(state_at(change.path)):
            with contextlib.suppress(OSError):  # It holds files that are not the prompt's.
                os.rmdir(change.path)


def _rewrite(change: Change, read: Read) -> Rewrite | None:
    def content(state: State | None) -> Content | Streamed | None:
        if state is None or not has_content(state):
            return None
        if state.kind == "link":
            return Content(b"".join(read(state.digest)), is_link=True)
        return Streamed(functools.partial(read, state.digest), state.mode)

    if not change.is_of_a_file:
        return None
    now = state_at(change.path)
    if now == change.before or not (has_content(now) or has_content(change.before)):
        return None
    return Rewrite(Path(change.path), change.path, content(change.after), content(change.before))


def _restore_folder(change: Change) -> None:
    """Make a folder as it was, unless someone has set its mode since."""
    assert change.before is not None
    if not is_folder(change.after) or state_at(change.path) in (change.after, None):
        os.makedirs(change.path, exist_ok=True)
        os.chmod(change.path, change.before.mode)
