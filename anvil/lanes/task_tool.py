"""``task``: how a model asks for a read-only, inherit or worktree lane."""

from __future__ import annotations

import functools
from typing import Annotated, Any

import msgspec

from anvil.catalog import tool_names
from anvil.catalog.agent import Agent, tool_list
from anvil.catalog.listing import describe
from anvil.config.settings import MAX_ATTEMPTS
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import DeniedError, ToolError
from anvil.core.model import ToolSpec
from anvil.core.tool import Access, Action, Arguments, Intent, Label
from anvil.lanes.attempts import attempts_at
from anvil.lanes.lane_builder import LaneBuilder, LaneJob
from anvil.permissions.policy import Scope
from anvil.tools.base import BuiltinTool, shown
from anvil.tools.registry import TASK
from anvil.tools.schema import Param, schema_of
from anvil.tools.shell import RunShellCommand

LISTING_BYTES = 16_000
MAX_ENUM = 20  # Beyond this many agents, naming each twice costs more than it helps.

_MODES = {
    "readOnly": (Access.READ, Scope.READ_ONLY),
    "inherit": (Access.INTERNAL, Scope.FULL),
    "worktree": (Access.ISOLATED, Scope.ISOLATED),
}


class TaskCall(msgspec.Struct, frozen=True):
    subagent_type: str
    description: Annotated[str, Param("A few words")]
    prompt: Annotated[str, Param("The whole job")]
    permission_mode: str = "readOnly"
    tools: Annotated[Any, Param("Only these tools", shown_as=tuple[str, ...])] = None
    check: Annotated[str, Param("worktree only: a command that must pass before the change lands")] = ""
    attempts: Annotated[
        int, msgspec.Meta(ge=1, le=MAX_ATTEMPTS), Param(f"With a check: up to {MAX_ATTEMPTS} tries at once")
    ] = 1


class TaskTool(BuiltinTool[TaskCall]):
    """Starts a lane. Its ``permission_mode`` decides whether the call is safe or serial."""

    name = TASK
    call_type = TaskCall

    def __init__(self, lanes: LaneBuilder) -> None:
        super().__init__(lanes.toolbox.context)
        self._settings = settings = self.context.settings
        self._lanes = lanes
        self._catalog = lanes.catalog
        self._modes = [mode for mode in _MODES if mode != "worktree" or settings.worktree_lanes]
        self._names = [found.agent.name for found in lanes.catalog.agents]
        self.spec = self._spec()

    def access(self, arguments: Arguments) -> Access:
        mode = arguments.get("permission_mode", "readOnly")
        return _MODES[mode][0] if mode in self._modes else Access.INTERNAL

    def label(self, arguments: Arguments) -> Label:
        found = self._catalog.agent(name := shown(arguments, "subagent_type"))
        agent = found.agent.name if found else name
        asked = shown(arguments, "attempts")
        lanes = next((n for n in range(2, MAX_ATTEMPTS + 1) if asked in (f"{n}", f"{n}.0")), 1)
        return Label(f"{agent}: {shown(arguments, 'description')}", "other", agent=agent, lanes=lanes)

    def action(self, call: TaskCall, token: CancelToken) -> Action:
        agent = self._checked_agent(call)
        names = self._tool_names(call, agent)
        self._require_a_tool(call, agent, names)
        intent = Intent(agent=agent.name)
        if (check := call.check.strip()) or call.attempts > 1:
            self._require_a_shell(call, agent, names)
        if check:
            intent = Intent(check, (str(self.workspace.cwd),), agent=agent.name)
        job = LaneJob(agent, call.description, call.prompt, _scope(call, agent), names, check)
        start = functools.partial(self._lanes.build, job, token)
        if call.attempts == 1:
            return Action(lambda: start()[0], intent)
        if not (check or self._lanes.check):
            raise ToolError("attempts needs a check, to choose among them.")
        return Action(lambda: attempts_at(call.attempts, start, notes=True), intent)

    def _require_a_tool(self, call: TaskCall, agent: Agent, names: list[str]) -> None:
        """An agent that was meant to have tools and has none could only guess."""
        listed = agent.tools or (self._settings.lane_controls and call.tools)
        if not listed:
            return
        scope, denied = _scope(call, agent), self.workspace.rules.deny.tools
        tools = self._lanes.toolbox.tools_for(msgspec.structs.replace(self.context, scope=scope))
        usable = (name for name in names if name not in denied and scope.admits(tools[name].access({})))
        if not any(usable):
            why = (
                f"a {call.permission_mode} lane may use none of them" if names else "none of them exists here"
            )
            wanted = ", ".join(tool_list("tools", listed))
            raise ToolError(f"{agent.name} was not started. Its tools are {wanted:.300}, and {why}.")

    def _require_a_shell(self, call: TaskCall, agent: Agent, names: list[str]) -> None:
        """A check is a command, so it is for those who could have run one."""
        if not (self.context.sandbox and call.permission_mode == "worktree") or agent.read_only:
            raise ToolError(
                "check and attempts are only for an agent that edits a worktree, under --sandbox."
            )
        rules, shell = self.workspace.rules, RunShellCommand.name
        if call.check.strip() and (
            shell not in names or shell in rules.deny.tools or shell in rules.ask.tools
        ):
            raise DeniedError(f"{agent.name} may not run commands, so it cannot be given a check.")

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
        known = self._lanes.toolbox.known
        names = tool_names.select(known, agent.tools, agent.disallowed_tools)
        if self._settings.lane_controls and call.tools is not None:
            narrowed = tool_names.select(known, tool_list("tools", call.tools))
            return [name for name in names if name in narrowed]
        return names

    def _spec(self) -> ToolSpec:
        about = (
            "Give a job to an agent. It sees only your prompt and returns one answer. Several calls in one "
            "reply run in parallel. Agents only read; to change anything, set permission_mode to inherit"
        )
        has_shell = "worktree" in self._modes and self.context.sandbox is not None
        if has_shell:
            about += ", or to worktree for parallel work in private copies, with a shell, merged in order"
            about += " if the project's check passes" * bool(self._lanes.check)
        elif "worktree" in self._modes:
            about += ", or to worktree for parallel edits in private copies, with no shell, merged in order"
        agents = [(found.agent.name, found.agent.description) for found in self._catalog.agents]
        schema = schema_of(TaskCall)
        properties = dict(schema["properties"])
        properties["permission_mode"] = properties["permission_mode"] | {"enum": self._modes}
        if len(agents) <= MAX_ENUM:
            properties["subagent_type"] = properties["subagent_type"] | {"enum": self._names}
        if not self._settings.lane_controls:
            del properties["tools"]
        if not has_shell:
            del properties["check"], properties["attempts"]
        about += ". Agents:\n"
        about += describe(agents, LISTING_BYTES - len(about))
        return ToolSpec(self.name, about, schema | {"properties": properties})


def _scope(call: TaskCall, agent: Agent) -> Scope:
    return Scope.READ_ONLY if agent.read_only else _MODES[call.permission_mode][1]
