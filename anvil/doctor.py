"""What ``anvil doctor``, ``anvil trust`` and ``anvil mcp`` ask of a runtime. None of it is public."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from anvil.arguments import checked_directory
from anvil.catalog.files import encodable
from anvil.catalog.tool_names import KnownTool
from anvil.config.app_dirs import git_root
from anvil.config.settings import McpServer, StrPath
from anvil.core.cancel_token import CancelSource
from anvil.core.errors import AnvilError, ConfigError
from anvil.file_names import escape
from anvil.listings import list_agents
from anvil.permissions.trust import Grant, describe_hook
from anvil.prompts.slash_commands import usable_files
from anvil.runtime import Runtime
from anvil.sessions.runtime_services import RuntimeServices
from anvil.sessions.team import PromptInstructions, rules_for
from anvil.tools.registry import BUILT_IN
from anvil.workspace.workspace import Workspace

_WITHOUT_OVERLAYS = (
    "there are no overlays, which need bubblewrap 0.11 and Linux 5.11. So read-only commands write only "
    "/tmp, lanes cannot write ignored folders, and package caches start empty or are read-only"
)


class Finding(msgspec.Struct, frozen=True):
    """Something that is in force or is ignored: what it is, where it comes from, and what else to know."""

    name: str
    source: str = ""
    note: str = ""


class Inspector(Runtime):
    """A runtime that also tells what a session in some directory would use, and keeps the user's trust."""

    def examine(self, cwd: StrPath) -> dict[str, list[Finding]]:
        """Return, by section, all that a session here would use or ignore. No hook or server is started."""
        return Report(self._services, checked_directory(cwd)).sections()

    def list_grants(self, cwd: StrPath) -> list[Grant]:
        """What Claude Code's files would allow or run in this directory, and whether each is trusted."""
        catalog = self._services.scan(folder := checked_directory(cwd))
        setup = self._services.team_setup(folder, catalog.team_files, catalog.commands)
        self._services.report(setup.problems)
        return setup.grants

    def trusted_servers(self, cwd: StrPath) -> dict[str, McpServer]:
        """The servers that ``.mcp.json`` files would give a session in this directory."""
        folder = checked_directory(cwd)
        return self._services.trusted_servers(folder, self._services.discovery.team_files(folder))

    def trust(self, grants: Sequence[Grant]) -> None:
        """Trust those files from now on, for as long as they hold what was listed."""
        for grant in grants:
            self._services.trust_store().add(grant.path, grant.digest)

    def forget_trust(self, cwd: StrPath) -> list[str]:
        """Withdraw the trust in every file that applies in this directory. Returns their paths.

        That includes a file of the project that is gone, since it could come back.
        """
        here = checked_directory(cwd)
        catalog, root = self._services.discovery.scan(here), git_root(here) or here
        paths = {file.path for file in catalog.team_files} | {file.path for file in catalog.commands}
        folders = [folder for folder in (here, *here.parents) if folder.is_relative_to(root)]
        starts = tuple(f"{each}/{name}" for each in folders for name in (".claude/", ".agents/", ".mcp.json"))
        return self._services.trust_store().forget(lambda path: path in paths or path.startswith(starts))


class Report:
    """Works out, as a session would, what the settings and the files of one directory come to."""

    def __init__(self, runtime: RuntimeServices, cwd: Path) -> None:
        self._runtime, self._cwd = runtime, cwd
        self._catalog = runtime.discovery.scan(cwd)
        self._setup = runtime.team_setup(cwd, self._catalog.team_files, self._catalog.commands)
        self._workspace = Workspace(cwd, environ=runtime.environ, private=runtime.dirs.private)
        self._written = [*runtime.rules, *self._setup.rules]
        # No server is started, so a rule that names one is taken on trust.
        of_servers = [rule.value for rule in self._written if rule.value.startswith("mcp__")]
        tools = [KnownTool(name) for name in (*BUILT_IN, *runtime.tools().host_names, *of_servers)]
        self._workspace.rules, self._unknown = rules_for(self._written, tools, self._workspace)
        self._instructions = PromptInstructions(runtime, self._workspace)

    def sections(self) -> dict[str, list[Finding]]:
        catalog, short = self._catalog, self._short
        return {
            "model": _or_why_not(self._model()),
            "sandbox": _or_why_not(self._sandbox()),
            "rules": list(self._rules()),
            "hooks": [Finding(describe_hook(each.hook), short(each.path)) for each in self._setup.hooks],
            "servers": list(self._servers()),
            "commands": [Finding(f"/{each.name}", short(each.path)) for each in usable_files(catalog)],
            "skills": [Finding(skill.name, short(skill.folder)) for skill in catalog.skills],
            "agents": list(self._agents()),
            "instructions": list(self._instruction_files()),
            "ignored": list(self._ignored()),
        }

    def _model(self) -> Iterator[Finding]:
        runtime = self._runtime
        if runtime.model_source:
            yield Finding(runtime.model_source.name, "an argument")
        elif model := runtime.settings.model:
            source = "ANVIL_MODEL" if runtime.environ.get("ANVIL_MODEL", "").strip() else "the config"
            yield Finding(runtime.qualify(model), "--model" if "model" in runtime.arguments else source)
        elif model := runtime.providers.default():
            yield Finding(
                model, note="no model is set, and this is the default of the first provider with a key"
            )
        else:
            model = runtime.providers.choose(CancelSource().token)
            yield Finding(
                model, note="no model is set and no provider has a key, and this one was found here"
            )

    def _sandbox(self) -> Iterator[Finding]:
        runtime, settings = self._runtime, self._runtime.settings
        state = "on" if settings.sandbox else "off"
        without_rules = Workspace(self._cwd, environ=runtime.environ, private=runtime.dirs.private)
        try:
            tried = runtime.open_sandbox(without_rules, lambda *_: False)
        except ConfigError as error:
            yield Finding(state, note=str(error))
        else:
            tried.close()
            note = "it starts here" if settings.sandbox else "it starts here, with --sandbox"
            yield Finding(state, escape(tried.bwrap.path), note)
            if not tried.bwrap.has_overlays:
                yield Finding("reduced", note=_WITHOUT_OVERLAYS)
        for values, setting, note in (
            (settings.sandbox_host, "sandbox_host", "commands may reach it"),
            (map(str, settings.sandbox_port), "sandbox_port", "it is published"),
            (map(escape, settings.sandbox_write), "sandbox_write", "commands may write it"),
            (map(escape, settings.sandbox_hide), "sandbox_hide", "commands may not read it"),
        ):
            yield from (Finding(value, setting, note) for value in values if settings.sandbox)
        if settings.check:
            yield Finding(settings.check, "check", "work is done only once it passes")

    def _rules(self) -> Iterator[Finding]:
        yield from (Finding(rule.text, rule.origin.name, rule.effect) for rule in self._written)
        for file in (each for each in self._catalog.team_files if each.contents.disables_bypass):
            yield Finding("bypassPermissions", self._short(file.path), "disabled")
        remembered = self._runtime.remembered(self._workspace.root)
        remembered.refresh()
        yield from (Finding(text, "your answer", "allow") for text in sorted(map(str, remembered.rules)))

    def _servers(self) -> Iterator[Finding]:
        configured = self._runtime.settings.mcp_servers
        yield from (Finding(name, "the config", _address(server)) for name, server in configured.items())
        for name, (server, path) in self._setup.servers.items():
            note = "not used, since the config has that name" if name in configured else _address(server)
            yield Finding(name, self._short(path), note)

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
        for grant in setup.grants:
            for item in () if grant.trusted else grant.items:
                yield Finding(item, self._short(grant.path), "not trusted; see `anvil trust`")
        for problem in (
            *list_agents(runtime, catalog).diagnostics,
            *setup.problems,
            *setup.switched_off,
            *catalog.unused,
            *self._unknown,
            *self._instructions.problems,
        ):
            yield Finding(self._short(problem.path), note=problem.message)
        usable = usable_files(catalog)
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


def _or_why_not(findings: Iterable[Finding]) -> list[Finding]:
    """Return a section's findings or, if it fails, one that says why, so that the other sections go on."""
    try:
        return list(findings)
    except AnvilError as error:
        return [Finding("none", note=str(error))]


def _address(server: McpServer) -> str:
    """Return a server's program or host alone. People paste the report, and the rest can hold a secret."""
    try:
        return encodable(server.command or urlsplit(server.url or "").hostname or "")
    except ValueError:
        return ""
