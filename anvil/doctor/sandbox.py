"""Whether the sandbox is on, and whether it could start."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from anvil.core.errors import ConfigError
from anvil.doctor.finding import Finding
from anvil.sessions.runtime_services import RuntimeServices
from anvil.sessions.session_sandbox import open_sandbox
from anvil.workspace.file_names import escape
from anvil.workspace.workspace import Workspace


def sandbox(runtime: RuntimeServices, cwd: Path) -> Iterator[Finding]:
    settings = runtime.settings
    state = "on" if settings.sandbox else "off"
    try:
        tried = open_sandbox(
            runtime, Workspace(cwd, environ=runtime.environ, private=runtime.dirs.private), lambda *_: False
        )
    except ConfigError as error:
        yield Finding(state, note=str(error))
    else:
        yield Finding(
            state, escape(tried.bwrap), "it starts here" + ", with --sandbox" * (not settings.sandbox)
        )
    if settings.sandbox:
        yield from (
            Finding(escape(path), "sandbox_write", "commands may write it") for path in settings.sandbox_write
        )
        yield from (
            Finding(escape(path), "sandbox_hide", "commands may not read it")
            for path in settings.sandbox_hide
        )
    if settings.check:
        yield Finding(settings.check, "check", "work is done only once it passes")
