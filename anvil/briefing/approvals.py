"""What the user has approved: ahead of time with ``allow``, or by answering "always"."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from actors.results import storable
from actors.rules import Rule, plain_words
from anvil.catalog import toolnames
from anvil.catalog.agent import tool_list
from anvil.errors import ConfigError, StoreError

logger = logging.getLogger("anvil")


class AllowList:
    """The ``allow`` setting. Its tool names are looked up at each prompt, since MCP tools come and go."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._names = tool_list("allow", [entry for entry in entries if "(" not in entry])
        self._commands = [_command_rule(entry) for entry in entries if "(" in entry]
        self._reported: set[str] = set()

    def rules(self, tools: Sequence[toolnames.KnownTool]) -> list[Rule]:
        for name in set(toolnames.unknown(tools, self._names)) - self._reported:
            self._reported.add(name)
            advice = "" if name.startswith("mcp__") else f" For a command, write Bash({name}:*)."
            logger.warning("allow: no tool is named %r.%s", name, advice)
        return [*self._commands, *(Rule("tool", name) for name in toolnames.select(tools, self._names))]


def _command_rule(entry: str) -> Rule:
    match = re.fullmatch(r"\s*(?:bash|run_shell_command)\((.+)\)\s*", entry, re.IGNORECASE | re.DOTALL)
    if match is None:
        raise ConfigError(
            f"allow: {entry!r} is no rule. Give a tool's name, or a command as in Bash(pytest:*)."
        )
    command = match[1].strip()
    if command == "*":
        return Rule("tool", "run_shell_command")
    if not command.endswith((":*", " *")):
        return Rule("command", command)
    if not (words := plain_words(command[:-2])):
        raise ConfigError(f"allow: in {entry!r}, only plain words may come before the star.")
    return Rule("prefix", " ".join(words))


class _Saved(msgspec.Struct, frozen=True):
    """The stored form of an approval."""

    workspace: str  # For a person who looks; the name of the folder is what counts.
    rule: Rule


class Remembered:
    """The approvals of one workspace, kept under ``home``, or only in memory without one.

    Each is a file of its own, so processes add and remove them with no lock.
    """

    def __init__(self, workspace: Path, home: Path | None) -> None:
        self.rules: frozenset[Rule] = frozenset()
        self._workspace = workspace
        self._home = home
        self._unsaved: frozenset[Rule] = frozenset()

    def refresh(self) -> None:
        """Pick up what other processes have added or forgotten."""
        self.rules = self._unsaved.union(self._saved().values())

    def add(self, rule: Rule) -> None:
        self.rules |= {rule}
        try:
            saved = self._save(rule)
        except OSError as error:
            logger.warning("The approval of %s lasts only until Anvil exits: %s", rule, error)
            saved = False
        if not saved:
            self._unsaved |= {rule}

    def forget(self, rule: Rule) -> None:
        for path, saved in self._saved().items():
            try:
                if saved == rule:
                    path.unlink(missing_ok=True)
            except OSError as error:
                raise StoreError(f"The approval could not be forgotten: {error}") from None
        self._unsaved -= {rule}
        self.rules -= {rule}

    def _save(self, rule: Rule) -> bool:
        if self._home is None:
            return False
        folder = self._folder(self._home)
        for level in (self._home.parent, self._home, folder):
            level.mkdir(0o700, parents=True, exist_ok=True)
        draft = folder / os.urandom(8).hex()
        draft.touch(0o600)
        draft.write_bytes(msgspec.json.encode(_Saved(storable(str(self._workspace)), rule)))
        draft.rename(draft.with_suffix(".json"))
        return True

    def _saved(self) -> dict[Path, Rule]:
        if self._home is None or not os.path.isdir(self._home):
            return {}
        found = {}
        for path in self._folder(self._home).glob("*.json"):
            try:
                found[path] = msgspec.json.decode(path.read_bytes(), type=_Saved).rule
            except (OSError, ValueError, msgspec.DecodeError) as error:
                logger.warning("%s: this approval is ignored: %s", path, error)
        return found

    def _folder(self, home: Path) -> Path:
        import hashlib

        return home / hashlib.sha256(os.fsencode(self._workspace)).hexdigest()[:32]


class SessionApprovals:
    """All that one session's gate counts as approved."""

    def __init__(self, remembered: Remembered) -> None:
        self.given: Sequence[Rule] = ()
        self._remembered = remembered
        self._edits = False

    @property
    def rules(self) -> list[Rule]:
        return [*self.given, *self.answered]

    @property
    def answered(self) -> list[Rule]:
        """Those that the user can forget, in a stable order."""
        return [*([Rule("edits")] if self._edits else []), *sorted(self._remembered.rules, key=str)]

    def refresh(self, given: Sequence[Rule]) -> None:
        self.given = given
        self._remembered.refresh()

    def remember(self, rule: Rule) -> None:
        if rule.kind == "edits":
            self._edits = True
        else:
            self._remembered.add(rule)

    def forget(self, rule: Rule) -> None:
        if rule.kind == "edits":
            self._edits = False
        else:
            self._remembered.forget(rule)
