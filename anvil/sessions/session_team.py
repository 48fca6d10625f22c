"""Applies a team's files to one session: its rules, hooks, commands and instructions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from anvil.catalog.definitions import CommandFile
from anvil.catalog.discovery import Catalog, FoundAgent
from anvil.catalog.team_file import check_bypass
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ConfigError
from anvil.core.events import Event, Notice
from anvil.core.results import storable
from anvil.core.values import Hint, Part, Text
from anvil.engine.prompt_config import AnswerReviewer, DirectAnswer, Prepared, PromptConfig
from anvil.sessions.resources import SessionResources
from anvil.sessions.session_instructions import PromptInstructions
from anvil.sessions.session_rules import rules_for
from anvil.sessions.team_trust import team_setup
from anvil.tools.registry import Toolbox
from anvil.undo.session_snapshots import WatchedReviewer
from anvil.workspace.workspace import DiskView, Workspace

if TYPE_CHECKING:
    from anvil.permissions.trust import Grant
    from anvil.sessions.session_hooks import SessionHooks

MAX_NAMED = 3


class SessionTeam:
    """Serves the session's prompt preparer, which calls ``refresh`` before all else for each prompt."""

    def __init__(self, session: SessionResources, emit: Callable[[Event], object]) -> None:
        self._session = session
        self._emit = emit
        self._hooks: SessionHooks | None = None
        self._noticed: set[str] = set()
        self.instructions: PromptInstructions

    def refresh(self, catalog: Catalog, toolbox: Toolbox, command: CommandFile | None = None) -> None:
        """A ``command`` brings rules of its own, which last for this prompt."""
        session, runtime, workspace = self._session, self._session.runtime, self._session.workspace
        setup = team_setup(runtime, workspace.cwd, catalog.team_files, catalog.commands)
        check_bypass(session.permissions.mode, lambda: catalog.team_files)
        written = list(session.rules)
        if setup:
            others = {each.path for each in catalog.commands if each is not command}
            for path in sorted(setup.faults.keys() - others):
                cause = (
                    f"No prompt runs until {path} is mended, since it may hold rules: {setup.faults[path]}."
                )
                raise ConfigError(storable(cause))
            written += (*setup.rules, *(setup.command_rules[command.path] if command else ()))
            self._notice_untrusted(setup.grants)
        workspace.rules, problems = rules_for(written, toolbox.nameable, workspace, runtime.environ)
        session.mcp_servers.hidden = workspace.hidden()
        workspace.scripts = frozenset(setup.scripts if setup else ())
        session.permissions.refresh(workspace.rules, DiskView(workspace))
        self.instructions = PromptInstructions(runtime, workspace)
        runtime.report([*(setup.problems if setup else ()), *problems, *self.instructions.problems])
        if setup and setup.hooks and self._hooks is None:
            from anvil.sessions.session_hooks import SessionHooks

            self._hooks = SessionHooks(session, self._emit)
        if self._hooks:
            self._hooks.refresh(setup.hooks if setup else (), toolbox)

    def note_compaction(self) -> None:
        if self._hooks:
            self._hooks.source = "compact"

    def equip_root(self, config: PromptConfig) -> PromptConfig:
        """Stop hooks come before the other reviewers. Work that a hook ends has not met their demands."""
        call_hooks, reviewers = None, config.reviewers
        if self._hooks:
            call_hooks, first = self._hooks.for_root(must_finish=bool(config.output or reviewers))
            reviewers = [*first, *reviewers]
        hooks = self.instructions.hooks(call_hooks, self._session.workspace.cwd)
        return replace(config, hooks=hooks, reviewers=self._watched(reviewers))

    def equip_lane(self, config: PromptConfig, found: FoundAgent, workspace: Workspace) -> PromptConfig:
        if self._hooks:
            hooks, first = self._hooks.for_lane(found, workspace)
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

    def start(self, has_history: bool, token: CancelToken) -> None:
        if self._hooks:
            self._hooks.start(has_history, token)

    def submit(
        self,
        parts: Sequence[Part],
        invoked: tuple[CommandFile, str] | None,
        config: PromptConfig,
        finish: Callable[[Sequence[Hint]], Prepared],
        token: CancelToken,
    ) -> Prepared:
        """``finish`` takes what goes to the model with the prompt: a command's text, and hooks' context."""
        hooks, context = self._hooks, list[str]()
        if hooks:
            refusal, context = hooks.submit("\n".join(p.text for p in parts if isinstance(p, Text)), token)
            if refusal:
                return DirectAnswer(refusal, "refusal")

        def with_context(*expanded: Hint) -> Prepared:
            texts = [*(hooks.take_context() if hooks else ()), *context]
            return finish([*expanded, *(Hint(f"[From a hook] {text}") for text in texts)])

        return self._expand(*invoked, config, with_context) if invoked else with_context()

    def _expand(
        self, command: CommandFile, arguments: str, config: PromptConfig, finish: Callable[[Hint], Prepared]
    ) -> Prepared:
        from anvil.prompts.file_commands import CommandExpansion

        workspace, folder = self._session.workspace, Path(command.owner.folder).resolve()
        if command.owner.plugin and not Path(workspace.environ.get("HOME", "/")).resolve().is_relative_to(
            folder
        ):
            workspace.allow_reading(folder)
        variables = command.owner.variables(str(workspace.root)) | {
            "CLAUDE_SESSION_ID": self._session.journal.session,
            "CLAUDE_SKILL_DIR": str(Path(command.path).parent),
        }
        return CommandExpansion(command, arguments, variables, workspace, config, finish).start()

    def _notice_untrusted(self, grants: Sequence[Grant]) -> None:
        """Once for each content."""
        waiting = [grant for grant in grants if not grant.trusted]
        if all(grant.digest in self._noticed for grant in waiting):
            return
        self._noticed.update(grant.digest for grant in waiting)
        paths = [grant.path.removeprefix(f"{self._session.workspace.root}/") for grant in waiting]
        named = ", ".join(paths[:MAX_NAMED]) + (
            f" and {len(paths) - MAX_NAMED} more" if paths[MAX_NAMED:] else ""
        )
        text = f"The allow rules, hooks and servers in {named} are not in use. See `anvil trust`."
        self._emit(Notice("warning", storable(text)))
