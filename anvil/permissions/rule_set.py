"""The written rules of a session, ready to be matched. Pure."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from anvil.core.tool import Arguments, Label
from anvil.core.values import Value
from anvil.permissions.command_patterns import CommandPatterns
from anvil.permissions.path_patterns import PathPatterns
from anvil.permissions.rules import fits, fits_host, plain_host

if TYPE_CHECKING:
    from anvil.permissions.written_rules import WrittenRule

_HARD_TO_READ = r"[$`{\\]|\b(?:\w{0,2}sh|eval)\b"


class RuleSet(Value, frozen=True):
    """The rules with one effect. Each match gives the rule as a message names it, or None.

    ``tools`` maps a tool's name to its rule, and ``domains``, ``agents`` and ``skills`` a pattern. For deny,
    ``edits`` includes ``reads``: an edit would show what the file holds.
    """

    tools: Mapping[str, str] = {}
    reads: PathPatterns = PathPatterns()
    edits: PathPatterns = PathPatterns()
    commands: CommandPatterns = CommandPatterns()
    domains: Mapping[str, str] = {}
    agents: Mapping[str, str] = {}
    skills: Mapping[str, str] = {}

    def match_host(self, host: str) -> str | None:
        host = plain_host(host)
        for pattern, rule in self.domains.items():
            if host.endswith(pattern.rpartition("*")[2]) and fits_host(pattern, host):
                return rule
        return None

    def match_url(self, url: str) -> str | None:
        if not (url and self.domains):
            return None
        from urllib.parse import urlsplit

        try:
            url = url.strip()
            return self.match_host(urlsplit(url if "://" in url else f"//{url}").hostname or "")
        except ValueError:
            return None

    def match_agent(self, name: str) -> str | None:
        return _match_name(self.agents, name)

    def match_skill(self, name: str) -> str | None:
        return _match_name(self.skills, name)


class Rules(Value, frozen=True):
    """Deny beats ask, which beats allow. ``written`` are all of them as their authors wrote them."""

    deny: RuleSet = RuleSet()
    ask: RuleSet = RuleSet()
    allow: RuleSet = RuleSet()
    written: Sequence[WrittenRule] = ()

    def may_ask(self, tool: str, label: Label, arguments: Arguments) -> bool:
        """Whether a call that only reads may raise a question, as far as can be told with no I/O."""
        ask = self.ask
        if not self.written:
            return False
        key = {"run_shell_command": "command", "task": "check"}.get(tool)
        if key in arguments and self._may_ask_about(str(arguments[key])):
            return True
        return bool(
            tool in ask.tools
            or ask.reads.match_any(label.locations)
            or ask.match_agent(label.agent or "")
            or (tool == "web_fetch" and ask.match_url(str(arguments.get("url", ""))))
            or (tool == "activate_skill" and ask.match_skill(str(arguments.get("name", ""))))
        )

    def _may_ask_about(self, command: str) -> bool:
        """It errs towards yes, since the parser is not for the session's thread."""
        if self.ask.reads or self.ask.edits or self.ask.commands.are_mentioned_in(command):
            return True
        return bool(self.ask.commands or self.deny.commands) and bool(re.search(_HARD_TO_READ, command))


NO_RULES = Rules()


def _match_name(patterns: Mapping[str, str], name: str) -> str | None:
    """A plugin's ``kit:review`` and plain ``review`` may be the same agent, so either fits the other."""
    bare = name.casefold().rpartition(":")[2]
    for pattern, rule in patterns.items() if name else ():
        if pattern.rpartition(":")[2] == bare or fits(pattern.split("*"), name.casefold()):
            return rule
    return None
