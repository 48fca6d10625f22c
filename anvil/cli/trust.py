"""``anvil doctor`` and ``anvil trust``, which inspect a project's set-up."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from anvil.cli.launch import launch_as
from anvil.cli.question import confirm
from anvil.cli.terminal import complain, one_line
from anvil.doctor import Inspector
from anvil.permissions.trust import Grant

_QUESTION = "Trust these? Hooks and servers run as you, with no sandbox."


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
        print(_listed("Trusted already:", [grant for grant in grants if grant.trusted]), end="")
        print(_listed("Not yet trusted:", new), end="", flush=True)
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
    if sys.stdin.isatty():
        return confirm("", _QUESTION)
    print(f"{_QUESTION} [y/N]", file=sys.stderr, flush=True)
    return sys.stdin.buffer.readline(100).strip().lower() in (b"y", b"yes")


def _listed(title: str, grants: Sequence[Grant]) -> str:
    lines = [title] if grants else []
    for grant in grants:
        lines += [f"  {_visible(grant.path)}", *(f"    {_visible(item)}" for item in grant.items)]
    return "".join(f"{line}\n" for line in lines)


def _visible(text: str) -> str:
    """Line breaks and long blanks are spelt out, so that no item can pose as another or hide one."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return re.sub(" {40,}", lambda blanks: f" [{len(blanks[0])} spaces] ", shown)


def show_findings(flags: Mapping[str, Any]) -> int:
    runtime, settings = launch_as(Inspector, flags)
    with runtime:
        report = runtime.examine(settings.cwd or ".")
    if flags.get("json"):
        print(msgspec.json.format(msgspec.json.encode(report).decode()))
        return 0
    for title, findings in report.items():
        print(title.replace("_", " ").capitalize() + ("" if findings else ": none"))
        for each in findings:
            source, note = f" ({each.source})" if each.source else "", f": {each.note}" if each.note else ""
            print(f"  {one_line(each.name + source + note)}")
    return 0
