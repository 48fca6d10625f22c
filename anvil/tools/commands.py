"""Runs a shell command whose output a model will read, in the sandbox if there is one."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from anvil.core.cancel_token import CancelToken
from anvil.core.values import Value
from anvil.processes.child import Sink
from anvil.processes.group import ProcessGroup
from anvil.processes.runner import Finished, Follower
from anvil.processes.shell import UNATTENDED, shell_argv
from anvil.tools.command_output import CommandOutput
from anvil.workspace.workspace import Workspace

if TYPE_CHECKING:
    from anvil.sandbox.sandbox import Confinement, Sandbox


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
    ) -> tuple[int | None, list[str]]:
        """Returns the exit code, which is None after a timeout, and what the sandbox has to say."""
        with self.place(token) as confinement:
            done = self.execute(command, folder, seconds, printed.feed, token, confinement)
        if confinement and confinement.may_have_read_secrets:
            printed.withhold()
        return done.code, confinement.notes if confinement else []

    def place(self, token: CancelToken) -> contextlib.AbstractContextManager[Confinement | None]:
        sandbox = self.sandbox
        return sandbox.command(token, read_only=self.read_only) if sandbox else contextlib.nullcontext()

    def execute(
        self,
        command: str,
        folder: Path,
        seconds: float,
        sink: Sink,
        token: CancelToken,
        confinement: Confinement | None,
        follower: Follower | None = None,
    ) -> Finished:
        return self.workspace.runner.run(
            shell_argv(command, self.workspace.environ),
            cwd=folder,
            token=token,
            timeout=seconds,
            env={**self.workspace.command_environ, **UNATTENDED},
            sink=sink,
            merge_stderr=True,
            follower=follower,
            start=confinement.start if confinement else ProcessGroup,
        )
