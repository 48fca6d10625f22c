"""What a session's root and lanes share: its store of changes, spare copies, and the verdicts of checks."""

from __future__ import annotations

import contextlib
import functools
import os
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
from anvil.core.events import Event, Notice
from anvil.core.results import storable
from anvil.core.tool import READ_ONLY_MODES
from anvil.core.values import CheckResult
from anvil.engine.delegation import Trial
from anvil.engine.merge_queue import Key
from anvil.lanes.checks import FAILS_WITHOUT, PASSES_WITHOUT, Checks
from anvil.lanes.confined_copies import ConfinedCopy
from anvil.lanes.copies import LaneCopy, left_out_by
from anvil.lanes.scratch import Scratch
from anvil.locks import acquired, file_lock
from anvil.permissions.remembered import SessionPermissions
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
    """The changes of one session, for any thread. Raises ``OSError``, ``ToolError``, ``CancelledError``."""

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
        self.landings = 0  # How many changes have landed.
        self.landed_by: dict[Path, str] = {}  # The task that last changed each file.
        hidden = functools.partial(left_out_by, workspace, sandbox)
        self._snapshotter = Snapshotter(self.store, workspace.cwd, workspace.runner, hidden, MAX_COPY_BYTES)
        self._scratch, self._most_spares = scratch, most_spares
        self._lock, self._filling, self._comparing = threading.Lock(), threading.Lock(), threading.Lock()
        self._held: contextlib.ExitStack[bool | None] | None = None
        self._spares: list[LaneCopy] = []
        self._template: Copy | None = None  # Lanes with no shell share its files by hard links.
        self._verdicts: dict[Key, CheckResult] = {}
        self._verdicts_as_of = -1
        self._surroundings: int | None = None  # What ``_look_around`` gave after the last landing.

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
                self._template = self._template or Copy(self.store, self._scratch().claim())
                self._template.check_out(snapshot, token)
            copy.check_out(snapshot, token, self._template)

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
        """Remove a copy in the background."""

        def unmount() -> None:
            remove(copy.copy.folder)  # Unmounting a layer writes out all that still waits for the disk.
            if copy.sandbox:
                copy.sandbox.close()

        if isinstance(copy, ConfinedCopy):
            self._scratch().release(copy.folder, unmount)
        self._scratch().release(copy.copy.folder)

    # Checks

    def trial(self, checks: Checks, tree: str, edits: Sequence[Edit]) -> Trial:
        """Prepare a check of ``tree``, which is the workspace with these edits."""

        def run(token: CancelToken) -> CheckResult:
            if known := self.verdict(checks, tree):
                return known
            with self._shell_with(edits, token) as shell:
                check = checks.run(shell, token)
            token.raise_if_cancelled()
            self.note_verdict(checks, tree, check)
            return check

        return Trial((tree, *checks.commands), run)

    def verdict(self, checks: Checks, tree: str) -> CheckResult | None:
        return self._known().get((tree, *checks.commands))

    def note_verdict(self, checks: Checks, tree: str, check: CheckResult) -> None:
        known = self._known()
        known[tree, *checks.commands] = check
        if check.status == "passed":  # The session's own command comes last.
            known[tree, checks.commands[-1]] = check

    def forget_failures(self) -> None:
        """Give every change a new try, since something outside the files may have been mended."""
        verdicts = self._verdicts.copy()
        self._verdicts = {key: check for key, check in verdicts.items() if check.status == "passed"}

    def note_landing(self, task: str, edits: Sequence[Edit], token: CancelToken) -> None:
        self.landings += 1
        with contextlib.suppress(OSError, ToolError, CancelledError):
            self._surroundings = self._look_around(token)
        self.landed_by |= {edit.path: task for edit in edits}
        self.forget_failures()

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
        """Say how the check fares on ``tree``, to which the edits ``back`` lead."""
        with acquired(self._comparing, token):  # So that lanes share one run of it.
            check = self.trial(checks, tree, back).run(token)
        return FAILS_WITHOUT if check.status == "failed" else PASSES_WITHOUT

    def close(self, *, keeps_changes: bool) -> None:
        with self._lock:
            held, spares, self._held, self._spares = self._held, self._spares, None, []
        for spare in spares:
            self.discard(spare)
        if self._template:
            self._scratch().release(self._template.folder)
        if held:
            with held:
                if keeps_changes:
                    _prune(self.store)
                else:
                    remove(self.store.folder)

    def _known(self) -> dict[Key, CheckResult]:
        """Return the verdicts since the last mutating call, which may have changed what Git ignores."""
        if self._verdicts_as_of != self.workspace.mutations:
            self._verdicts, self._verdicts_as_of = {}, self.workspace.mutations
        return self._verdicts

    @contextlib.contextmanager
    def _shell_with(self, edits: Sequence[Edit], token: CancelToken) -> Iterator[Shell]:
        """Give a place for commands that shows the workspace with these edits made, and keeps no write."""
        workspace, own = self.workspace, self.dirs.worktrees.resolve()
        with contextlib.ExitStack() as cleanup:
            if self.sandbox is None:
                assert not edits
                yield Shell(workspace)
            elif not self.sandbox.bwrap.has_overlays or holds_a_mount(workspace.cwd, [*mount_points(), own]):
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


class PromptWork:
    """Implements ``Work`` for the root, whose check judges the real workspace. Make it as a prompt begins."""

    def __init__(
        self,
        changes: SessionChanges,
        checks: Checks,
        permissions: SessionPermissions,
        emit: Callable[[Event], object],
        around: Callable[[], contextlib.AbstractContextManager[object]],
        token: CancelToken,
    ) -> None:
        self._changes, self._checks, self._permissions, self._emit = changes, checks, permissions, emit
        self._workspace, self._around = changes.workspace, around
        self._mutations_before = self._mutations
        self._start: str | None = None  # The workspace as the prompt found it.
        self._protect_scripts()
        with contextlib.suppress(OSError, ToolError):  # Only a sandbox can show a check the old files.
            self._start = changes.snapshot(token).tree if changes.sandbox else None

    def check(self, token: CancelToken) -> CheckResult:
        from anvil.permissions.trust import script_digest

        workspace, command = self._workspace, storable(self._checks.commands[0])
        for path, digest in workspace.check_scripts.items():
            if script_digest(path) != digest:
                why = f"It was not run, since its script has changed. {workspace.caution([Path(path)])}"
                return CheckResult(command, "failed", why)
        if known := self._changes.passed_as_it_is(self._checks, token):
            return known
        self._emit(Notice("progress", f"Running the check: {command}"))
        with self._around():
            return self._checks.run(Shell(workspace, self._changes.sandbox, not self.can_edit()), token)

    def state(self, token: CancelToken) -> tuple[object, int]:
        return self._changes.fingerprint(token), self._mutations

    def without_the_change(self, token: CancelToken) -> str:
        if self._mutations == self._mutations_before:
            return "You have changed nothing, so the check fails without your work too."
        with contextlib.suppress(OSError, ToolError):
            if self._start:
                back = self._changes.store.diff(self._changes.snapshot(token).tree, self._start)
                return self._changes.without_the_change(self._checks, self._start, back, token)
        return ""

    def can_edit(self) -> bool:
        return self._permissions.mode not in READ_ONLY_MODES

    @property
    def _mutations(self) -> int:
        return self._workspace.mutations + self._changes.landings

    def _protect_scripts(self) -> None:
        """Protect the scripts that the user's check names, unless an allow rule spells one out."""
        from anvil.permissions.trust import pinned_scripts, script_digest

        workspace, command, cwd = self._workspace, self._checks.commands[0], str(self._workspace.cwd)
        variables = {"HOME": "~", **workspace.environ, "PWD": cwd}
        tops = map(str, (workspace.root, *workspace.additional))
        named = (path for top in tops for path in pinned_scripts(command, variables, cwd, top))
        guarded = {os.path.realpath(path) for path in named if not workspace.rules.allow.edits.names(path)}
        workspace.check_scripts = {path: script_digest(path) for path in guarded}
        workspace.scripts |= guarded
