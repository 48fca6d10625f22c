"""Changes files, all or none, and only if each is still as its writer last saw it.

New content is first drafted and synced, which is slow. Only then is the lock taken, each file compared with
what it should be, and the drafts put in place. On Linux a draft has no name, so a kill leaves none behind.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import os
import resource
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.values import Value
from anvil.file_names import escape
from anvil.locks import locked, nearest_folder
from anvil.workspace.removal import remove_if_empty

# A draft must have a name for the instant before it replaces a file. Under the lock one name is enough, so
# the next write in a folder clears what a kill in that instant left.
_IN_TRANSIT = ".anvil-draft.tmp"
_HAS_NAMELESS_FILES = hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd")

Place = Callable[[], None]  # Puts a draft in its place. Call it only under the lock.


class Content(Value, frozen=True):
    """What is at a path: a file's bytes, or a symlink's target.

    With no ``mode``, a file that is written keeps the one it has, and one that is compared may have any.
    """

    data: bytes
    mode: int | None = None
    is_link: bool = False


class Streamed(Value, frozen=True):
    """The content of a file that may be too large to hold in memory. ``blocks`` can be called again."""

    blocks: Callable[[], Iterable[bytes]]
    mode: int | None = None


class Rewrite(Value, frozen=True):
    """One change, at a path whose folders are resolved. None means no file."""

    path: Path
    name: str  # As errors spell it.
    old: Content | Streamed | None
    new: Content | Streamed | None


def content_at(path: Path) -> Content | None:
    """Read a file or a symlink, or return None if there is neither. Raises ``OSError``."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            return Content(os.fsencode(os.readlink(path)), is_link=True)
        if stat.S_ISREG(mode):
            return Content(path.read_bytes(), stat.S_IMODE(mode))
    return None


def rewrite_all(
    rewrites: Sequence[Rewrite], confirm: Callable[[], None], token: CancelToken, transit: Path | None = None
) -> None:
    """Make all the changes, or raise ``ToolError`` or ``CancelledError`` and make none.

    ``confirm`` may refuse: before the drafts are made, and again under the lock. ``transit`` is a folder of
    Anvil's own that drafts pass through where they can, so that not even one is left by a kill.
    """
    confirm()
    if not rewrites:
        return
    # Deletions go first, since a file and a folder may be changing places.
    rewrites = sorted(rewrites, key=lambda each: each.new is not None)
    common = Path(os.path.commonpath([each.path.parent for each in rewrites]))
    # Each draft holds a descriptor. Any more than this are drafted under the lock, one at a time.
    most_drafts = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, 1000)
    with contextlib.ExitStack() as cleanup:
        drafts: dict[int, Place] = {}
        for number, each in enumerate(rewrites):
            token.raise_if_cancelled()
            if each.new is not None and number < most_drafts:
                with file_errors(each.name):
                    drafts[number] = cleanup.enter_context(_draft(each.path, each.new, transit))
        with file_errors(rewrites[0].name), locked(common, token), contextlib.ExitStack() as undo:
            confirm()
            found = [_checked(each) for each in rewrites]
            token.raise_if_cancelled()
            for number, each in enumerate(rewrites):
                with file_errors(each.name):
                    _put(each.path, each.new, drafts.get(number), transit, undo)
                undo.callback(_restore, each, found[number])
            undo.pop_all()


def _checked(rewrite: Rewrite) -> Content | Streamed | None:
    """Return what is at the path now, to put back after a failure. It must be what the writer saw."""
    path, old = rewrite.path, rewrite.old
    with file_errors(rewrite.name):
        if not isinstance(old, Streamed):
            now = content_at(path)
            if old == now or (now and old == Content(now.data, None, now.is_link)):
                return now
        elif os.path.lexists(path):
            mode = path.lstat().st_mode
            if stat.S_ISREG(mode) and old.mode in (None, stat.S_IMODE(mode)) and _holds(path, old.blocks()):
                return Streamed(old.blocks, stat.S_IMODE(mode))
    raise changed_meanwhile(rewrite.name)


def _holds(path: Path, blocks: Iterable[bytes]) -> bool:
    with open(path, "rb") as file:
        return all(file.read(len(block)) == block for block in blocks) and not file.read(1)


def _put(
    path: Path,
    content: Content | Streamed | None,
    draft: Place | None,
    transit: Path | None,
    undo: contextlib.ExitStack,
) -> None:
    if content is None:
        path.unlink(missing_ok=True)
        return
    for folder in reversed(list(itertools.takewhile(lambda above: not above.is_dir(), path.parents))):
        folder.mkdir()
        undo.callback(remove_if_empty, folder)
    if os.path.isdir(path) and not os.path.islink(path):
        for emptied, _, _ in os.walk(path, topdown=False):
            os.rmdir(emptied)
    with contextlib.nullcontext(draft) if draft else _draft(path, content, transit) as place:
        place()


@contextlib.contextmanager
def _draft(path: Path, content: Content | Streamed, transit: Path | None) -> Iterator[Place]:
    """Put the new content of a path on disk, in the nearest folder that exists."""
    if isinstance(content, Content) and content.is_link:
        yield lambda: _name_and_move(lambda name: os.symlink(content.data, name), path, transit)
        return
    folder, descriptor, named = nearest_folder(os.path.dirname(path)), None, None
    if _HAS_NAMELESS_FILES:
        with contextlib.suppress(OSError):  # Not every file system has them.
            descriptor = os.open(folder, getattr(os, "O_TMPFILE", 0) | os.O_WRONLY, 0o666)
    if descriptor is None:
        named = Path(folder, f".anvil-{os.urandom(6).hex()}.tmp")
        descriptor = os.open(named, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
    # With no src_dir_fd, Python calls link(), which would not follow the link in /proc.
    link = functools.partial(os.link, f"/proc/self/fd/{descriptor}", src_dir_fd=descriptor)
    try:
        _fill(descriptor, path, content)
        yield lambda: os.replace(named, path) if named else _name_and_move(link, path, transit)
    finally:
        os.close(descriptor)
        if named:
            named.unlink(missing_ok=True)


def _fill(descriptor: int, path: Path, content: Content | Streamed) -> None:
    """Write and sync a draft, which takes its owner, and by default its mode, from the file at ``path``."""
    mode = content.mode
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISREG((before := path.lstat()).st_mode):
            mode = stat.S_IMODE(before.st_mode) if mode is None else mode
            with contextlib.suppress(OSError):  # Only root can give a file away.
                os.fchown(descriptor, before.st_uid, before.st_gid)
    if mode is not None:
        os.fchmod(descriptor, mode)
    with open(descriptor, "wb", closefd=False) as file:
        file.writelines(content.blocks() if isinstance(content, Streamed) else [content.data])
    os.fsync(descriptor)


def _name_and_move(link: Callable[[Path], None], path: Path, transit: Path | None) -> None:
    """Have ``link`` give a draft a name, in ``transit`` if it can, and move it from there to its path."""

    def pass_through(name: Path) -> None:
        name.unlink(missing_ok=True)
        link(name)
        try:
            os.replace(name, path)
        except OSError:
            name.unlink()
            raise

    try:
        if transit:
            return pass_through(transit / f"{os.urandom(6).hex()}.tmp")
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.ENOENT, errno.ENOTDIR):  # On another disk, or missing.
            raise
    return pass_through(path.with_name(_IN_TRANSIT))


def _restore(rewrite: Rewrite, old: Content | Streamed | None) -> None:
    try:
        _put(rewrite.path, old, None, None, contextlib.ExitStack())
    except OSError as error:
        name = escape(rewrite.name)
        raise ToolError(f"{name} was changed and could not be put back: {error.strerror}.") from None


@contextlib.contextmanager
def file_errors(path: str) -> Iterator[None]:
    """Turn the system's complaints about a path into a failed call."""
    try:
        yield
    except FileNotFoundError as error:
        raise missing(path, error.filename, "Search for what you need with grep_search.") from None
    except OSError as error:
        raise ToolError(f"{escape(path)}: {error.strerror}.") from None


def changed_meanwhile(path: str) -> ToolError:
    return ToolError(f"{escape(path)} changed meanwhile, so it was left alone. Read it and try again.")


def missing(path: str, real: str | os.PathLike[str] | None, advice: str) -> ToolError:
    """The error for a path to nothing. A name that only looks the same is pointed out."""
    from anvil.workspace.lookalikes import lookalike_file

    lookalike = lookalike_file(os.path.abspath(os.fsdecode(real))) if real else ""
    return ToolError(f"{escape(path)} does not exist. {lookalike or advice}")
