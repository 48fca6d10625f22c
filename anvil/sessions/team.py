"""Applies the files that a team shares, such as Claude Code's, to a session: rules, hooks, instructions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from anvil.catalog.definitions import CommandFile, FoundAgent
from anvil.catalog.discovery import Catalog, check_models, check_tools
from anvil.catalog.files import Diagnostic
from anvil.catalog.instructions import InstructionFile, InstructionReader, joined
from anvil.catalog.team_file import check_bypass
from anvil.catalog.tool_names import KnownTool
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ConfigError
from anvil.core.events import Event, Notice
from anvil.core.results import listed, storable
from anvil.engine.prompt_config import AnswerReviewer, CallHooks, PromptConfig
from anvil.permissions.rules import NO_RULES, Rules, WrittenRule
from anvil.prompts.news import NearbyInstructions
from anvil.sessions.resources import SessionResources
from anvil.sessions.runtime_services import RuntimeServices
from anvil.tools.base import ToolContext
from anvil.tools.registry import Toolbox
from anvil.undo.session_snapshots import WatchedReviewer
from anvil.workspace.workspace import DiskView, Workspace

if TYPE_CHECKING:
    from anvil.permissions.trust import Grant
    from anvil.sessions.hooks import SessionHooks


class SessionTeam:
    """The rules, hooks and instructions in force in one session. Call ``refresh`` first for each prompt."""

    def __init__(self, session: SessionResources, emit: Callable[[Event], object]) -> None:
        self._session = session
        self._warn: Callable[[str], object] = lambda text: emit(Notice("warning", text))
        self.hooks: SessionHooks | None = None
        self._noticed: set[str] = set()
        self.instructions: PromptInstructions

    def refresh(
        self,
        catalog: Catalog,
        token: CancelToken,
        command: CommandFile | None = None,
        *,
        with_hooks: bool = True,
    ) -> Toolbox:
        """Return the tools at hand, and bring up to date the rules and hooks that name them.

        A ``command`` brings rules of its own, which last for this prompt.
        """
        session, runtime, workspace = self._session, self._session.runtime, self._session.workspace
        toolbox = self._toolbox(catalog, token)
        has_files = catalog.team_files or catalog.commands
        setup = runtime.team_setup(workspace.cwd, catalog.team_files, catalog.commands) if has_files else None
        check_bypass(session.permissions.mode, lambda: catalog.team_files)
        written = list(session.rules)
        if setup:
            others = {each.path for each in catalog.commands if each is not command}
            if path := min(setup.faults.keys() - others, default=None):
                cause = f"since it may hold rules: {setup.faults[path]}"
                raise ConfigError(storable(f"No prompt runs until {path} is mended, {cause}."))
            written += (*setup.rules, *(setup.command_rules[command.path] if command else ()))
            self._notice_untrusted(setup.grants)
            runtime.report(setup.problems)
        workspace.rules, problems = rules_for(written, toolbox.nameable, workspace, runtime.environ)
        session.mcp_servers.hidden = workspace.hidden()
        workspace.scripts = frozenset(setup.scripts if setup else ())
        session.permissions.refresh(workspace.rules, DiskView(workspace))
        self.instructions = PromptInstructions(runtime, workspace)
        runtime.report([*problems, *self.instructions.problems])
        if with_hooks and setup and setup.hooks and self.hooks is None:
            from anvil.sessions.hooks import SessionHooks

            self.hooks = SessionHooks(session, self._warn)
        if self.hooks:
            hooks = setup.hooks if setup else ()
            self.hooks.refresh(hooks, lambda condition: rules_for(condition, toolbox.nameable, workspace)[0])
        return toolbox

    def _toolbox(self, catalog: Catalog, token: CancelToken) -> Toolbox:
        session, settings, choice = self._session, self._session.settings, self._session.tools()
        from_servers = session.mcp_servers.tools(token, choice.reserved_names, self._warn)
        context = ToolContext(
            session.workspace, settings, catalog.skills, session.sandbox, commands=session.commands
        )
        toolbox = Toolbox(context, choice.offered, [*choice.from_host, *from_servers])
        session.runtime.report(check_tools(catalog, toolbox.nameable))
        session.runtime.report(check_models(catalog, settings.model_aliases))
        return toolbox

    def equip_root(self, config: PromptConfig) -> PromptConfig:
        """Add the hooks. Stop hooks review first, and work that a hook ends has not satisfied the others."""
        call_hooks, reviewers = None, config.reviewers
        if self.hooks:
            call_hooks, first = self.hooks.for_root(must_finish=bool(config.output or reviewers))
            reviewers = [*first, *reviewers]
        hooks = self.instructions.hooks(call_hooks, self._session.workspace.cwd)
        return replace(config, hooks=hooks, reviewers=self._watched(reviewers))

    def equip_lane(self, config: PromptConfig, found: FoundAgent, workspace: Workspace) -> PromptConfig:
        if self.hooks:
            hooks, first = self.hooks.for_lane(found, workspace)
            can_change = any(tool.access({}).mutates for tool in config.tools.values())
            if can_change and workspace is self._session.workspace:  # Other lanes run side by side.
                first = self._watched(first)
            config = replace(config, hooks=hooks, reviewers=[*first, *config.reviewers])
        if not found.agent.project_instructions:
            return config
        system = "\n\n".join(filter(None, (config.system, self.instructions.text)))
        return replace(config, system=system, hooks=self.instructions.hooks(config.hooks, workspace.cwd))

    def _watched(self, reviewers: Sequence[AnswerReviewer]) -> list[AnswerReviewer]:
        snapshots = self._session.snapshots
        return [WatchedReviewer(each, snapshots) if snapshots else each for each in reviewers]

    def _notice_untrusted(self, grants: Sequence[Grant]) -> None:
        """Warn of the files that wait for trust, once for each content."""
        waiting = [grant for grant in grants if not grant.trusted]
        if all(grant.digest in self._noticed for grant in waiting):
            return
        self._noticed.update(grant.digest for grant in waiting)
        paths = [grant.path.removeprefix(f"{self._session.workspace.root}/") for grant in waiting]
        text = f"The allow rules, hooks and servers in {listed(paths, 3)} are not in use. See `anvil trust`."
        self._warn(storable(text))


class PromptInstructions:
    """The instructions that one prompt and its lanes get: from the start, and as they read.

    Make it once the workspace has its rules. Whoever made it reports its ``problems``.
    """

    def __init__(self, runtime: RuntimeServices, workspace: Workspace) -> None:
        self._runtime = runtime
        self._workspace = workspace
        self._by_folder: dict[Path, list[InstructionFile]] = {}
        self.passed_over: Sequence[str] = ()
        self.files, self.problems = runtime.discovery.read_instructions(
            self._read_all, workspace.cwd, self._refusal
        )
        self.text = joined(self.files)

    def hooks(self, others: CallHooks | None, here: Path) -> CallHooks:
        conditional = [file for file in self.files if file.globs]
        return NearbyInstructions(others, str(here), str(self._workspace.cwd), conditional, self._of_folder)

    def _read_all(self, reader: InstructionReader) -> list[InstructionFile]:
        folders = self._runtime.discovery.project_folders(self._workspace.cwd)
        self.passed_over = reader.passed_over
        return [*reader.of_user(), *(file for folder in folders for file in reader.of_folder(folder))]

    def _of_folder(self, folder: Path) -> list[InstructionFile]:
        if folder not in self._by_folder:  # A cached method would keep each prompt's text in a cycle.
            self._by_folder[folder] = self._read_folder(folder)
        return self._by_folder[folder]

    def _read_folder(self, folder: Path) -> list[InstructionFile]:
        if self._runtime.settings.no_project_files:
            return []
        files, problems = self._runtime.discovery.read_instructions(
            lambda reader: reader.of_folder(folder), self._workspace.cwd, self._refusal
        )
        self._runtime.report(problems)
        known = {file.path for file in self.files if not file.globs}
        return [file for file in files if file.path not in known and not self._refusal(file.path)]

    def _refusal(self, path: str) -> str | None:
        if self._workspace.is_private(Path(path)):
            return "it is among Anvil's own files"
        rule = self._workspace.hidden().match(path)
        return rule and f"the rule {rule} covers it"


def rules_for(
    written: Sequence[WrittenRule],
    tools: Sequence[KnownTool],
    workspace: Workspace,
    environ: Mapping[str, str] | None = None,
) -> tuple[Rules, list[Diagnostic]]:
    """Compile rules. ``environ`` says where ``~`` is, so that a session's own ``HOME`` moves no rule."""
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
