"""Gives a session its sandbox, once one is known to start here."""

from __future__ import annotations

from anvil.core.errors import ConfigError, ToolError
from anvil.core.tool import Confirm
from anvil.sandbox.sandbox import SessionSandbox
from anvil.sessions.runtime_services import RuntimeServices
from anvil.workspace.workspace import Workspace


def open_sandbox(runtime: RuntimeServices, workspace: Workspace, confirm: Confirm) -> SessionSandbox:
    """Raises ``ConfigError``, so that no model is paid before its first command fails."""
    scratch = runtime.scratch().folder
    try:
        sandbox = SessionSandbox(workspace, runtime.settings, scratch, runtime.dirs.data, confirm)
        sandbox.prove()
    except ToolError as error:
        raise ConfigError(str(error)) from None
    return sandbox
