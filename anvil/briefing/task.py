"""``task``: turns a call into the briefing of a lane."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from actors.cancel import CancelToken
from actors.errors import ToolError
from actors.model import Model, ToolSpec
from actors.ports import Briefing, Delegation, Scope
from actors.records import Text, UserMessage
from actors.results import storable
from actors.tool import Arguments, Effect, Label
from anvil.briefing.prompts import lane_prompt
from anvil.briefing.toolbox import Toolbox
from anvil.catalog import toolnames
from anvil.catalog.agent import Agent, tool_list
from anvil.catalog.discovery import Catalog
from anvil.catalog.listing import describe
from anvil.settings import Settings
from anvil.tools.base import check, field, parameters, shown

if TYPE_CHECKING:
    from anvil.worktrees.worktree import Worktree

N = TypeVar("N", int, float)

LISTING_BYTES = 16_000
MAX_ENUM = 20  # Beyond this many agents, naming each twice costs more than it helps.

_MODES = {
    "readOnly": (Effect.READ, Scope.READ_ONLY),
    "inherit": (Effect.INTERNAL, Scope.FULL),
    "worktree": (Effect.ISOLATED, Scope.ISOLATED),
}


class TaskCall(msgspec.Struct, frozen=True):
    description: str
    prompt: str
    subagent_type: str
    permission_mode: str = "readOnly"
    tools: Any = None


class TaskTool:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        toolbox: Toolbox,
        open_model: Callable[[Agent], Model],
        open_worktree: Callable[[CancelToken], Worktree],
    ) -> None:
        self._settings = settings
        self._catalog = catalog
        self._toolbox = toolbox
        self._open_model = open_model
        self._open_worktree = open_worktree
        self._modes = [mode for mode in _MODES if mode != "worktree" or settings.worktree_lanes]
        self._names = [found.agent.name for found in catalog.agents]
        self.spec = self._spec()

    def effect(self, arguments: Arguments) -> Effect:
        mode = arguments.get("permission_mode", "readOnly")
        return _MODES[mode][0] if mode in self._modes else Effect.INTERNAL

    def agent(self, arguments: Arguments) -> str:
        found = self._catalog.agent(name := shown(arguments, "subagent_type"))
        return found.agent.name if found else name

    def label(self, arguments: Arguments) -> Label:
        return Label(f"{self.agent(arguments)}: {shown(arguments, 'description')}", "other")

    def prepare(self, arguments: Arguments, token: CancelToken) -> Delegation:
        call = check(arguments, TaskCall, "task")
        agent = self._checked_agent(call)
        scope = Scope.READ_ONLY if agent.read_only else _MODES[call.permission_mode][1]
        names = self._tool_names(call, agent)
        model = self._open_model(agent)
        worktree = self._open_worktree(token) if scope is Scope.ISOLATED else None
        workspace = worktree.workspace if worktree else self._toolbox.workspace
        tools = self._toolbox.moved_to(workspace) if worktree else self._toolbox.tools
        settings, controlled = self._settings, self._settings.lane_controls
        briefing = Briefing(
            model,
            lane_prompt(workspace, agent.instructions),
            UserMessage((Text(call.prompt),)),
            {name: tools[name] for name in names if scope.admits(tools[name].effect)},
            max_turns=_lowest(settings.max_turns, agent.max_turns),
            token_budget=_lowest(settings.lane_token_budget, agent.token_budget if controlled else 0),
        )
        return Delegation(
            agent.name,
            call.description,
            storable(str(workspace.cwd)),
            briefing,
            scope,
            finish=lambda outcome: worktree.finish(agent.name, outcome) if worktree else outcome,
            timeout=_lowest(settings.lane_timeout_secs, agent.timeout_secs if controlled else 0),
        )

    def _checked_agent(self, call: TaskCall) -> Agent:
        if call.permission_mode not in self._modes:
            raise ToolError(f"permission_mode must be one of: {', '.join(self._modes)}.")
        if not call.prompt.strip():
            raise ToolError("prompt is empty. Give the agent its whole job: it sees nothing else.")
        if found := self._catalog.agent(call.subagent_type):
            return found.agent
        raise ToolError(
            f"There is no agent {call.subagent_type!r:.100}. Valid names: {', '.join(self._names)}."
        )

    def _tool_names(self, call: TaskCall, agent: Agent) -> list[str]:
        known = self._toolbox.known
        names = toolnames.select(known, agent.tools, agent.disallowed_tools)
        if self._settings.lane_controls and call.tools is not None:
            narrowed = toolnames.select(known, tool_list("tools", call.tools))
            return [name for name in names if name in narrowed]
        return names

    def _spec(self) -> ToolSpec:
        about = (
            "Give a job to an agent. It sees only your prompt and returns one answer. Several calls in one "
            "reply run in parallel. Agents only read; to change anything, set permission_mode to inherit"
        )
        if "worktree" in self._modes:
            about += ", or to worktree for parallel edits in private copies, with no shell, merged in order"
        agents = [(found.agent.name, found.agent.description) for found in self._catalog.agents]
        properties = {
            "subagent_type": field("string", enum=self._names)
            if len(agents) <= MAX_ENUM
            else field("string"),
            "description": field("string", "A few words"),
            "prompt": field("string", "The whole job"),
            "permission_mode": field("string", enum=self._modes),
        }
        if self._settings.lane_controls:
            properties["tools"] = field("array", "Only these tools", items=field("string"))
        about += ". Agents:\n"
        return ToolSpec(
            "task",
            about + describe(agents, LISTING_BYTES - len(about)),
            parameters("subagent_type", "description", "prompt", **properties),
        )


def _lowest(*limits: N) -> N:
    """Zero means no limit."""
    return min(filter(None, limits), default=limits[0])
