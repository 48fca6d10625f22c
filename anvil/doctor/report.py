"""The sections of the doctor's report. To add one, write a function and list it in ``SECTIONS``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from anvil.core.cancel_token import CancelSource
from anvil.core.errors import AnvilError, ConfigError
from anvil.doctor.team_sections import Finding, TeamSections
from anvil.file_names import escape
from anvil.sessions.runtime_services import RuntimeServices
from anvil.sessions.session_sandbox import open_sandbox
from anvil.workspace.workspace import Workspace

_WITHOUT_OVERLAYS = (
    "there are no overlays, which need bubblewrap 0.11 and Linux "
    "5.11. So read-only commands write only /tmp, "
    "lanes cannot write ignored folders, and package caches start empty or are read-only"
)

Section = Callable[[RuntimeServices, Path], Iterable[Finding]]


def examine(runtime: RuntimeServices, cwd: Path) -> dict[str, list[Finding]]:
    """It runs no hook and starts no server. A section that fails says why, and the others go on."""
    report = {}
    for title, section in SECTIONS.items():
        try:
            report[title] = list(section(runtime, cwd))
        except AnvilError as error:
            report[title] = [Finding("none", note=str(error))]
    return report | TeamSections(runtime, cwd).report()


def _model(runtime: RuntimeServices, cwd: Path) -> Iterator[Finding]:
    if runtime.model_source:
        yield Finding(runtime.model_source.name, "an argument")
    elif runtime.settings.model:
        source = "ANVIL_MODEL" if runtime.environ.get("ANVIL_MODEL", "").strip() else "the config"
        source = "--model" if "model" in runtime.arguments else source
        yield Finding(runtime.qualify(runtime.settings.model), source)
    elif default := runtime.providers.default():
        yield Finding(
            default, note="no model is set, and this is the default of the first provider with a key"
        )
    else:
        found = runtime.providers.choose(CancelSource().token)
        yield Finding(found, note="no model is set and no provider has a key, and this one was found here")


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
        tried.close()
        yield Finding(
            state, escape(tried.bwrap.path), "it starts here" + ", with --sandbox" * (not settings.sandbox)
        )
        if not tried.bwrap.has_overlays:
            yield Finding("reduced", note=_WITHOUT_OVERLAYS)
    if settings.sandbox:
        yield from (Finding(host, "sandbox_host", "commands may reach it") for host in settings.sandbox_host)
        yield from (Finding(str(port), "sandbox_port", "it is published") for port in settings.sandbox_port)
        yield from (
            Finding(escape(path), "sandbox_write", "commands may write it") for path in settings.sandbox_write
        )
        yield from (
            Finding(escape(path), "sandbox_hide", "commands may not read it")
            for path in settings.sandbox_hide
        )
    if settings.check:
        yield Finding(settings.check, "check", "work is done only once it passes")


SECTIONS: dict[str, Section] = {
    "model": _model,
    "sandbox": sandbox,
}
