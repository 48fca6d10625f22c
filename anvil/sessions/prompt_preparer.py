"""Works out what each prompt of a session needs: its model, its tools, its agents, its command."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from anvil.catalog.definitions import CommandFile
from anvil.catalog.discovery import Catalog, check_models, check_tools
from anvil.catalog.team_file import TeamFile
from anvil.core.cancel_token import CancelToken
from anvil.core.events import Command, CommandsUpdated, Event, Notice
from anvil.core.prompt import Converter, Prompt, converter_of, parts_of, schema_of
from anvil.core.records import Environment, OutputSchema
from anvil.core.results import storable
from anvil.core.tool import Tool
from anvil.core.values import CheckResult, Hint, SkillActivated, UserMessage
from anvil.engine import hints
from anvil.engine.progress import PromptProgress
from anvil.engine.prompt_config import (
    AnswerReviewer,
    CompactNow,
    DirectAnswer,
    Prepared,
    PromptConfig,
    Retooling,
    SessionState,
    UndoNow,
)
from anvil.lanes.checks import CheckReviewer, Work
from anvil.prompts import slash_commands
from anvil.prompts.environment import start_describing, today
from anvil.prompts.news import kept_briefing, news
from anvil.sessions.resources import SessionResources
from anvil.sessions.root_tools import RootTools, briefing_of
from anvil.sessions.session_team import SessionTeam
from anvil.tools.base import ToolContext
from anvil.tools.registry import Toolbox
from anvil.tools.skills import activation, open_files


class SessionPromptPreparer:
    """Implements ``PromptPreparer``. It runs before every prompt, so a changed file counts at once."""

    def __init__(
        self,
        session: SessionResources,
        emit: Callable[[Event], object],
        on_scan: Callable[[Sequence[TeamFile]], object],
    ) -> None:
        self._session = session
        self._runtime = session.runtime
        self._emit = emit
        self._on_scan = on_scan
        self._team = SessionTeam(session, emit)
        self._announced: tuple[Command, ...] = ()
        self._environment: Environment | None = None

    def prepare(self, prompt: Prompt, state: SessionState, token: CancelToken) -> Prepared:
        if sandbox := self._session.sandbox:  # Before any file that a command could have planted is read.
            sandbox.watch.catch_up(token)
        environment = self._start_describing(state, token)
        catalog, parts = self._scan(), parts_of(prompt)
        command, arguments = slash_commands.parse(parts, catalog)
        match command:
            case "agents":
                return DirectAnswer(slash_commands.agents(catalog))
            case "usage":
                return DirectAnswer(slash_commands.usage(state))
            case "permissions":
                self._toolbox(catalog, token)
                return DirectAnswer(slash_commands.permissions(self._session.permissions, arguments))
            case "undo" | "redo" | "diff":
                from anvil.undo import commands

                snapshots, confirm = self._session.snapshots, self._session.questions.confirm
                if command == "undo":
                    return UndoNow(lambda: commands.undo(snapshots, arguments, confirm, token))
                if command == "redo":
                    return UndoNow(lambda: commands.redo(snapshots, arguments, token))
                return DirectAnswer(commands.diff(snapshots, arguments))
            case "compact":
                self._team.note_compaction()
                config = self._config(catalog, None, state.skills, state, environment, token, checks=False)
                return CompactNow(config.model, arguments, config)
        skills = [skill for skill in catalog.skills if skill.name == command]
        invoked = [activation(skill, self._session.workspace, arguments) for skill in skills]
        file = _command_file(catalog, command)
        config = self._config(
            catalog,
            schema_of(prompt),
            [*state.skills, *invoked],
            state,
            environment,
            token,
            file,
            converter_of(prompt),
        )
        self._team.start(state.context_tokens > 0, token)

        def finish(from_team: Sequence[Hint]) -> PromptConfig:
            added = [*(Hint(skill.instructions) for skill in invoked), *from_team]
            schemas = [config.output.schema] if config.output else []
            message = UserMessage((*parts, *added, *map(hints.schema_wanted, schemas)))
            return replace(config, opening=[message, *invoked, *schemas])

        return self._team.submit(parts, (file, arguments) if file else None, config, finish, token)

    def resume(self, progress: PromptProgress, state: SessionState, token: CancelToken) -> PromptConfig:
        environment = self._start_describing(state, token)
        catalog = self._scan()
        command, _ = slash_commands.parse(progress.request.parts, catalog)
        file = _command_file(catalog, command)
        config = self._config(catalog, progress.schema, state.skills, state, environment, token, file)
        self._team.start(True, token)
        return config

    def _start_describing(self, state: SessionState, token: CancelToken) -> Callable[[], Environment]:
        """Once a session, so that caches hit. One that is loaded on a later day has no cache to lose."""
        stored = state.environment if state.environment and state.environment.date == today() else None
        if known := self._environment or stored:
            return lambda: known
        return start_describing(self._session.workspace, token)

    def _scan(self) -> Catalog:
        self._runtime.event_loop()  # The session's timers need it, and must not wait for its start.
        catalog = self._runtime.scan(self._session.workspace.cwd)
        self._on_scan(catalog.team_files)
        if (available := slash_commands.available(catalog)) != self._announced:
            self._announced = available
            self._emit(CommandsUpdated(available))
        return catalog

    def _toolbox(self, catalog: Catalog, token: CancelToken, command: CommandFile | None = None) -> Toolbox:
        """Also brings up to date what depends on the tools at hand."""
        session, runtime = self._session, self._runtime
        from_servers = session.mcp_servers.tools(
            token, session.tools().reserved_names, lambda text: self._emit(Notice("warning", text))
        )
        others: list[Tool] = [*session.tools().from_host, *from_servers]
        settings = replace(runtime.settings, max_turns=session.max_turns)  # Lanes inherit the session's.
        toolbox = Toolbox(
            ToolContext(
                session.workspace, settings, catalog.skills, session.sandbox, commands=session.commands
            ),
            session.tools().offered,
            others,
        )
        runtime.report(
            [*check_tools(catalog, toolbox.nameable), *check_models(catalog, settings.model_aliases)]
        )
        self._team.refresh(catalog, toolbox, command)
        return toolbox

    def _config(
        self,
        catalog: Catalog,
        schema: OutputSchema | None,
        skills: Sequence[SkillActivated],
        state: SessionState,
        environment: Callable[[], Environment],
        token: CancelToken,
        command: CommandFile | None = None,
        convert: Converter | None = None,
        *,
        checks: bool = True,
    ) -> PromptConfig:
        """Build the config of a prompt, except for its opening."""
        session, runtime, workspace = self._session, self._runtime, self._session.workspace
        active = {(skill.name, skill.folder) for skill in skills}
        for skill in catalog.skills:  # A record alone opens no folder: the skill must still be there.
            if (skill.name, storable(skill.folder)) in active:
                open_files(skill, workspace)
        toolbox, choice = self._toolbox(catalog, token, command), session.models.choose(token)
        workspace.mutations += 1  # The user may have changed anything since the last prompt.
        output = None
        if schema:
            from anvil.prompts.structured_output import SchemaCheck

            output = SchemaCheck(schema.name, schema.schema, runtime.environ, convert)
        model = session.models.for_root(choice)
        briefing, known = briefing_of(session, catalog, toolbox, self._team.instructions.text), environment()
        # A very small model would not follow a correction.
        keeps = state.context_tokens and not model.traits.is_very_small
        kept = kept_briefing(known.briefing if keeps else None, briefing)
        mode = known.mode if state.context_tokens and known.mode else session.permissions.mode
        self._environment = replace(known, briefing=kept, mode=mode)
        root = RootTools(
            session, self._team, catalog, choice, model, known.text, briefing, kept, state.seen, mode
        )
        config = PromptConfig(
            model,
            "",
            (),
            {},
            max_turns=session.max_turns,
            output=output,
            attempts=root.attempts(toolbox)
            if session.attempts > 1 and session.permissions.mode != "plan"
            else None,
            reviewers=self._checking(token) if checks else (),
            max_cost_usd=session.max_cost_usd,
            max_repeats=runtime.settings.max_repeats,
            environment=self._environment,
            news=news(session.commands, mode, lambda: session.permissions.mode),
            retooling=Retooling(
                root.is_outdated,
                lambda config: root.given_to(config, self._toolbox(catalog, token, command)),
            ),
        )
        return self._team.equip_root(root.given_to(config, toolbox))

    def _checking(self, token: CancelToken) -> list[AnswerReviewer]:
        """Return the reviewer that runs the check, if there is one. It goes after all others."""
        return [CheckReviewer(self._work(token))] if self._session.check else []

    def check(self, token: CancelToken) -> CheckResult:
        """Run the check outside any prompt, under the rules that a prompt would have."""
        self._toolbox(self._scan(), token)
        self._session.workspace.mutations += 1  # So that no earlier verdict stands in for this run.
        return self._work(token).check(token)

    def _work(self, token: CancelToken) -> Work:
        from anvil.lanes.prompt_check import PromptWork

        session = self._session
        return PromptWork(
            session.changes(), session.checks, session.permissions, self._emit, session.around_check, token
        )


def _command_file(catalog: Catalog, name: str) -> CommandFile | None:
    """A skill of the same name wins."""
    if any(skill.name == name for skill in catalog.skills):
        return None
    return next((each for each in catalog.commands if each.name == name), None)
