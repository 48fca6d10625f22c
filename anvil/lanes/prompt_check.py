"""The check at the end of a prompt, which judges the real workspace."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.events import Event, Notice
from anvil.core.results import storable
from anvil.core.tool import READ_ONLY_MODES
from anvil.core.values import CheckResult
from anvil.lanes.checks import Checks
from anvil.lanes.session_changes import SessionChanges
from anvil.permissions.remembered import SessionPermissions
from anvil.permissions.trust import pinned_scripts, script_digest
from anvil.tools.commands import Shell


class PromptWork:
    """Implements ``Work`` for the root. Make it when the prompt begins."""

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
        workspace, command, cwd = self._workspace, self._checks.commands[0], str(self._workspace.cwd)
        variables = {"HOME": "~", **workspace.environ, "PWD": cwd}
        tops = map(str, (workspace.root, *workspace.additional))
        named = (path for top in tops for path in pinned_scripts(command, variables, cwd, top))
        guarded = {os.path.realpath(path) for path in named if not workspace.rules.allow.edits.names(path)}
        workspace.check_scripts = {path: script_digest(path) for path in guarded}
        workspace.scripts |= guarded
