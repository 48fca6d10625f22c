"""A worktree lane with a shell: its file tools use the copy, which its commands see at the real path."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import CancelledError, ToolError
from anvil.core.results import listed
from anvil.core.tool import Action
from anvil.core.values import Outcome
from anvil.engine.prompt_config import OnCheck
from anvil.lanes.worktrees.full_copy import FullCopy
from anvil.lanes.worktrees.isolated import Change, IsolatedWorkspace
from anvil.lanes.worktrees.lane_commits import LaneCommits
from anvil.lanes.worktrees.merge_queue import MergeQueue
from anvil.lanes.worktrees.worktree import Worktree
from anvil.sandbox.mounts import Mount
from anvil.workspace.file_names import escape
from anvil.workspace.git import Git
from anvil.workspace.workspace import Workspace


class ConfinedWorkspace(IsolatedWorkspace):
    """Shows the file tools what the lane's commands see, under the names that they print."""

    def __init__(self, origin: Workspace, copy: FullCopy) -> None:
        super().__init__(origin, copy.cwd)
        self.shown_cwd = origin.cwd
        self.written: dict[Path, bool] = {}  # By the file tools, and whether under a protected name.
        self._layers = [layer for layer in copy.layers if layer.path.name != ".git"]

    def resolve(self, path: str, *, write: bool = False) -> Path:
        real = self._in_copy(path)
        if not real.is_relative_to(self.cwd):
            return super().resolve(path, write=write)
        original = self._origin.cwd / real.relative_to(self.cwd)
        layer = next((layer for layer in self._layers if original.is_relative_to(layer.path)), None)
        if layer and not write:
            return self._in_layer(layer, original)
        if write and not real.is_dir():
            if layer:
                raise ToolError(
                    f"Git ignores {self._origin.show(layer.path)}, so a change to it would not land. "
                    "To change it for yourself alone, use a command."
                )
            self._check_write(path, real)
            self.written[real] = self.written.get(real, False) or self.is_protected(self.locate(path))
        return real

    def _in_copy(self, path: str) -> Path:
        """The real path means the copy, also where a symlink names it."""
        given = self.locate(path)
        for _ in range(8):
            if given.is_relative_to(self._origin.cwd) and not given.is_relative_to(self.cwd):
                path = str(self.cwd / given.relative_to(self._origin.cwd))
            given = Workspace.resolve(self, path)
            if given.is_relative_to(self.cwd) or not given.is_relative_to(self._origin.cwd):
                return given
        raise ToolError(f"{escape(path)}: Too many levels of symbolic links.")

    def _in_layer(self, layer: Mount, original: Path) -> Path:
        """What the lane has written there, or else what the user has."""
        if layer.upper:
            own = Path(os.path.realpath(layer.upper / original.relative_to(layer.path)))
            if own.is_relative_to(layer.upper) and own.exists() and not (own.is_dir() and original.is_dir()):
                return own
        return Workspace.resolve(self, str(original))


class ConfinedWorktree(Worktree):
    """Its change is found by comparing the copy with what it was, and lands through the merge queue."""

    workspace: ConfinedWorkspace

    def __init__(
        self,
        origin: Workspace,
        copy: FullCopy,
        queue: MergeQueue,
        patches: Path,
        token: CancelToken,
        remove: Callable[[], None],
    ) -> None:
        workspace = ConfinedWorkspace(origin, copy)

        def close() -> None:
            remove()
            workspace.close()

        super().__init__(origin, workspace, patches, token, close)
        self.sandbox = copy.sandbox
        self._copy = copy
        self._queue = queue
        self._left_commits_in: list[Path] = []

    def _changes(self) -> tuple[list[Change], str]:
        written, commits = self.workspace.written, self._keep_commits()
        try:
            changes, ignored = self._copy.changes(written)
        except (OSError, RecursionError, ToolError) as error:
            self._patch.parent.mkdir(0o700, parents=True, exist_ok=True)
            kept = shutil.move(self._copy.cwd, self._patch.with_suffix(""))
            raise ToolError(
                f"Its change cannot land: {escape(str(error)).removesuffix('.')}. Nothing was applied. "
                f"Its whole copy is kept at {escape(kept)}{commits and f'.{commits}'}"
            ) from None
        changes = [
            Change(each.path, each.base, each.new, written.get(self._copy.twin(each.path), False))
            for each in changes
        ]
        names = listed(list(map(escape, ignored)), 10)
        return changes, commits + (names and f" What Git ignores does not land: {names}.")

    def _keep_commits(self) -> str:
        """Returns what to say of them. The sandbox must still be running."""
        assert self.sandbox is not None
        has_committed, notes = False, ""
        for number, top in enumerate(self._copy.may_have_committed_in(), 1):
            try:
                commits = LaneCommits(
                    self._origin, top, self.sandbox, self._copy.twin(max(top, self._origin.cwd))
                )
                has_committed |= commits.exist()
                if not (tips := commits.left_behind()):
                    continue
                kept = self._save(self._patch.with_suffix(f".{number}.bundle"), commits.bundle(tips))
                notes += f" Those that it left behind are kept, for git fetch, at {escape(kept)}"
            except (OSError, ToolError, CancelledError) as error:
                notes += f" Any commits that it left behind could not be kept: {escape(str(error))}"
            self._left_commits_in.append(top)
        return " Its commits do not land, only the files as it left them." * has_committed + notes

    def _without_its_copy(self, outcome: Outcome) -> Outcome:
        if outcome.check and (check := self._queue.check((), self._token)).status == "failed":
            cause = f"Its check passed only with what does not land. {check.report}"
            return Outcome(f"{cause}\n\nIts answer:\n{outcome.text}", failed=True, cause=cause, check=check)
        return outcome

    def _prepare(self, changes: Sequence[Change], on_check: OnCheck) -> Action:
        self._refuse_what_git_took_away(changes)
        return self._queue.prepare(changes, self._patch.parent, on_check, self._token)

    def _refuse_what_git_took_away(self, changes: Sequence[Change]) -> None:
        """A stash, or a commit on a branch that is then left, takes uncommitted work out of the copy."""
        uncommitted = set()
        for top in self._left_commits_in:
            git = Git(top, self._origin.runner, self._token)
            status = os.fsdecode(git.run("status", "--porcelain", "-z", "--no-renames", "-uall"))
            uncommitted |= {top / line[3:] for line in status.split("\0")[:-1]}
        if names := [self._origin.show(each.path) for each in changes if each.path in uncommitted]:
            raise ToolError(
                "It left a Git stash or a commit behind, which could have taken away the uncommitted "
                f"work in {listed(names, 10)}."
            )
