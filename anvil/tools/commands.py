"""Runs a shell command whose output a model will read, in the sandbox if there is one."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from anvil.core.cancel_token import CancelToken
from anvil.core.values import Value
from anvil.processes.group import ProcessGroup
from anvil.processes.shell import UNATTENDED, shell_argv
from anvil.tools.command_output import CommandOutput
from anvil.workspace.workspace import Workspace

if TYPE_CHECKING:
    from anvil.sandbox.sandbox import Sandbox


class Shell(Value, frozen=True):
    """Where commands run. In a ``sandbox``, the writes of a ``read_only`` one are thrown away."""

    workspace: Workspace
    sandbox: Sandbox | None = None
    read_only: bool = False

    def run(
        self,
        command: str,
        folder: Path,
        seconds: float,
        printed: CommandOutput,
        token: CancelToken,
        *,
        may_linger: bool = False,
    ) -> tuple[int | None, list[str]]:
        """Returns the exit code, which is None after a timeout, and what the sandbox has to say."""
        environ = self.workspace.environ
        place = self.sandbox.command(token, read_only=self.read_only) if self.sandbox else None
        with place or contextlib.nullcontext() as confinement:
            done = self.workspace.runner.run(
                shell_argv(command, environ),
                cwd=folder,
                token=token,
                timeout=seconds,
                env={**environ, **UNATTENDED},
                sink=printed.feed,
                merge_stderr=True,
                may_linger=may_linger and not self.read_only,
                start=confinement.start if confinement else ProcessGroup,
            )
        if confinement and confinement.may_have_read_secrets:
            printed.withhold()
        return done.code, confinement.notes if confinement else []
