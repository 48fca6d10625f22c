"""Changes files, all or none, and only if each is still as its writer last saw it.

New content is first drafted and synced, which is slow. Only then is the lock taken, each file compared with
what it should be, and the drafts put in place. On Linux a draft has no name, so a kill leaves none behind.
"""

from __future__ import annotations

import contextlib
import errno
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

# A draft must have a name for the instant before it replaces a file. Under the lock one name is enough, so
# the next write in a folder clears what a kill in that instant left.
_IN_TRANSIT = ".anvil-draft.tmp"
_HAS_NAMELESS_FILES = hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd")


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
    """One change, at a path whose folders are resolved. None means no file, and bytes a plain one."""

    path: Path
    name: str  # As errors spell it.
    old: Content | Streamed | bytes | None
    new: Content | Streamed | bytes | None


def content_at(path: Path) -> Content | None:
    """None if there is neither a file nor a symlink. Raises ``OSError``."""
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
    """Raises ``ToolError`` or ``CancelledError``, and has then changed nothing.

    ``confirm`` may refuse: before the drafts are made, and again under the lock. ``transit`` is a folder of
    Anvil's own that drafts pass through where they can, so that not even one is left by a kill.
    """
    confirm()
    if not rewrites:
        return
    # Deletions go first, since a file and a folder may be changing places.
    rewrites = sorted(rewrites, key=lambda each: each.new is not None)
    common = Path(os.path.commonpath([each.path.parent for each in rewrites]))
    with contextlib.ExitStack() as cleanup:
        drafts: list[_Draft | None] = []
        for each in rewrites:
            token.raise_if_cancelled()
            with file_errors(each.name):
                early = each.new is not None and len(drafts) < _most_open_drafts()
                drafts.append(cleanup.enter_context(_Draft(each.path, each.new)) if early else None)
        with file_errors(rewrites[0].name), locked(common, token), contextlib.ExitStack() as undo:
            confirm()
            found = [_checked(each) for each in rewrites]
            token.raise_if_cancelled()
            for each, draft, old in zip(rewrites, drafts, found, strict=True):
                with file_errors(each.name):
                    _put(each.path, each.new, draft, transit, undo)
                undo.callback(_restore, each, old)
            undo.pop_all()


def _most_open_drafts() -> int:
    """Each holds a descriptor. Any more are drafted under the lock, one at a time."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8, 1000)


def _as_content(content: Content | Streamed | bytes | None) -> Content | Streamed | None:
    return Content(content) if isinstance(content, bytes) else content


def _checked(rewrite: Rewrite) -> Content | Streamed | None:
    """Return what is at the path now, to put back after a failure. It must be what the writer saw."""
    old = _as_content(rewrite.old)
    with file_errors(rewrite.name):
        if isinstance(old, Streamed):
            if found := _if_still_there(rewrite.path, old):
                return found
        elif old == (now := content_at(rewrite.path)) or (
            now and old == Content(now.data, None, now.is_link)
        ):
            return now
    raise ToolError(f"{escape(rewrite.name)} changed meanwhile, so it was left alone. Read it and try again.")


def _if_still_there(path: Path, old: Streamed) -> Streamed | None:
    mode = path.lstat().st_mode if os.path.lexists(path) else 0
    if not stat.S_ISREG(mode) or old.mode not in (None, stat.S_IMODE(mode)):
        return None
    with open(path, "rb") as file:
        is_same = all(file.read(len(block)) == block for block in old.blocks()) and not file.read(1)
    return Streamed(old.blocks, stat.S_IMODE(mode)) if is_same else None


def _put(
    path: Path,
    content: Content | Streamed | bytes | None,
    draft: _Draft | None,
    transit: Path | None,
    undo: contextlib.ExitStack,
) -> None:
    if content is None:
        path.unlink(missing_ok=True)
        return
    for folder in reversed(list(itertools.takewhile(lambda above: not above.is_dir(), path.parents))):
        folder.mkdir()
        undo.callback(_remove_if_empty, folder)
    if os.path.isdir(path) and not os.path.islink(path):
        for emptied, _, _ in os.walk(path, topdown=False):
            os.rmdir(emptied)
    with contextlib.nullcontext(draft) if draft else _Draft(path, content) as ready:
        ready.place(transit)


class _Draft(contextlib.AbstractContextManager["_Draft"]):
    """The new content of one path, on disk in the nearest folder that exists, and ready to be placed."""

    def __init__(self, path: Path, content: Content | Streamed | bytes | None) -> None:
        self._path = path
        self._content = _as_content(content) or Content(b"")
        self._named: str | None = None
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> _Draft:
        if not (isinstance(self._content, Content) and self._content.is_link):
            with contextlib.ExitStack() as cleanup:
                self._descriptor = self._create(nearest_folder(os.path.dirname(self._path)), cleanup)
                cleanup.callback(os.close, self._descriptor)
                self._fill()
                self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def place(self, transit: Path | None) -> None:
        """Only under the lock."""
        if self._named:
            os.replace(self._named, self._path)
            return
        try:
            if transit:
                self._pass_through(transit / f"{os.urandom(6).hex()}.tmp")
                return
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.ENOENT, errno.ENOTDIR):  # On another disk, or missing.
                raise
        self._pass_through(self._path.with_name(_IN_TRANSIT))

    def _create(self, folder: str, cleanup: contextlib.ExitStack) -> int:
        if _HAS_NAMELESS_FILES:
            with contextlib.suppress(OSError):  # Not every file system has them.
                return os.open(folder, getattr(os, "O_TMPFILE", 0) | os.O_WRONLY, 0o666)
        name = os.path.join(folder, f".anvil-{os.urandom(6).hex()}.tmp")
        descriptor = os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
        self._named = name
        cleanup.callback(Path(name).unlink, missing_ok=True)
        return descriptor

    def _fill(self) -> None:
        mode = self._content.mode
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if stat.S_ISREG((before := self._path.lstat()).st_mode):
                mode = stat.S_IMODE(before.st_mode) if mode is None else mode
                with contextlib.suppress(OSError):  # Only root can give a file away.
                    os.fchown(self._descriptor, before.st_uid, before.st_gid)
        if mode is not None:
            os.fchmod(self._descriptor, mode)
        for block in self._content.blocks() if isinstance(self._content, Streamed) else [self._content.data]:
            rest = memoryview(block)
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        os.fsync(self._descriptor)

    def _pass_through(self, name: Path) -> None:
        name.unlink(missing_ok=True)
        if isinstance(self._content, Content) and self._content.is_link:
            os.symlink(self._content.data, name)
        else:  # With no src_dir_fd, Python calls link(), which would not follow the link in /proc.
            os.link(f"/proc/self/fd/{self._descriptor}", name, src_dir_fd=self._descriptor)
        try:
            os.replace(name, self._path)
        except OSError:
            name.unlink()
            raise


def _restore(rewrite: Rewrite, old: Content | Streamed | None) -> None:
    try:
        _put(rewrite.path, old, None, None, contextlib.ExitStack())
    except OSError as error:
        raise ToolError(
            f"{escape(rewrite.name)} was changed and could not be put back: {error.strerror}."
        ) from None


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def file_errors(path: str) -> Iterator[None]:
    """Turn the system's complaints about a path into a failed call."""
    try:
        yield
    except FileNotFoundError as error:
        raise missing(path, error.filename, "Search for what you need with grep_search.") from None
    except OSError as error:
        raise ToolError(f"{escape(path)}: {error.strerror}.") from None


def missing(path: str, real: str | os.PathLike[str] | None, advice: str) -> ToolError:
    """The error for a path to nothing. A name that only looks the same is pointed out."""
    from anvil.workspace.lookalikes import lookalike_file

    lookalike = lookalike_file(os.path.abspath(os.fsdecode(real))) if real else ""
    return ToolError(f"{escape(path)} does not exist. {lookalike or advice}")
