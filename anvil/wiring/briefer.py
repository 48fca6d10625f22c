"""Works out what each prompt of a session needs: its model, its tools, its agents, its command."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from actors.cancel import CancelToken
from actors.events import Command, CommandsUpdated, Event
from actors.messages import Prompt, parts_of
from actors.ports import Briefing, CompactNow, DirectAnswer, Tally
from actors.records import Hint, Part, UserMessage
from actors.tool import Tool
from anvil.briefing import commands
from anvil.briefing.approvals import SessionApprovals
from anvil.briefing.prompts import root_prompt
from anvil.briefing.selection import Selection
from anvil.briefing.task import TaskTool
from anvil.briefing.toolbox import Toolbox
from anvil.catalog.checks import check_tools
from anvil.catalog.discovery import Catalog
from anvil.tools.mcp.hub import Attachment
from anvil.tools.skills import heading, skill_text
from anvil.tools.workspace import Workspace

if TYPE_CHECKING:
    from anvil.wiring.shared import Shared


class SessionBriefer:
    """It runs before every prompt, off the session's thread, so a changed file counts at once."""

    def __init__(
        self,
        shared: Shared,
        session_id: str,
        workspace: Workspace,
        selection: Selection,
        approvals: SessionApprovals,
        servers: Attachment,
        emit: Callable[[Event], object],
        stored_skills: Collection[str],
    ) -> None:
        """``stored_skills`` are the headings of those activated before the session was loaded."""
        self._shared = shared
        self._session_id = session_id
        self._workspace = workspace
        self._selection = selection
        self._approvals = approvals
        self._servers = servers
        self._emit = emit
        self._stored_skills = stored_skills
        self._announced: tuple[Command, ...] = ()

    def __call__(
        self, prompt: Prompt, tally: Tally, token: CancelToken
    ) -> Briefing | DirectAnswer | CompactNow:
        self._shared.portal()  # The session's timers need it, and must not wait for its start.
        catalog = self._shared.scan(self._workspace.cwd)
        if (available := commands.available(catalog)) != self._announced:
            self._announced = available
            self._emit(CommandsUpdated(available))
        parts = parts_of(prompt)
        command, arguments = commands.parse(parts, available)
        match command:
            case "agents":
                return DirectAnswer(commands.agents(catalog))
            case "usage":
                return DirectAnswer(commands.usage(tally))
            case "permissions":
                self._toolbox(catalog, token)
                return DirectAnswer(commands.permissions(self._approvals, arguments))
            case "compact":
                return CompactNow(self._selection.for_root(self._selection.pick(token)), arguments)
        toolbox = self._toolbox(catalog, token)
        for skill in catalog.skills:
            if skill.name == command or heading(skill) in self._stored_skills:
                self._workspace.allow_reading(self._workspace.cwd / skill.folder)
            if skill.name == command:
                parts = (*parts, Hint(skill_text(skill, arguments)))
        return self._briefing(prompt, parts, catalog, toolbox, token)

    def _toolbox(self, catalog: Catalog, token: CancelToken) -> Toolbox:
        """Also brings up to date what depends on the tools at hand."""
        shared = self._shared
        others: list[Tool] = [*shared.host_tools, *self._servers.tools(token, shared.reserved_names)]
        toolbox = Toolbox(self._workspace, shared.offered, shared.web_tools, catalog.skills, others)
        shared.report(check_tools(catalog, toolbox.known))
        self._approvals.refresh(shared.allow.rules(toolbox.known))
        return toolbox

    def _briefing(
        self, prompt: Prompt, parts: tuple[Part, ...], catalog: Catalog, toolbox: Toolbox, token: CancelToken
    ) -> Briefing:
        shared, selection, pick = self._shared, self._selection, self._selection.pick(token)
        output = delegator = None
        if prompt.response_schema is not None:
            from anvil.briefing.structured import SchemaCheck

            output = SchemaCheck(prompt.schema_name, prompt.response_schema, shared.environ)
            parts = (*parts, output.hint)
        if catalog.agents and "task" in shared.offered:
            delegator = TaskTool(
                shared.settings,
                catalog,
                toolbox,
                lambda agent: selection.for_lane(pick, agent),
                lambda token: shared.worktrees().open(self._workspace, self._session_id, token),
            )
        return Briefing(
            selection.for_root(pick),
            root_prompt(self._workspace, catalog.instructions),
            UserMessage(parts),
            toolbox.tools,
            delegator,
            max_turns=shared.settings.max_turns,
            output=output,
        )
