"""The commits and stashes that a lane made, which go with its copy unless they are taken out."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.lanes.worktrees.full_copy import MAX_CHANGE_BYTES
from anvil.processes.shell import shell_argv
from anvil.sandbox.sandbox import Sandbox
from anvil.workspace.git import Git
from anvil.workspace.workspace import Workspace

TIMEOUT_SECS = 20

_LIST = "git rev-list --ignore-missing --all --reflog --parents --stdin"
_BUNDLE = (  # In a subfolder, Git would take - for the name of a file.
    "file=$(mktemp) && git -c pack.compression=1 -c pack.window=0 "
    'bundle create -q "$file" --ignore-missing --stdin && cat "$file"'
)


class LaneCommits:
    """Those in the repository at ``top``. Its methods raise ``ToolError``.

    The lane could write its ``.git``, so the Git that reads it runs in its sandbox, in the folder ``twin``.
    """

    def __init__(self, origin: Workspace, top: Path, sandbox: Sandbox, twin: Path) -> None:
        self._origin, self._sandbox, self._twin = origin, sandbox, twin
        self._token = CancelToken()  # A cancel must not lose them.
        users = Git(top, origin.runner, self._token).run("rev-list", "--all", "--reflog", "--no-walk")
        self._not_the_users = [f"^{commit}" for commit in users.decode().split()]

    def exist(self) -> bool:
        return bool(self._run(_LIST, self._not_the_users))

    def left_behind(self) -> list[str]:
        """The last commit of each line of work that does not lead to what is checked out."""
        rows = [
            row.split() for row in self._run(_LIST, ["^HEAD", *self._not_the_users]).decode().splitlines()
        ]
        parents = {parent for row in rows for parent in row[1:]}
        return [row[0] for row in rows if row[0] not in parents]

    def bundle(self, tips: list[str]) -> bytes:
        """With a branch for each tip, and all that the user's repository lacks."""
        branches = {f"refs/heads/lane-{tip[:12]}": tip for tip in tips}
        self._run("git update-ref --stdin", (f"update {name} {tip}" for name, tip in branches.items()))
        return self._run(_BUNDLE, [*branches, *self._not_the_users])

    def _run(self, command: str, lines: Iterable[str]) -> bytes:
        with self._sandbox.command(self._token) as confined:
            done = self._origin.runner.run(
                shell_argv(command, self._origin.environ),
                cwd=self._twin,
                token=self._token,
                timeout=TIMEOUT_SECS,
                stdin="".join(f"{line}\n" for line in lines).encode(),
                keep=MAX_CHANGE_BYTES,
                start=confined.start,
            )
        if done.code != 0 or done.size > MAX_CHANGE_BYTES:
            raise ToolError(done.last_error_line or "they are too many or too large")
        return done.stdout
