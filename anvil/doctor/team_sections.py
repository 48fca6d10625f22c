"""The doctor's sections on rules, hooks, servers, commands and instructions, and on what is ignored."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from anvil.catalog.files import encodable
from anvil.catalog.tool_names import KnownTool
from anvil.config.settings import McpServer
from anvil.listings import list_agents
from anvil.permissions.trust import describe_hook
from anvil.prompts import slash_commands
from anvil.sessions.runtime_services import RuntimeServices
from anvil.sessions.session_instructions import PromptInstructions
from anvil.sessions.session_rules import rules_for
from anvil.sessions.team_trust import team_setup
from anvil.tools.registry import BUILT_IN
from anvil.workspace.workspace import Workspace


class TeamSections:
    """Works out, as a session would, what the files of one directory come to."""

    def __init__(self, runtime: RuntimeServices, cwd: Path) -> None:
        self._runtime = runtime
        self._catalog = runtime.discovery.scan(cwd)
        self._setup = team_setup(runtime, cwd, self._catalog.team_files, self._catalog.commands)
        self._workspace = Workspace(cwd, environ=runtime.environ, private=runtime.dirs.private)
        self._written = [*runtime.rules, *(self._setup.rules if self._setup else ())]
        self._host_tools = runtime.tools().host_names
        # No server is started, so a rule that names one is taken on trust.
        of_servers = [rule.value for rule in self._written if rule.value.startswith("mcp__")]
        tools = [KnownTool(name) for name in (*BUILT_IN, *self._host_tools, *of_servers)]
        self._workspace.rules, self._unknown = rules_for(self._written, tools, self._workspace)
        self._instructions = PromptInstructions(runtime, self._workspace)

    def report(self) -> dict[str, list[Finding]]:
        sections = (self._rules, self._hooks, self._servers, self._commands, self._skills, self._agents)
        found = {each.__name__[1:]: list(each()) for each in sections}
        return found | {"instructions": list(self._instruction_files()), "ignored": list(self._ignored())}

    def _rules(self) -> Iterator[Finding]:
        yield from (Finding(rule.text, rule.origin.name, rule.effect) for rule in self._written)
        for file in (each for each in self._catalog.team_files if each.contents.disables_bypass):
            yield Finding("bypassPermissions", self._short(file.path), "disabled")
        remembered = self._runtime.remembered(self._workspace.root)
        remembered.refresh()
        yield from (Finding(text, "your answer", "allow") for text in sorted(map(str, remembered.rules)))

    def _hooks(self) -> Iterator[Finding]:
        for each in self._setup.hooks if self._setup else ():
            yield Finding(describe_hook(each.hook), self._short(each.path))

    def _servers(self) -> Iterator[Finding]:
        configured = self._runtime.settings.mcp_servers
        yield from (Finding(name, "the config", _address(server)) for name, server in configured.items())
        for name, (server, path) in self._setup.servers.items() if self._setup else ():
            note = "not used, since the config has that name" if name in configured else _address(server)
            yield Finding(name, self._short(path), note)

    def _commands(self) -> Iterator[Finding]:
        for command in slash_commands.usable_files(self._catalog):
            yield Finding(f"/{command.name}", self._short(command.path))

    def _skills(self) -> Iterator[Finding]:
        return (Finding(skill.name, self._short(skill.folder)) for skill in self._catalog.skills)

    def _agents(self) -> Iterator[Finding]:
        for found in self._catalog.agents:
            is_file = found.path and found.source != "bundled"
            yield Finding(found.agent.name, self._short(found.path or "") if is_file else found.source)

    def _instruction_files(self) -> Iterator[Finding]:
        for file in self._instructions.files:
            source = f"imported by {self._short(file.imported_by)}" if file.imported_by else file.path
            yield Finding(file.name, source, f"once {', '.join(file.globs)} is read" if file.globs else "")

    def _ignored(self) -> Iterator[Finding]:
        runtime, setup, catalog = self._runtime, self._setup, self._catalog
        for grant in setup.grants if setup else ():
            for item in () if grant.trusted else grant.items:
                yield Finding(item, self._short(grant.path), "not trusted; see `anvil trust`")
        for problem in (
            *list_agents(catalog, self._host_tools, runtime.settings.model_aliases).diagnostics,
            *((*setup.problems, *setup.switched_off) if setup else ()),
            *catalog.unused,
            *self._unknown,
            *self._instructions.problems,
        ):
            yield Finding(self._short(problem.path), note=problem.message)
        usable = slash_commands.usable_files(catalog)
        for command in (command for command in catalog.commands if command not in usable):
            yield Finding(self._short(command.path), note="a built-in command or a skill has its name")
        for path in self._instructions.passed_over:
            yield Finding(self._short(path), note="the AGENTS.md beside it is read in its place")
        if runtime.settings.no_project_files:
            yield Finding("the project's files", note="--no-project-files is set")
        if not runtime.user_files:
            yield Finding("the user's files", note="user_files is False")
        elif "CLAUDE_CONFIG_DIR" in runtime.environ:
            yield Finding("CLAUDE_CONFIG_DIR", note="the user's files are read from ~/.claude")

    def _short(self, path: str) -> str:
        return encodable(path.removeprefix(f"{self._workspace.root}{os.sep}"))


def _address(server: McpServer) -> str:
    """People paste this report, and a secret can stand in any argument or in all of a URL but its host."""
    from urllib.parse import urlsplit

    try:
        return encodable(server.command or urlsplit(server.url or "").hostname or "")
    except ValueError:
        return ""


class Finding(msgspec.Struct, frozen=True):
    """Something that is in force or is ignored: what it is, where it comes from, and what else to know."""

    name: str
    source: str = ""
    note: str = ""
