"""``anvil login`` and ``logout``, for a provider's key, and ``anvil mcp login`` and ``logout``."""

from __future__ import annotations

import getpass
import sys
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import anvil
from anvil.cli.launch import launch_as, settings_of
from anvil.cli.terminal import one_line
from anvil.doctor import Inspector
from anvil.logins import Logins

MAX_KEY_BYTES = 16_384


def login(flags: Mapping[str, Any]) -> int:
    settings = settings_of(flags)
    logins = Logins(settings)
    try:
        provider = logins.provider(flags.get("provider") or _ask_provider(list(logins.providers())))
        logins.save_key(provider, _read_key(provider.name))
    except EOFError:
        raise anvil.UsageError("The login was abandoned, and nothing was saved.") from None
    print(f"Saved the key for {provider.name}.")
    if provider.key:
        print(f"{provider.key_variable} is set, and wins over it.")
    return 0


def logout(flags: Mapping[str, Any]) -> int:
    logins = Logins(settings_of(flags))
    provider = logins.provider(flags["provider"])
    print(f"{'Removed the' if logins.remove_key(provider) else 'There is no'} saved key for {provider.name}.")
    if provider.key:
        print(f"{provider.key_variable} is still set.")
    return 0


def mcp(flags: Mapping[str, Any]) -> int:
    action, name = flags["login|logout"], flags["name"]
    if action not in ("login", "logout"):
        raise anvil.UsageError("Write `anvil mcp login NAME` or `anvil mcp logout NAME`.")
    runtime, settings = launch_as(Inspector, flags)
    with runtime:
        logins = Logins(settings, runtime.trusted_servers(settings.cwd or "."))
    host = urlsplit(logins.server(name).url or "").hostname
    if action == "login":
        print(one_line(f"Logging in to the MCP server at {host}."), flush=True)
        logins.log_in(name)
        print("Logged in.")
    else:
        print("Logged out." if logins.log_out(name) else "There is no saved login.")
    return 0


def _ask_provider(names: list[str]) -> str:
    """An editor runs ``anvil login`` with no provider."""
    if not sys.stdin.isatty():
        raise anvil.UsageError(f"Name a provider: anvil login {'|'.join(names)}")
    by_number = {str(number): name for number, name in enumerate(names, 1)}
    print(*(f"{number:>2}. {name}" for number, name in by_number.items()), sep="\n")
    answer = input("Provider: ").strip()
    return by_number.get(answer, answer)


def _read_key(provider: str) -> str:
    if sys.stdin.isatty():
        return getpass.getpass(f"API key for {provider} (not shown): ").strip()
    if len(data := sys.stdin.buffer.read(MAX_KEY_BYTES + 1)) > MAX_KEY_BYTES:
        raise anvil.UsageError(f"That is no key: it is longer than {MAX_KEY_BYTES:,} bytes.")
    return data.decode("utf-8-sig", "replace").strip()
