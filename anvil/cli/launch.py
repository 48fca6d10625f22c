"""Turns flags into a runtime, and into a new or a stored session."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import anvil
from anvil.config.app_dirs import AppDirs
from anvil.config.settings import RUNTIME_OPTIONS, Settings, load_settings

MAX_MATCHES = 20
R = TypeVar("R", bound=anvil.Runtime)


def launch(flags: Mapping[str, Any]) -> tuple[anvil.Runtime, Settings]:
    return launch_as(anvil.Runtime, flags)


def launch_as(kind: type[R], flags: Mapping[str, Any]) -> tuple[R, Settings]:
    """Return a runtime of this kind, and the settings, of which some are for the command line itself."""
    settings = settings_of(flags)
    options = {name: value for name, value in flags.items() if name in RUNTIME_OPTIONS}
    return kind(store=not settings.no_store, **options), settings


def settings_of(flags: Mapping[str, Any]) -> Settings:
    given = {name: value for name, value in flags.items() if name in Settings.__struct_fields__}
    return load_settings(given, os.environ, AppDirs.find(os.environ).config_file)


def open_session(
    runtime: anvil.Runtime, flags: Mapping[str, Any], settings: Settings, **options: Any
) -> anvil.Session:
    options |= {"model": flags.get("model"), "reasoning_effort": flags.get("reasoning_effort")}
    if stored := _stored_id(runtime, flags, settings):
        mode = settings.permission_mode if "permission_mode" in flags else None  # It beats a stored one.
        reopen = runtime.fork_session if "fork" in flags else runtime.load_session
        return reopen(stored, flags.get("cwd"), permission_mode=mode, **options)
    return runtime.new_session(settings.cwd or ".", **options)


def whole_id(runtime: anvil.Runtime, given: str) -> str:
    """Complete the start of a session's id. A whole id, or an unknown one, is returned as it is."""
    if not given:
        raise anvil.UsageError("The session's id is empty.")
    sessions = runtime.list_sessions()
    matches = [info for info in sessions if info.id == given] or [
        info for info in sessions if info.id.casefold().startswith(given.casefold())
    ]
    if len(matches) > 1:
        named = [f"{info.id} ({info.title or 'no prompt'})" for info in matches[:MAX_MATCHES]]
        more = f", and {len(matches) - MAX_MATCHES:,} more" if len(matches) > MAX_MATCHES else ""
        raise anvil.UsageError(f"{len(matches):,} sessions start with {given!r}: {', '.join(named)}{more}.")
    return matches[0].id if matches else given


def _stored_id(runtime: anvil.Runtime, flags: Mapping[str, Any], settings: Settings) -> str | None:
    if "continue" not in flags:
        return whole_id(runtime, flags["resume"]) if flags.get("resume") is not None else None
    if "resume" in flags:
        raise anvil.UsageError("Give --continue or --resume, not both.")
    if settings.no_store:
        raise anvil.UsageError("--continue needs stored sessions. Leave out --no-store.")
    cwd = Path(settings.cwd or ".").resolve()
    if not (sessions := runtime.list_sessions(cwd)):
        raise anvil.UnknownSessionError(f"No session of {cwd} is stored, so there is none to continue.")
    return next((info for info in sessions if info.title), sessions[0]).id  # Editors leave empty ones.
