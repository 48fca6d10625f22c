"""Finds what one call changes, by looking before and after it."""

from __future__ import annotations

import bisect
import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.core.cancel_token import CancelToken
from anvil.core.values import Value
from anvil.undo.baseline import BYTECODE, Baseline, Pack, Scan, identity_of
from anvil.undo.changes import Change, Keep, Read, State, between, has_content, state_at
from anvil.workspace.workspace import Workspace

_BARE = r"[\w./*?,:=@%+~^-]"
_WORD = rf"""(?:{_BARE}|'[^']*+'|"[^"$`\\]*+")++"""
_PROGRAM = rf"(?:cat|echo|grep|head|ls|pwd|stat|tail|wc)(?: ++{_WORD})*+"
_GIT = rf"git ++(?:status|log|diff|show)(?: ++(?!--ou){_BARE}++)*+"  # --output writes a file.
_ONE = f"(?:{_PROGRAM}|{_GIT})"


def only_reads(command: str) -> bool:
    """Tell whether a command plainly changes no file, and so needs no snapshot. This grants no permission.

    It is false wherever there is doubt, as for a redirection or an expansion.
    """
    return bool(re.fullmatch(rf"{_ONE}(?: *+(?:&&|\|\|?|;) *+{_ONE})*+", command.strip()))


class Watched(Value, frozen=True):
    """What a call changed, where to ``read`` old and new content, and the ignored paths that vanished."""

    changes: Sequence[Change]
    read: Read
    vanished: Sequence[str] = ()


class PathWatch:
    """Watches an edit, which names its files. ``folder`` is where their content is kept meanwhile."""

    def __init__(self, workspace: Workspace, written: Sequence[str], folder: Path) -> None:
        self._pack = Pack(folder)
        self._changes = _look_at(workspace, written, self._pack.keep)
        self._own: list[Change] = []

    def note_written(self) -> None:
        """Note that the edit has been made. What changes from now on is a hook's, or the user's."""
        with contextlib.suppress(OSError):  # The change then counts as somebody else's.
            self._own = self._changes()

    def finish(self) -> Watched:
        own = set(self._own)
        return Watched([replace(each, is_own=each in own) for each in self._changes()], self._pack.read)


class TreeWatch:
    """Watches a command, which may change anything. Files that were ``edited`` count even if ignored."""

    def __init__(
        self, workspace: Workspace, baseline: Baseline, edited: set[str], folder: Path, token: CancelToken
    ) -> None:
        self._workspace, self._baseline = workspace, baseline
        self._before = baseline.scan(workspace, token)
        self._pack = Pack(folder)
        ignored = [path for path in edited if path not in self._before.states]
        self._edits = _look_at(workspace, ignored, self._pack.keep)

    def note_written(self) -> None:
        """Do nothing, since no change during a command is known to be the command's own."""

    def finish(self) -> Watched:
        before = self._before
        after = self._baseline.scan(self._workspace, CancelToken(), before)  # Even after a cancel.
        hidden = after.skipped.keys() - before.skipped.keys()
        unseen = tuple(f"{path}/" for path in hidden if path in before.states)
        seen = [each for each in between(before.states, after.states) if not each.path.startswith(unseen)]
        moves = _moves_of_ignored(before, after, seen, self._pack.keep)
        excess = (Change(path, None, State("unkept"), False) for path in after.excess)
        changes = {each.path: each for each in (*excess, *moves, *seen, *self._edits())}
        lost = set(_vanished(before, after)) - changes.keys()

        def read(digest: str) -> Iterable[bytes]:
            return next(pack for pack in (self._pack, before.pack, after.pack) if digest in pack).read(digest)

        vanished = sorted(path for path in lost if not path.endswith((BYTECODE, ".pyc")))
        return Watched([changes[path] for path in sorted(changes)], read, vanished)


def _look_at(workspace: Workspace, written: Sequence[str], keep: Keep) -> Callable[[], list[Change]]:
    """Note these paths and the folders above them. The function that is returned tells what has changed."""
    paths = set[Path]()
    for path in (Path(os.path.realpath(os.path.dirname(each)), os.path.basename(each)) for each in written):
        if (base := workspace.base_of(path)) and workspace.enters_snapshots(path):
            paths.update((path, *(above for above in path.parents if base in above.parents)))

    def look() -> dict[str, State | None]:
        return {path: state_at(path, keep) for path in map(str, paths)}

    before = look()
    return lambda: between(before, look())


def _vanished(before: Scan, after: Scan) -> Iterator[str]:
    """Yield the ignored paths that are gone and have not just moved, and what ignored folders have lost."""
    arrived = {identity for path, identity in after.skipped.items() if not path.endswith("/.git")}
    for path, identity in before.skipped.items():
        if identity and identity not in arrived and not os.path.lexists(path):
            yield path
    for folder, listing in before.listings.items():
        if (now := after.listings.get(folder)) and now.names != listing.names:
            missing = set(listing.names.split("/")) - {"", *now.names.split("/")}
            yield from (f"{folder}/{name}" for name in missing)


def _moves_of_ignored(before: Scan, after: Scan, seen: Sequence[Change], keep: Keep) -> Iterator[Change]:
    """Yield the moves of ignored files, which the changes that were ``seen`` between two scans lack.

    Otherwise an undo would leave such a file behind or, if no rule ignores its new name, delete it as new.
    """
    gone = {
        identity: path
        for path, identity in before.skipped.items()
        if identity and path not in after.skipped and not os.path.lexists(path) and not path.endswith("/.git")
    }
    if not gone:
        return
    arrived = {change.path: change.after for change in seen if change.after}
    names = sorted(arrived)
    for path in sorted(arrived.keys() | (after.skipped.keys() - before.skipped.keys())):
        if not (identity := identity_of(path)) or not (source := gone.pop(identity, None)):
            continue
        if path in arrived:
            # What lies in a folder is one run of the sorted names, which ends at "0", the next after "/".
            inside = names[bisect.bisect_left(names, f"{path}/") : bisect.bisect_left(names, f"{path}0")]
            for each in (path, *inside):
                yield Change(source + each.removeprefix(path), arrived[each], None, is_own=False)
        elif has_content(state := state_at(path, keep)):
            yield from (Change(source, state, None, False), Change(path, None, state, False))
        else:  # A whole ignored folder may be of any size, so it is only named.
            yield Change(path, None, State("unkept"), False)
