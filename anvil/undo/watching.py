"""Finds what one call changes, by looking before and after it.

Without that, an undo would leave such a file behind or, if no rule ignores its new name, delete it as new.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.core.cancel_token import CancelToken
from anvil.core.values import Value
from anvil.undo.baseline import Baseline, Pack, Scan, identity_of
from anvil.undo.changes import Change, Keep, Read, State, between, has_content, state_at
from anvil.undo.ignored import is_replaceable, vanished_from
from anvil.workspace.workspace import Workspace

MAX_BASELINES = 32
MAX_BASELINE_BYTES = 1 << 30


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
        """The edit has been made. What changes from now on is a hook's, or the user's."""
        self._own = self._changes()

    def finish(self) -> Watched:
        own = set(self._own)
        return Watched([replace(each, is_own=each in own) for each in self._changes()], self._pack.read)


class TreeWatch:
    """Watches a command, which may change anything. Files that were ``edited`` count even if ignored."""

    def __init__(
        self,
        workspace: Workspace,
        baseline: Baseline,
        edited: Iterable[str],
        folder: Path,
        token: CancelToken,
    ) -> None:
        self._workspace, self._baseline = workspace, baseline
        self._before = baseline.scan(workspace, token)
        self._pack = Pack(folder)
        ignored = [path for path in edited if path not in self._before.states]
        self._edits = _look_at(workspace, ignored, self._pack.keep)

    def finish(self) -> Watched:
        before = self._before
        after = self._baseline.scan(self._workspace, CancelToken(), before)  # Even after a cancel.
        hidden = after.skipped.keys() - before.skipped.keys()
        unseen = tuple(f"{path}/" for path in hidden if path in before.states)
        seen = [each for each in between(before.states, after.states) if not each.path.startswith(unseen)]
        moves = moves_of_ignored(before, after, seen, self._pack.keep)
        excess = (Change(path, None, State("unkept"), False) for path in after.excess)
        changes = {each.path: each for each in (*excess, *moves, *seen, *self._edits())}
        gone = (path for path, was in before.skipped.items() if was and not os.path.lexists(path))
        arrived = {identity for path, identity in after.skipped.items() if not path.endswith("/.git")}
        gone = (path for path in gone if before.skipped[path] not in arrived)  # It has only moved.
        lost = {*gone, *vanished_from(before.listings, after.listings)} - changes.keys()

        def read(digest: str) -> Iterable[bytes]:
            return next(pack for pack in (self._pack, before.pack, after.pack) if digest in pack).read(digest)

        vanished = sorted(path for path in lost if not is_replaceable(path))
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


def moves_of_ignored(before: Scan, after: Scan, seen: Sequence[Change], keep: Keep) -> Iterator[Change]:
    """What is missing from the changes that were ``seen`` between two scans."""
    gone = {
        identity: path
        for path, identity in before.skipped.items()
        if identity and path not in after.skipped and not os.path.lexists(path) and path[-5:] != "/.git"
    }
    if not gone:
        return
    arrived = {change.path: change.after for change in seen if change.after}
    for path in sorted(arrived.keys() | (after.skipped.keys() - before.skipped.keys())):
        if not (identity := identity_of(path)) or not (source := gone.pop(identity, None)):
            continue
        if path in arrived:
            inside = (each for each in arrived if f"{each}/".startswith(f"{path}/"))
            yield from (Change(source + each[len(path) :], arrived[each], None, False) for each in inside)
        elif has_content(state := state_at(path, keep)):
            yield from (Change(source, state, None, False), Change(path, None, state, False))
        else:  # A whole ignored folder may be of any size, so it is only named.
            yield Change(path, None, State("unkept"), False)
