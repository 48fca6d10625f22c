"""Works out what each prompt of a session needs: its model, its tools, its agents, its command."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from anvil.catalog.agent import Agent
from anvil.catalog.definitions import CommandFile
from anvil.catalog.discovery import Catalog
from anvil.core.cancel_token import CancelToken
from anvil.core.events import Command, CommandsUpdated, Event
from anvil.core.model import Model
from anvil.core.prompt import Converter, Prompt, converter_of, parts_of, schema_of
from anvil.core.records import Briefing, Environment, OutputSchema
from anvil.core.results import storable
from anvil.core.tool import Tool
from anvil.core.values import CheckResult, Entry, Hint, UserMessage
from anvil.engine import hints
from anvil.engine.progress import PromptProgress
from anvil.engine.prompt_config import (
    CompactNow,
    DirectAnswer,
    OutputCheck,
    Prepared,
    PromptConfig,
    Retooling,
    SessionState,
    UndoNow,
)
from anvil.lanes.checks import CheckReviewer, Work
from anvil.lanes.lane_builder import LaneBuilder
from anvil.lanes.task_tool import PromptAttempts, TaskTool, listing_of
from anvil.mcp.tool import with_server_instructions
from anvil.prompts import slash_commands
from anvil.prompts.environment import root_prompt, start_describing, today
from anvil.prompts.news import changes_since, kept_briefing, mode_line, news
from anvil.prompts.tool_descriptions import reviser_for, specs_for, with_bifrost_index, with_tools_on_demand
from anvil.providers.registry import ModelChoice
from anvil.sessions.resources import SessionResources
from anvil.sessions.team import SessionTeam
from anvil.tools.base import ToolContext
from anvil.tools.plans import ProposePlan
from anvil.tools.registry import TASK, Toolbox
from anvil.tools.skills import ActivateSkill, activation, open_files


class SessionPromptPreparer:
    """Implements ``PromptPreparer``. It runs before every prompt, so a changed file counts at once."""

    def __init__(self, session: SessionResources, emit: Callable[[Event], object]) -> None:
        self._session = session
        self._emit = emit
        self._team = SessionTeam(session, emit)
        self._announced: tuple[Command, ...] = ()
        self._environment: Environment | None = None

    def prepare(self, prompt: Prompt, state: SessionState, token: CancelToken) -> Prepared:
        session, team = self._session, self._team
        if session.sandbox:  # Before any file that a command could have planted is read.
            session.sandbox.watch.catch_up(token)
        environment = self._start_describing(state, token)
        catalog, parts = self._scan(), parts_of(prompt)
        command, arguments = slash_commands.parse(parts, catalog)
        match command:
            case "agents":
                return DirectAnswer(slash_commands.agents(catalog))
            case "usage":
                return DirectAnswer(slash_commands.usage(state))
            case "permissions":
                team.refresh(catalog, token)
                return DirectAnswer(slash_commands.permissions(session.permissions, arguments))
            case "undo" | "redo" | "diff":
                from anvil.undo import commands

                snapshots = session.snapshots
                if command == "undo":
                    return UndoNow(lambda: commands.undo(snapshots, arguments, session.confirm, token))
                if command == "redo":
                    return UndoNow(lambda: commands.redo(snapshots, arguments, token))
                return DirectAnswer(commands.diff(snapshots, arguments))
            case "compact":
                if team.hooks:
                    team.hooks.source = "compact"
                config = self._config(catalog, state, environment, token, checks=False)
                return CompactNow(config.model, arguments, config)
        skills = [skill for skill in catalog.skills if skill.name == command]
        invoked = [activation(skill, session.workspace, arguments) for skill in skills]
        state, file = replace(state, skills=(*state.skills, *invoked)), _command_file(catalog, command)
        output = self._output_check(schema_of(prompt), converter_of(prompt))
        config = self._config(catalog, state, environment, token, file, output)
        if team.hooks:
            team.hooks.start(state.context_tokens > 0, token)
        refusal, context = team.hooks.submit(parts, token) if team.hooks else (None, [])
        if refusal:
            return DirectAnswer(refusal, "refusal")

        def with_opening(*expanded: Hint) -> PromptConfig:
            from_hooks = [*(team.hooks.take_context() if team.hooks else ()), *context]
            schemas = [output.schema] if output else []
            added = (
                *(Hint(skill.instructions) for skill in invoked),
                *expanded,
                *(Hint(f"[From a hook] {text}") for text in from_hooks),
                *map(hints.schema_wanted, schemas),
            )
            return replace(config, opening=[UserMessage((*parts, *added)), *invoked, *schemas])

        return self._expand(file, arguments, config, with_opening) if file else with_opening()

    def resume(self, progress: PromptProgress, state: SessionState, token: CancelToken) -> PromptConfig:
        environment, catalog = self._start_describing(state, token), self._scan()
        command, _ = slash_commands.parse(progress.request.parts, catalog)
        file, output = _command_file(catalog, command), self._output_check(progress.schema)
        config = self._config(catalog, state, environment, token, file, output)
        if self._team.hooks:
            self._team.hooks.start(True, token)
        return config

    def check(self, token: CancelToken) -> CheckResult:
        """Run the check outside any prompt, under the rules that a prompt would have."""
        self._team.refresh(self._scan(), token, with_hooks=False)
        self._session.workspace.note_mutation()  # So that no earlier verdict stands in for this run.
        return self._work(token).check(token)

    def _start_describing(self, state: SessionState, token: CancelToken) -> Callable[[], Environment]:
        """Describe the environment once a session, so that caches hit. A load on a later day does it anew."""
        stored = state.environment if state.environment and state.environment.date == today() else None
        if known := self._environment or stored:
            return lambda: known
        return start_describing(self._session.workspace, token)

    def _scan(self) -> Catalog:
        session = self._session
        session.runtime.event_loop()  # The session's timers need it, and must not wait for its start.
        catalog = session.runtime.scan(session.workspace.cwd)
        session.team_files = catalog.team_files
        if (available := slash_commands.available(catalog)) != self._announced:
            self._announced = available
            self._emit(CommandsUpdated(available))
        return catalog

    def _output_check(
        self, schema: OutputSchema | None, convert: Converter | None = None
    ) -> OutputCheck | None:
        if not schema:
            return None
        from anvil.prompts.structured_output import SchemaCheck

        return SchemaCheck(schema.name, schema.schema, self._session.runtime.environ, convert)

    def _config(
        self,
        catalog: Catalog,
        state: SessionState,
        environment: Callable[[], Environment],
        token: CancelToken,
        command: CommandFile | None = None,
        output: OutputCheck | None = None,
        *,
        checks: bool = True,
    ) -> PromptConfig:
        """Build the config of a prompt, except for its opening."""
        session, settings, team = self._session, self._session.settings, self._team
        active = {(skill.name, skill.folder) for skill in state.skills}
        for skill in catalog.skills:  # A record alone opens no folder: the skill must still be there.
            if (skill.name, storable(skill.folder)) in active:
                open_files(skill, session.workspace)
        toolbox, choice = team.refresh(catalog, token, command), session.models.choose(token)
        session.workspace.note_mutation()  # The user may have changed anything since the last prompt.
        root = RootTools(session, team, catalog, toolbox, choice, state, environment)
        self._environment = root.environment
        has_attempts = settings.attempts > 1 and session.permissions.mode != "plan"
        config = PromptConfig(
            root.model,
            "",
            (),
            {},
            max_turns=settings.max_turns,
            output=output,
            attempts=root.attempts(toolbox) if has_attempts else None,
            reviewers=[CheckReviewer(self._work(token))] if checks and settings.check else (),
            max_cost_usd=settings.max_cost_usd,
            max_repeats=settings.max_repeats,
            environment=root.environment,
            news=news(session.commands, root.environment.mode, lambda: session.permissions.mode),
            retooling=Retooling(
                root.is_outdated, lambda config: root.given_to(config, team.refresh(catalog, token, command))
            ),
        )
        return team.equip_root(root.given_to(config, toolbox))

    def _expand(
        self, command: CommandFile, arguments: str, config: PromptConfig, finish: Callable[[Hint], Prepared]
    ) -> Prepared:
        """Fill in a command file's text, which may take calls, and give it to ``finish``."""
        from anvil.prompts.file_commands import expand

        workspace, folder = self._session.workspace, Path(command.owner.folder).resolve()
        home = Path(workspace.environ.get("HOME", "/"))
        if command.owner.plugin and not home.resolve().is_relative_to(folder):
            workspace.allow_reading(folder)
        variables = command.owner.variables(str(workspace.root)) | {
            "CLAUDE_SESSION_ID": self._session.id,
            "CLAUDE_SKILL_DIR": str(Path(command.path).parent),
        }
        return expand(command, arguments, variables, workspace, config, finish)

    def _work(self, token: CancelToken) -> Work:
        from anvil.lanes.session_changes import PromptWork

        session = self._session
        around = session.options.get("around_check") or contextlib.nullcontext
        return PromptWork(session.changes(), session.checks, session.permissions, self._emit, around, token)


def _command_file(catalog: Catalog, name: str) -> CommandFile | None:
    """Return the command file of this name, unless a skill has the name too."""
    if any(skill.name == name for skill in catalog.skills):
        return None
    return next((each for each in catalog.commands if each.name == name), None)


class RootTools:
    """Gives one prompt's root its tools and system prompt, and again if an MCP server changes the toolbox."""

    def __init__(
        self,
        session: SessionResources,
        team: SessionTeam,
        catalog: Catalog,
        toolbox: Toolbox,
        choice: ModelChoice,
        state: SessionState,
        environment: Callable[[], Environment],
    ) -> None:
        self._session, self._team, self._catalog = session, team, catalog
        self._choice, self._seen = choice, state.seen
        self.model = session.models.for_root(choice)
        self._briefing, known = self._current_briefing(toolbox.context), environment()
        # The system prompt and the tools keep an earlier briefing and mode, and a message tells of changes.
        # A very small model would not follow such a correction.
        keeps = state.context_tokens and not self.model.traits.is_very_small
        self._kept = kept_briefing(known.briefing if keeps else None, self._briefing)
        mode = known.mode if state.context_tokens and known.mode else session.permissions.mode
        self.environment = replace(known, briefing=self._kept, mode=mode)

    def given_to(self, config: PromptConfig, toolbox: Toolbox) -> PromptConfig:
        session, traits, kept = self._session, self.model.traits, self._kept
        rules = session.workspace.rules
        tools = toolbox.tools_for(toolbox.context.for_model(traits, self._seen))
        if kept.skills:  # It stays when the last skill has gone, and keeps its description.
            tools[ActivateSkill.name] = skills = ActivateSkill(toolbox.context)
            skills.description = kept.skills
        if kept.agents:
            lanes = self._lanes(toolbox, lambda it: session.models.for_lane(self._choice, it.name, it.model))
            tools[TASK] = task = TaskTool(lanes, kept.agents)
            config = replace(config, on_request=task.follow if session.settings.resumes_lanes else None)
        if session.permissions.mode == "plan":
            tools[ProposePlan.name] = ProposePlan(toolbox.context, lambda: session.set_mode("acceptEdits"))
        config = replace(
            config,
            system=with_server_instructions(self._system(kept, can_delegate=TASK in tools), tools.values()),
            tools=tools,
            described=specs_for(traits, tools),
            revise=reviser_for(traits, tools),
            rules=rules,
            on_demand={},
            changes=changes_since(kept, self._briefing, tools.keys() - rules.deny.tools.keys()),
        )
        return with_tools_on_demand(with_bifrost_index(config))

    def is_outdated(self, config: PromptConfig) -> bool:
        """Whether a tool is missing. One that has lost its use stays, to keep the request's prefix cached."""
        lacks_planning = self._session.permissions.mode == "plan" and ProposePlan.name not in config.tools
        return lacks_planning or self._session.mcp_servers.has_new_tools()

    def attempts(self, toolbox: Toolbox) -> Callable[[Sequence[Entry]], Tool]:
        settings, system = self._session.settings, self._system(self._briefing, can_delegate=False)
        lanes = self._lanes(toolbox, lambda _: self._session.models.for_lane(self._choice, None, None))
        return functools.partial(PromptAttempts, lanes, settings.attempts, system, settings.max_turns)

    def _current_briefing(self, context: ToolContext) -> Briefing:
        """Return the briefing as it would be stored, so that it can be compared with a stored one."""
        offered = self._session.tools().offered
        has_skills = ActivateSkill.name in offered and ActivateSkill.is_offered(context)
        agents = listing_of(self._catalog) if TASK in offered else ""
        skills = ActivateSkill(context).description if has_skills else ""
        texts = (self._team.instructions.text, agents, skills)
        return Briefing(*(storable(self._session.workspace.redact(text)) for text in texts))

    def _system(self, briefing: Briefing, *, can_delegate: bool) -> str:
        traits, workspace, checks = self.model.traits, self._session.workspace, self._session.checks
        environment = f"{self.environment.text}\n{mode_line(self.environment.mode)}"
        system = root_prompt(traits, workspace, environment, briefing.instructions, can_delegate=can_delegate)
        parts = (system, self._session.settings.instructions, checks.notice if checks else "")
        return "\n\n".join(filter(None, parts))

    def _lanes(self, toolbox: Toolbox, open_model: Callable[[Agent], Model]) -> LaneBuilder:
        return LaneBuilder(
            self._catalog,
            toolbox,
            open_model,
            self._session.changes,
            self._session.journal,
            self.environment.text,
            self._session.checks,
            self._team.equip_lane,
        )
