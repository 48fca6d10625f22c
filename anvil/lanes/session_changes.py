"""What the lanes of one session share: its store of changes, spare copies, and the verdicts of checks."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from anvil.changes.apply import write_layer
from anvil.changes.snapshots import Copy, Snapshot, Snapshotter
from anvil.changes.store import ChangeStore, Edit
from anvil.config.app_dirs import AppDirs, git_root
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import CancelledError, ToolError
from anvil.core.values import CheckResult
from anvil.engine.delegation import Trial
from anvil.engine.merge_queue import Key
from anvil.lanes.checks import FAILS_WITHOUT, PASSES_WITHOUT, Checks
from anvil.lanes.copies import ConfinedCopy, LaneCopy, left_out_by
from anvil.lanes.scratch import Scratch
from anvil.locks import acquired, file_lock
from anvil.sandbox.mounts import holds_a_mount, mount_points
from anvil.sandbox.sandbox import SessionSandbox
from anvil.tools.commands import Shell
from anvil.undo.session_snapshots import SessionSnapshots
from anvil.workspace.git import Git
from anvil.workspace.removal import remove
from anvil.workspace.workspace import Workspace

MAX_COPY_BYTES = 2 << 30
_IN_USE = "in-use"  # A store has this file, locked, from its session's first snapshot until it is pruned.


class SessionChanges:
    """Any thread may use it. Methods raise ``OSError``, ``ToolError`` and ``CancelledError``."""

    def __init__(
        self,
        workspace: Workspace,
        sandbox: SessionSandbox | None,
        undo: SessionSnapshots | None,
        dirs: AppDirs,
        session_id: str,
        scratch: Callable[[], Scratch],
        most_spares: int,
    ) -> None:
        self.workspace, self.sandbox, self.undo, self.dirs = workspace, sandbox, undo, dirs
        self.store = ChangeStore(dirs.changes(session_id), workspace.root, workspace.environ)
        self.patches = dirs.patches(session_id)
        self.landings = 0
        self.landed_by: dict[Path, str] = {}  # The task that last changed each file.
        leaves_out = functools.partial(left_out_by, workspace, sandbox)
        self._snapshotter = Snapshotter(
            self.store, workspace.cwd, workspace.runner, leaves_out, MAX_COPY_BYTES
        )
        self._scratch, self._most_spares = scratch, most_spares
        self._lock, self._filling, self._comparing = threading.Lock(), threading.Lock(), threading.Lock()
        self._held: contextlib.ExitStack[bool | None] | None = None
        self._spares: list[LaneCopy] = []
        self._twin: Copy | None = None  # Lanes with no shell share its files by hard links.
        self._verdicts: dict[Key, CheckResult] = {}
        self._verdicts_as_of = -1
        self._surroundings: int | None = None  # As of the last landing.

    def snapshot(self, token: CancelToken) -> Snapshot:
        workspace = self.workspace
        if git_root(workspace.cwd) is None:
            raise ToolError("the working directory is not in a Git repository")
        with self._lock:
            if self._held is None:
                self.store.create()
                self._held = contextlib.ExitStack()
                self._held.enter_context(file_lock(self.store.folder / _IN_USE))
                self._prune_abandoned()
        snapshot, start = self._snapshotter.take(token), f"{self.store.name_of(workspace.cwd)}/"
        if workspace.cwd != workspace.root and not any(name.startswith(start) for name in snapshot.stamps):
            git = Git(workspace.cwd, workspace.runner, token)
            if git.run("check-ignore", str(workspace.cwd), ok=(0, 1)):
                raise ToolError("Git ignores the working directory")
        return snapshot

    def fingerprint(self, token: CancelToken) -> int | None:
        """Return a number that changes with the workspace's files, or None outside a repository."""
        with contextlib.suppress(OSError, ToolError):
            if git_root(self.workspace.cwd):
                return self._snapshotter.fingerprint(token)
        return None

    # Copies

    def open_copy(self, token: CancelToken) -> LaneCopy:
        """Return a copy of the workspace as it is now. A spare one needs only what has changed since."""
        snapshot, scratch = self.snapshot(token), self._scratch()
        with self._lock:
            spare = self._spares.pop() if self._spares else None
        if isinstance(spare, ConfinedCopy):
            scratch.release(spare.folder, spare.sandbox.close)
        copy = spare.copy if spare else Copy(self.store, scratch.claim())
        made = LaneCopy(self.workspace, self.store, copy)
        try:
            if self.sandbox:
                made = ConfinedCopy(self.workspace, self.store, copy, self.sandbox, scratch.claim())
            self.check_out(made, snapshot, token)
        except BaseException:
            self.discard(made)
            raise
        return made

    def check_out(self, copy: LaneCopy, snapshot: Snapshot, token: CancelToken) -> None:
        with acquired(self._filling, token):  # Side by side, threads would only fight for the interpreter.
            if not self.sandbox:
                self._twin = self._twin or Copy(self.store, self._scratch().claim())
                self._twin.check_out(snapshot, token)
            copy.check_out(snapshot, token, self._twin)

    def give_back(self, copy: LaneCopy) -> None:
        """Keep a copy for a later lane, or remove it. Its change must be safe by now."""
        copy.workspace.close()
        with contextlib.suppress(OSError, RecursionError):
            copy.clean()
            with self._lock:
                if self._held and len(self._spares) < self._most_spares:
                    self._spares.append(copy)
                    return
        self.discard(copy)

    def discard(self, copy: LaneCopy) -> None:
        def unmount() -> None:
            remove(copy.copy.folder)  # Unmounting a layer writes out all that still waits for the disk.
            if sandbox := getattr(copy, "sandbox", None):
                sandbox.close()

        scratch = self._scratch()
        scratch.release(copy.folder if isinstance(copy, ConfinedCopy) else copy.copy.folder, unmount)
        scratch.release(copy.copy.folder)

    # Checks

    def trial(self, checks: Checks, tree: str, edits: Sequence[Edit]) -> Trial:
        """Prepare a check of ``tree``, which is the workspace with these edits."""

        def run(token: CancelToken) -> CheckResult:
            if known := self._known().get(key):
                return known
            with self._shell_with(edits, token) as shell:
                check = checks.run(shell, token)
            token.raise_if_cancelled()
            self.note_verdict(checks, tree, check)
            return check

        return Trial(key := (tree, *checks.commands), run)

    def verdict(self, checks: Checks, tree: str) -> CheckResult | None:
        return self._known().get((tree, *checks.commands))

    def note_verdict(self, checks: Checks, tree: str, check: CheckResult) -> None:
        known = self._known()
        known[tree, *checks.commands] = check
        if check.status == "passed":  # The session's own command comes last.
            known[tree, checks.commands[-1]] = check

    def forget_failures(self) -> None:
        """Give every change a new try. What is no file, such as a server, may have been mended since."""
        self._verdicts = {
            key: check for key, check in self._verdicts.copy().items() if check.status == "passed"
        }

    def note_landing(self, token: CancelToken) -> None:
        self.landings += 1
        with contextlib.suppress(OSError, ToolError, CancelledError):
            self._surroundings = self._look_around(token)

    def _look_around(self, token: CancelToken) -> int | None:
        """Return a fingerprint of the whole repository, if snapshots hold only a folder of it."""
        workspace = self.workspace
        if workspace.cwd == workspace.root:
            return None
        return Snapshotter(self.store, workspace.root, workspace.runner).fingerprint(token)

    def passed_as_it_is(self, checks: Checks, token: CancelToken) -> CheckResult | None:
        """Return the queue's verdict on the workspace, if it passed and nothing has changed since."""
        with contextlib.suppress(OSError, ToolError):
            if self._known() and (check := self.verdict(checks, self.snapshot(token).tree)):
                is_good = check.status == "passed" and self._look_around(token) == self._surroundings
                return check if is_good else None
        return None

    def without_the_change(self, checks: Checks, tree: str, back: Sequence[Edit], token: CancelToken) -> str:
        """Say how the check fares on ``tree``, to which the edits ``back`` lead.

        Lanes share one run of it.
        """
        with acquired(self._comparing, token):
            check = self.trial(checks, tree, back).run(token)
        return FAILS_WITHOUT if check.status == "failed" else PASSES_WITHOUT

    def close(self, *, keeps_changes: bool) -> None:
        with self._lock:
            held, spares, self._held, self._spares = self._held, self._spares, None, []
        for spare in spares:
            self.discard(spare)
        if self._twin:
            self._scratch().release(self._twin.folder)
        if held:
            with held:
                _prune(self.store) if keeps_changes else remove(self.store.folder)

    def _known(self) -> dict[Key, CheckResult]:
        """Return the verdicts since the last mutating call, which may have changed what Git ignores."""
        if self._verdicts_as_of != self.workspace.mutations:
            self._verdicts, self._verdicts_as_of = {}, self.workspace.mutations
        return self._verdicts

    @contextlib.contextmanager
    def _shell_with(self, edits: Sequence[Edit], token: CancelToken) -> Iterator[Shell]:
        """Give a place for commands that shows the workspace with these edits made, and keeps no write."""
        workspace = self.workspace
        with contextlib.ExitStack() as cleanup:
            if self.sandbox is None:
                assert not edits
                yield Shell(workspace)
            elif not self.sandbox.bwrap.has_overlays or holds_a_mount(
                workspace.cwd, [*mount_points(), self.dirs.worktrees.resolve()]
            ):
                copy = self.open_copy(token)  # It is slower, but no overlay could be made.
                cleanup.callback(self.give_back, copy)
                copy.put(edits)
                yield Shell(copy.workspace, copy.sandbox)
            else:
                folder = cleanup.enter_context(self._scratch().folder())
                write_layer(folder / "change", workspace.cwd, edits)
                (folder / "tmp").mkdir()
                sandbox = self.sandbox.for_trial(folder / "change", folder / "tmp")
                cleanup.callback(sandbox.close)
                yield Shell(workspace, sandbox)

    def _prune_abandoned(self) -> None:
        """Prune the stores of sessions that were killed."""
        for mark in self.store.folder.parent.glob(f"*/{_IN_USE}"):
            with contextlib.suppress(OSError), file_lock(mark, wait=False):
                if mark.stat().st_mtime < time.time() - 60:  # A new one may be about to be locked.
                    _prune(ChangeStore(mark.parent, mark.parent, self.workspace.environ))


def _prune(store: ChangeStore) -> None:
    with contextlib.suppress(OSError, ToolError):
        store.prune()
        (store.folder / _IN_USE).unlink()
