"""A session's modes and config options, as ACP shows and sets them."""

from __future__ import annotations

from typing import cast

import anvil
from anvil.acp import wire

_MODES = [
    wire.Mode("default", "Ask", "Ask before edits and commands"),
    wire.Mode("acceptEdits", "Accept edits", "Edit files freely, and ask before commands"),
    wire.Mode("plan", "Plan", "Change nothing until a plan is approved"),
    wire.Mode("readOnly", "Read only", "Refuse edits and commands"),
    wire.Mode("bypassPermissions", "Bypass permissions", "Run everything without asking"),
]
_UNSET = wire.Choice("default", "Default")


def modes(session: anvil.Session) -> wire.Modes:
    return wire.Modes(session.permission_mode, _MODES)


def config_options(session: anvil.Session) -> list[wire.ConfigOption]:
    permissions = [wire.Choice(mode.id, mode.name, mode.description) for mode in _MODES]
    models = [
        *([] if session.model else [_UNSET]),
        *(wire.Choice(name, name) for name in session.model_choices),
    ]
    options = [
        wire.ConfigOption("permission_mode", "Permissions", "mode", session.permission_mode, permissions),
        wire.ConfigOption("model_selection", "Model", "model", session.model or _UNSET.value, models),
    ]
    if efforts := session.reasoning_efforts:
        current = next((effort for effort in efforts if effort == session.reasoning_effort), _UNSET.value)
        choices = [_UNSET, *(wire.Choice(effort, effort.capitalize()) for effort in efforts)]
        options.append(
            wire.ConfigOption("reasoning_effort", "Reasoning effort", "thought_level", current, choices)
        )
    return options


def set_option(session: anvil.Session, option: str, value: str) -> None:
    match option:
        case "permission_mode":
            session.permission_mode = cast(anvil.PermissionMode, value)  # The setter checks it.
        case "model_selection":
            if value != _UNSET.value:
                session.model = value
        case "reasoning_effort":
            session.reasoning_effort = None if value == _UNSET.value else value
        case _:
            raise anvil.UsageError(f"There is no config option {option!r:.100}.")
