"""The login that a client can run for its user in a terminal, and what it is told of that login."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import anvil
from anvil.acp import wire
from anvil.acp.requests import ClientCapabilities

if TYPE_CHECKING:
    from anvil.logins import Logins

METHOD = "login"
_NAME = "Save an API key"


def methods(client: ClientCapabilities) -> list[dict[str, object]]:
    method: dict[str, object] = {
        "type": "terminal",
        "id": METHOD,
        "name": _NAME,
        "description": "Choose a model provider, and paste its key.",
        "args": ["login"],
    }
    if client.runs_logins_the_old_way:  # Such a client must be told the whole command.
        command = {"command": sys.executable, "args": ["-P", "-m", "anvil", "login"], "label": _NAME}
        method["_meta"] = {"terminal-auth": command}
    return [method] if client.runs_logins else []


def refusal(runtime: anvil.Runtime) -> wire.Error | None:
    """The error that makes a client offer the login, for as long as no model can be used."""
    try:
        runtime.default_model()
    except anvil.ConfigError as error:
        return wire.Error(wire.AUTH_REQUIRED, str(error))
    return None


def status(runtime: anvil.Runtime, logins: Logins) -> dict[str, object]:
    """Name the providers that have a key, and say whether the default model can be used."""
    try:
        active = runtime.default_model().partition("::")[0]
    except anvil.ConfigError:
        active = None
    sources = logins.key_sources()
    accounts = [
        {"label": f"{name} API key", "description": source, "active": name == active}
        for name, source in sources.items()
        if name != "responses" or name == active  # It shares the key of openai.
    ]
    state = "unauthenticated" if active is None else "authenticated" if active in sources else "not_required"
    return {"state": state, "accounts": accounts}
