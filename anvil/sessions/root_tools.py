"""The tools of a prompt's root, its lanes among them, and the system prompt that goes with them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from anvil.catalog.agent import Agent
from anvil.catalog.discovery import Catalog
from anvil.core.model import Model
from anvil.core.records import Briefing
from anvil.core.results import storable
from anvil.core.seen_files import SeenFiles
from anvil.core.tool import Tool
from anvil.core.values import Entry, Value
from anvil.engine.prompt_config import (
    PromptConfig,
)
from anvil.lanes.lane_builder import LaneBuilder
from anvil.lanes.task_tool import TaskTool, listing_of
from anvil.mcp.tool import with_server_instructions
from anvil.prompts.environment import root_prompt
from anvil.prompts.news import changes_since, mode_line
from anvil.prompts.tool_descriptions import reviser_for, specs_for, with_bifrost_index, with_tools_on_demand
from anvil.providers.model_selection import ModelChoice
from anvil.sessions.resources import SessionResources
from anvil.sessions.session_team import SessionTeam
from anvil.tools.plans import ProposePlan
from anvil.tools.registry import TASK, Toolbox
from anvil.tools.skills import ActivateSkill


class RootTools(Value, frozen=True):
    """What stays the same through one prompt, while an MCP server may change the toolbox."""

    session: SessionResources
    team: SessionTeam
    catalog: Catalog
    choice: ModelChoice
    model: Model
    environment: str
    briefing: Briefing
    kept: Briefing  # The one that the system prompt and the tools hold.
    seen: SeenFiles
    mode: str  # The one that the system prompt holds.

    def given_to(self, config: PromptConfig, toolbox: Toolbox) -> PromptConfig:
        session, traits = self.session, self.model.traits
        tools = toolbox.tools_for(toolbox.context.for_model(traits, self.seen))
        if self.kept.skills:  # It stays when the last skill has gone, and keeps its description.
            tools[ActivateSkill.name] = skills = ActivateSkill(toolbox.context)
            skills.description = self.kept.skills
        if self.kept.agents:
            lanes = self._lanes(
                toolbox, lambda agent: session.models.for_lane(self.choice, agent.name, agent.model)
            )
            tools[TASK] = task = TaskTool(lanes, self.kept.agents)
            config = replace(
                config, on_request=task.follow if toolbox.context.settings.resumes_lanes else None
            )
        if session.permissions.mode == "plan":
            tools[ProposePlan.name] = ProposePlan(toolbox.context, lambda: session.set_mode("acceptEdits"))
        config = replace(
            config,
            system=with_server_instructions(
                self._system(self.kept, can_delegate=TASK in tools), tools.values()
            ),
            tools=tools,
            described=specs_for(traits, tools),
            revise=reviser_for(traits, tools),
            rules=session.workspace.rules,
            on_demand={},
            changes=changes_since(
                self.kept, self.briefing, tools.keys() - session.workspace.rules.deny.tools.keys()
            ),
        )
        return with_tools_on_demand(with_bifrost_index(config))

    def is_outdated(self, config: PromptConfig) -> bool:
        """Whether a tool is missing.

        One that has lost its use stays, so the request's prefix stays cached.
        """
        lacks_planning = self.session.permissions.mode == "plan" and ProposePlan.name not in config.tools
        return lacks_planning or self.session.mcp_servers.has_new_tools()

    def attempts(self, toolbox: Toolbox) -> Callable[[Sequence[Entry]], Tool]:
        from anvil.lanes.task_tool import PromptAttempts

        session = self.session
        lanes = self._lanes(toolbox, lambda _: session.models.for_lane(self.choice, None, None))
        return functools.partial(
            PromptAttempts,
            lanes,
            session.attempts,
            self._system(self.briefing, can_delegate=False),
            session.max_turns,
        )

    def _system(self, briefing: Briefing, *, can_delegate: bool) -> str:
        traits, workspace = self.model.traits, self.session.workspace
        environment = f"{self.environment}\n{mode_line(self.mode)}"
        system = root_prompt(traits, workspace, environment, briefing.instructions, can_delegate=can_delegate)
        checks = self.session.checks
        return "\n\n".join(filter(None, (system, self.session.instructions, checks.notice if checks else "")))

    def _lanes(self, toolbox: Toolbox, open_model: Callable[[Agent], Model]) -> LaneBuilder:
        return LaneBuilder(
            self.catalog,
            toolbox,
            open_model,
            self.session.changes,
            self.session.journal,
            self.environment,
            self.session.checks,
            self.team.equip_lane,
        )


def briefing_of(session: SessionResources, catalog: Catalog, toolbox: Toolbox, instructions: str) -> Briefing:
    """Return the current briefing as it would be stored, so that it can be compared with a stored one."""
    offered, context = session.tools().offered, toolbox.context
    has_skills = ActivateSkill.name in offered and ActivateSkill.is_offered(context)
    agents = listing_of(catalog) if TASK in offered else ""
    texts = (instructions, agents, ActivateSkill(context).description if has_skills else "")
    return Briefing(*(storable(session.workspace.redact(text)) for text in texts))
