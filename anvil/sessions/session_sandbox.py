"""Gives a session its sandbox, once one is known to start here."""

from __future__ import annotations

import os

from msgspec.structs import replace

from anvil.core.errors import ConfigError, ToolError
from anvil.core.tool import Confirm
from anvil.sandbox.bans import secret_places
from anvil.sandbox.sandbox import SessionSandbox
from anvil.sessions.runtime_services import RuntimeServices
from anvil.workspace.workspace import Workspace


def open_sandbox(runtime: RuntimeServices, workspace: Workspace, confirm: Confirm) -> SessionSandbox:
    """Raises ``ConfigError``, so that no model is paid before its first command fails."""
    scratch = runtime.scratch().folder
    # A session with a HOME of its own must not uncover the secrets in the host's.
    moved = set(secret_places(runtime.environ)) - set(secret_places(workspace.environ))
    hidden = (*runtime.settings.sandbox_hide, *sorted(filter(os.path.exists, map(str, moved))))
    settings = replace(runtime.settings, sandbox_hide=hidden)
    try:
        return SessionSandbox(workspace, settings, scratch, runtime.dirs.data, confirm)
    except ToolError as error:
        raise ConfigError(str(error)) from None
