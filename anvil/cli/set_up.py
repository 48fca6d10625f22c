"""The commands that inspect and change the user's set-up: doctor, trust, login, logout and mcp."""

from __future__ import annotations

import getpass
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import msgspec

import anvil
from anvil.cli.launch import launch_as, settings_of
from anvil.cli.question import ask
from anvil.cli.terminal import complain, json_line, one_line
from anvil.doctor import Inspector
from anvil.logins import Logins
from anvil.permissions.trust import Grant

MAX_KEY_BYTES = 16_384


def give_trust(flags: Mapping[str, Any]) -> int:
    runtime, settings = launch_as(Inspector, {**flags, "trust": False})
    cwd = settings.cwd or "."
    with runtime:
        if flags.get("forget"):
            forgotten = [f"No longer trusted: {_visible(path)}" for path in runtime.forget_trust(cwd)]
            print("\n".join(forgotten) or "Nothing was trusted here.")
            return 0
        grants = runtime.list_grants(cwd)
        new = [grant for grant in grants if not grant.trusted]
        _print_grants("Trusted already:", [grant for grant in grants if grant.trusted])
        _print_grants("Not yet trusted:", new)
        if not new:
            print("Nothing more needs trust here." if grants else "Nothing here needs trust.")
            return 0
        if not (flags.get("yes") or _agrees()):
            complain("Nothing was trusted." + ("" if sys.stdin.isatty() else " To agree unasked, add --yes."))
            return 1
        runtime.trust(new)
    print("Trusted, until one of these changes. `anvil trust --forget` withdraws it.")
    return 0


def _agrees() -> bool:
    question = "Trust these? Hooks and servers run as you, with no sandbox. [y/N]"
    if sys.stdin.isatty():
        answers = {"y": True, "yes": True, "n": False, "no": False, "": False}
        return bool(ask("", f"{question} ", lambda line: answers.get(line.lower())))
    print(question, file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline(100).strip().lower() in (b"y", b"yes")


def _print_grants(title: str, grants: Sequence[Grant]) -> None:
    if grants:
        print(title)
    for grant in grants:
        print(f"  {_visible(grant.path)}", *map(_visible, grant.items), sep="\n    ", flush=True)


def _visible(text: str) -> str:
    """Spell out line breaks and long blanks, so that no item can pose as another or hide one."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return re.sub(" {40,}", lambda blanks: f" [{len(blanks[0])} spaces] ", shown)


def show_findings(flags: Mapping[str, Any]) -> int:
    runtime, settings = launch_as(Inspector, flags)
    with runtime:
        report = runtime.examine(settings.cwd or ".")
    if flags.get("json"):
        print(msgspec.json.format(json_line(report)))
        return 0
    for title, findings in report.items():
        print(title.replace("_", " ").capitalize() + ("" if findings else ": none"))
        for each in findings:
            source, note = f" ({each.source})" if each.source else "", f": {each.note}" if each.note else ""
            print(f"  {one_line(each.name + source + note)}")
    return 0


def login(flags: Mapping[str, Any]) -> int:
    logins = Logins(settings_of(flags))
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
    """Let the user choose a provider, since an editor runs ``anvil login`` without one."""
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
