"""One lane's private copy, and what the lane's result says became of its change."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.results import clip, listed
from anvil.core.tool import Action, Label
from anvil.core.values import CheckResult, Outcome
from anvil.engine.prompt_config import Landing, OnCheck
from anvil.lanes.worktrees.comparing import patch
from anvil.lanes.worktrees.isolated import Change, IsolatedWorkspace
from anvil.lanes.worktrees.landing import merge, prepare_landing
from anvil.workspace.file_names import escape
from anvil.workspace.workspace import Workspace

if TYPE_CHECKING:
    from anvil.sandbox.sandbox import Sandbox

logger = logging.getLogger("anvil")

_NOTE_BYTES = 10_000  # Well inside either end of a result, which is what a cut keeps.


class Worktree:
    """The private copy of one lane."""

    sandbox: Sandbox | None = None

    def __init__(
        self,
        origin: Workspace,
        copy: IsolatedWorkspace,
        patches: Path,
        token: CancelToken,
        remove: Callable[[], None],
    ) -> None:
        self.workspace = copy
        self._origin = origin
        self._patch = patches / f"{os.urandom(6).hex()}.patch"
        self._token = token
        self._remove = remove

    def finish(self, agent: str, outcome: Outcome, *, notes: bool = True) -> Outcome | Landing:
        """Take the lane's change out of the copy, and remove the copy.

        Without ``notes``, a success holds the lane's answer and nothing else. What stays behind is logged.
        """
        # The answer may name files in the copy.
        answer = outcome.text.replace(escape(self.workspace.cwd), escape(self._origin.cwd))
        try:
            changes, left = self._changes()
            kept = self._keep(changes) if changes else "It changed no files."
        finally:
            self._remove()
        if left and not (notes or outcome.failed):
            logger.warning("%s", left.strip())
        if outcome.failed or not changes:
            outcome = replace(outcome, text=answer)
            if left and not outcome.failed:
                outcome = self._without_its_copy(outcome)
            text = f"{outcome.text}\n\n[{kept}{left}]"
            return replace(outcome, text=text) if notes or outcome.failed else outcome
        tried = [outcome.check]

        def prepare(on_check: OnCheck = lambda check, seconds: None) -> Action:
            def note(check: CheckResult, seconds: float) -> None:
                tried.append(check)
                on_check(check, seconds)

            return self._prepare(changes, note)

        def conclude(edit: Outcome) -> Outcome:
            note = clip(edit.text, _NOTE_BYTES)
            if edit.failed:
                cause = f"The change by {agent} did not land. {note}\n{kept}"
                return Outcome(f"{cause}\n\nIts answer:\n{answer}", failed=True, cause=cause, check=tried[-1])
            self.discard_patch()
            text = f"{answer}\n\n[{note}{left}]" if notes else answer
            return Outcome(text, diffs=edit.diffs, check=tried[-1])

        paths = [change.path for change in changes]
        title = f"{agent}: apply changes to {listed([self._origin.show(path) for path in paths], 5)}"
        return Landing(Label(title, "edit", tuple(map(escape, paths))), prepare, conclude)

    def discard_patch(self) -> None:
        with contextlib.suppress(OSError):
            self._patch.unlink()
            self._patch.parent.rmdir()

    def _changes(self) -> tuple[list[Change], str]:
        """And a sentence on what the lane changed that will not land, if there is any."""
        return self.workspace.changes(), ""

    def _without_its_copy(self, outcome: Outcome) -> Outcome:
        """What a success is worth when none of what the lane changed will land."""
        return outcome

    def _prepare(self, changes: Sequence[Change], on_check: OnCheck) -> Action:
        origin, own = self._origin, self._patch.parent
        return prepare_landing(origin, changes, merge(origin, changes, own, self._token), own, self._token)

    def _keep(self, changes: Sequence[Change]) -> str:
        """Save the patch now, so that a kill before the landing loses nothing. Returns what to say of it."""
        try:
            self._save(self._patch, patch(self._origin, changes, self._patch.parent))
        except (OSError, ToolError) as error:
            return f"Nothing was applied, and its patch could not be kept: {escape(str(error))}"
        return f"Nothing was applied. Its patch, for git apply, is kept at {escape(self._patch)}"

    def _save(self, file: Path, data: bytes) -> Path:
        try:
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            file.touch(0o600)
            file.write_bytes(data)
        except OSError:
            with contextlib.suppress(OSError):  # Half a patch would apply half a change.
                file.unlink()
            raise
        return file
