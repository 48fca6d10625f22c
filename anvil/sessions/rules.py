"""Parses the permission rules of flags and the config, and compiles rules for a workspace and its tools."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from anvil.arguments import from_an_argument
from anvil.catalog.files import Diagnostic
from anvil.catalog.tool_names import KnownTool
from anvil.config.settings import Settings
from anvil.core.errors import ConfigError
from anvil.core.tool import RULE_EFFECTS
from anvil.permissions.rules import NO_RULES, Rules
from anvil.workspace.workspace import Workspace

if TYPE_CHECKING:
    from anvil.permissions.rules import WrittenRule


def configured_rules(settings: Settings, arguments: Mapping[str, Any]) -> list[WrittenRule]:
    """The settings ``deny``, ``ask`` and ``allow``. One that is no rule is an error."""
    rules: list[WrittenRule] = []
    for effect in RULE_EFFECTS:
        for entry in getattr(settings, effect):
            from anvil.permissions.rules import Origin
            from anvil.permissions.written_rules import parse_rules

            is_argument = entry in arguments.get(effect, ())
            origin = Origin(f"--{effect}" if is_argument else "the config")
            with from_an_argument(is_argument):
                try:
                    rules += parse_rules(effect, entry, origin)
                except ValueError as error:
                    raise ConfigError(f"{effect}: {error}.") from None
    return rules


def rules_for(
    written: Sequence[WrittenRule],
    tools: Sequence[KnownTool],
    workspace: Workspace,
    environ: Mapping[str, str] | None = None,
) -> tuple[Rules, list[Diagnostic]]:
    """``environ`` says where ``~`` is, so that a session with a ``HOME`` of its own moves no rule."""
    if not written:
        return NO_RULES, []
    from anvil.permissions.written_rules import Places, compile_rules, unknown_tools

    others = tuple(str(folder) for folder in (workspace.root, *workspace.additional))
    places = Places(str(workspace.cwd), (environ or workspace.environ).get("HOME", "/nonexistent"), others)
    return compile_rules(written, tools, places), list(map(_no_such_tool, unknown_tools(written, tools)))


def _no_such_tool(rule: WrittenRule) -> Diagnostic:
    is_a_program = rule.value.islower() and not rule.value.startswith("mcp__")
    advice = f" For a command, write Bash({rule.value}:*)." if is_a_program else ""
    return Diagnostic(rule.origin.name, f"{rule.effect}: no tool is named {rule.value!r}.{advice}")
