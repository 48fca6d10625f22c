"""The syntax of a rule, as in ``Read(.env)``, for flags, the config and Claude Code's settings. Pure."""

from __future__ import annotations

import re
from typing import Literal

from anvil.catalog import tool_names
from anvil.catalog.agent import tool_list
from anvil.core.errors import ToolError
from anvil.core.globs import alternatives
from anvil.core.tool import RuleEffect
from anvil.core.values import Value
from anvil.permissions.rules import plain_host
from anvil.permissions.shell_words import plain_words

MAX_RULE_LENGTH = 10_000

Kind = Literal["tool", "read", "edit", "command", "domain", "agent", "skill"]

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("read_file", "grep_search", "glob", "list_directory"), "read"),
    **dict.fromkeys(("edit", "write_file"), "edit"),
    "run_shell_command": "command",
    "web_fetch": "domain",
    "task": "agent",
    "activate_skill": "skill",
}


class Origin(Value, frozen=True):
    """Where rules were written. ``name`` is for people.

    In a settings file, ``/path`` starts from ``top``, and ``path`` from ``folder``. Where one is empty, the
    session's directory stands in. Only a settings file has a ``top``.
    """

    name: str
    top: str = ""
    folder: str = ""


class WrittenRule(Value, frozen=True):
    """One rule. ``value`` is a tool's name for the kind ``tool``, and else what stood in the parentheses."""

    effect: RuleEffect
    text: str
    origin: Origin
    kind: Kind
    value: str

    @property
    def widens(self) -> bool:
        """Whether it could approve anything. What only reads runs unasked as it is."""
        if self.kind != "tool":
            return self.effect == "allow" and self.kind in ("edit", "command")
        tools = set(tool_names.expand(self.value))
        return self.effect == "allow" and (
            not tools or bool(tools & {"edit", "write_file", "run_shell_command"})
        )

    def __str__(self) -> str:
        return f"{self.text} ({self.origin.name})"


def parse_rules(effect: RuleEffect, entry: str, origin: Origin) -> list[WrittenRule]:
    """The rules of one entry, which may be a comma list. Raises ``ValueError`` with the cause."""
    if len(entry) > MAX_RULE_LENGTH:
        raise ValueError(f"{entry[:60]!r}… is longer than {MAX_RULE_LENGTH} characters")
    is_one = re.fullmatch(r"\s*[\w*-]+\s*\(.*\)\s*", entry, re.DOTALL) and not re.search(
        r"\)[,\s]+[A-Z]\w+\(", entry
    )
    texts = [entry.strip()] if is_one else tool_list(effect, entry)
    return [WrittenRule(effect, text, origin, *_meaning(effect, text)) for text in texts]


def command_and_end(value: str) -> tuple[str, bool]:
    """The command of a rule, and whether any arguments may follow it."""
    return (value[:-2].strip(), True) if value.endswith((":*", " *")) else (value, False)


def _meaning(effect: RuleEffect, text: str) -> tuple[Kind, str]:
    name, parenthesis, value = (piece.strip() for piece in text.partition("("))
    if not parenthesis and name.casefold().startswith("mcp__"):  # A server may have any name.
        return "tool", name
    if not re.fullmatch(r"[\w*. -]+", name) or (parenthesis and not value.endswith(")")):
        raise ValueError(f"{text!r} is no rule. Give a tool's name, or a rule as in Bash(pytest:*)")
    value = value[:-1].strip()
    if not parenthesis or value == "*":
        return "tool", name
    kind = _KINDS.get(next(iter(tool_names.expand(name)), ""))
    if kind is None:
        raise ValueError(f"in {text!r}, {name} takes nothing in parentheses")
    if not value:
        raise ValueError(f"{text!r} has nothing in its parentheses")
    if kind == "command":
        value = value.replace("\xa0", " ")  # As pasted from a web page.
        command, is_open = command_and_end(value)
        if not command or (effect == "allow" and is_open and not plain_words(command)):
            raise ValueError(f"in {text!r}, only plain words may come before the star")
    elif kind == "domain":
        if not (host := re.fullmatch(r"(?i)domain\s*:\s*([^\s/:@]+|\[[\da-f:.]+\])", value)):
            raise ValueError(f"{text!r} names no host. Write it as in WebFetch(domain:example.com)")
        value = plain_host(host[1])
    elif kind in ("read", "edit"):
        _check_path(text, value)
    elif kind == "agent" and re.match(r"(?:model|isolation|permission_mode|run_in_background):", value):
        raise ValueError(f"{text!r} tests an argument, which rules cannot do")
    return kind, value


def _check_path(text: str, path: str) -> None:
    if path.startswith("!") or "\0" in path:
        raise ValueError(f"{text!r} is no path: a rule cannot make an exception to another")
    try:
        alternatives(f"**/{path}/**")
    except ToolError as error:
        raise ValueError(f"{text[:60]!r}: {error}".rstrip(".")) from None
