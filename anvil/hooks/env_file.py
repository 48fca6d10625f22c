"""``CLAUDE_ENV_FILE``, through which a ``SessionStart`` hook sets the variables of later commands."""

from __future__ import annotations

import contextlib
import os
import shlex
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.redaction import secrets_in
from anvil.processes.shell import shell_argv
from anvil.workspace.workspace import Workspace

TIMEOUT_SECS = 30
_THE_SHELLS_OWN = ("_", "PWD", "OLDPWD", "SHLVL")


@contextlib.contextmanager
def env_file(workspace: Workspace, token: CancelToken, tell_user: Callable[[str], object]) -> Iterator[str]:
    """Yield an empty file for one hook. What it holds afterwards is run once, and its variables are kept."""
    with tempfile.TemporaryDirectory(prefix="anvil-env-") as folder:
        (file := Path(folder, "env.sh")).touch()
        yield str(file)
        try:
            if lines := file.read_text("utf-8-sig", "surrogateescape"):  # This also drops the CR of CRLF.
                file.write_text(lines, "utf-8", "surrogateescape")
                _apply(file, workspace, token)
        except (OSError, ToolError) as error:
            tell_user(workspace.redact(f"A hook's CLAUDE_ENV_FILE was not applied: {error}"))


def _apply(file: Path, workspace: Workspace, token: CancelToken) -> None:
    name, before = shlex.quote(str(file)), workspace.command_environ
    script = f'"$0" -n {name} || exit; set -a; . {name} >&2; /usr/bin/env -0'
    argv = shell_argv(script, workspace.environ)
    done = workspace.runner.run(
        argv, cwd=workspace.cwd, token=token, timeout=TIMEOUT_SECS, env=before, keep=None
    )
    if done.code != 0 or not done.stdout:
        raise ToolError(done.last_error_line or "it did not run to its end.")
    after = dict(entry.partition("=")[::2] for entry in os.fsdecode(done.stdout).split("\0")[:-1])
    workspace.redact.learn(secrets_in(after))
    workspace.command_environ = {key: value for key, value in after.items() if key not in _THE_SHELLS_OWN}
