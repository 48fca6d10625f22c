"""Keeps the commits that a lane made on branches which it then left, since no file of its copy holds them."""

from __future__ import annotations

from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.lanes.worktrees.full_copy import MAX_CHANGE_BYTES
from anvil.processes.shell import shell_argv
from anvil.sandbox.sandbox import Sandbox
from anvil.workspace.git import Git
from anvil.workspace.workspace import Workspace

TIMEOUT_SECS = 20

_AS_PATCHES = (
    "git log --branches --ignore-missing --stdin --reverse --topo-order --no-merges --format=email --patch "
    "--binary --no-color --no-ext-diff --no-textconv --no-relative --src-prefix=a/ --dst-prefix=b/"
)


def left_on_branches(origin: Workspace, top: Path, sandbox: Sandbox, twin: Path) -> bytes:
    """Those of the repository at ``top``, for ``git am``. Raises ``ToolError``.

    The lane could write its ``.git``, so the Git that reads it runs in its sandbox, in the folder ``twin``.
    """
    token = CancelToken()  # A cancel must not lose them.
    known = Git(top, origin.runner, token).run("rev-parse", "--all").split()
    stdin = b"".join(b"^%b\n" % commit for commit in (b"HEAD", *known))
    with sandbox.command(token, read_only=True) as confined:
        done = origin.runner.run(
            shell_argv(_AS_PATCHES, origin.environ),
            cwd=twin,
            token=token,
            timeout=TIMEOUT_SECS,
            stdin=stdin,
            keep=MAX_CHANGE_BYTES,
            start=confined.start,
        )
    if done.code != 0 or done.size > MAX_CHANGE_BYTES:
        raise ToolError(done.last_error_line or "they are too many or too large")
    return done.stdout
