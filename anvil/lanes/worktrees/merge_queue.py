"""Lets a change land only if the checks pass on it, merged with the workspace as it is then.

The step's schedule gives the order. Each change is tried in a sandbox of its own, so the real workspace never
holds one that failed, and nothing counts that the lane had only in its sandbox.
"""

from __future__ import annotations

import contextlib
import fcntl
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.tool import Action
from anvil.core.values import CheckResult, Outcome
from anvil.engine.prompt_config import OnCheck
from anvil.lanes.worktrees import copying
from anvil.lanes.worktrees.file_cache import Version
from anvil.lanes.worktrees.isolated import Change
from anvil.lanes.worktrees.landing import merge, prepare_landing
from anvil.prompts.check import Checks
from anvil.tools.commands import Shell
from anvil.workspace.workspace import Workspace


class MergeQueue:
    """``trial`` gives a place in which a change seems made. Each repository has a ``lock`` file."""

    def __init__(
        self,
        origin: Workspace,
        checks: Checks,
        trial: Callable[[Sequence[Change], CancelToken], contextlib.AbstractContextManager[Shell]],
        lock: Path,
    ) -> None:
        self._origin = origin
        self._checks = checks
        self._trial = trial
        self._lock = lock

    def prepare(self, changes: Sequence[Change], own: Path, on_check: OnCheck, token: CancelToken) -> Action:
        """The check comes first, so that nobody is asked about a change that fails."""
        pending = merge(self._origin, changes, own, token)
        if not (self._checks and pending):
            return prepare_landing(self._origin, changes, pending, own, token)
        tried_on = self._state(token)
        self._try(pending, on_check, token)
        if self._state(token) != tried_on:  # A check takes long enough for the user to edit the same files.
            pending = merge(self._origin, changes, own, token)
        landing = prepare_landing(self._origin, changes, pending, own, token)

        def run() -> Outcome:
            with self._turn(token):
                # The user, or another session, may have changed something since.
                if self._state(token) != tried_on:
                    self._try(pending, on_check, token)
                outcome = landing.run()
            assert isinstance(outcome, Outcome)
            return replace(outcome, text=f"{outcome.text} The check passed on the merged result.")

        return replace(landing, run=run)

    def check(self, pending: Sequence[Change], token: CancelToken) -> CheckResult:
        """Run the checks on the workspace as it would be with these changes."""
        with self._trial(pending, token) as shell:
            return self._checks.run(shell, token)

    def _state(self, token: CancelToken) -> dict[str, Version]:
        return copying.versions(copying.survey(self._origin, token))

    def _try(self, pending: Sequence[Change], on_check: OnCheck, token: CancelToken) -> None:
        began = time.monotonic()
        check = self.check(pending, token)
        on_check(check, time.monotonic() - began)
        if check.status == "failed":
            raise ToolError(f"It was tried on the workspace, with all that landed before it. {check.report}")

    @contextlib.contextmanager
    def _turn(self, token: CancelToken) -> Iterator[None]:
        """No checked landing of another session or process comes between a check and its landing."""
        self._lock.parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(self._lock, "ab") as file:
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                token.wait(0.02)
                token.raise_if_cancelled()
            yield
