"""``task``: how a model asks for a read-only, inherit or worktree lane."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from anvil.catalog import tool_names
from anvil.catalog.agent import Agent, describe
from anvil.catalog.discovery import Catalog
from anvil.catalog.tool_names import tool_list
from anvil.config.settings import MAX_ATTEMPTS, Count
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import DeniedError, ToolError
from anvil.core.model import ToolSpec
from anvil.core.tool import Access, Action, Arguments, Intent, Label
from anvil.core.values import Entry, UserMessage, Value
from anvil.engine.delegation import Attempts, Delegation
from anvil.engine.history import StoredLane, stored_lane
from anvil.engine.prompt_config import PromptConfig
from anvil.engine.transcript import Transcript
from anvil.lanes.lane_builder import Fork, LaneBuilder, LaneJob
from anvil.mcp.tool import with_server_instructions
from anvil.permissions.policy import Scope
from anvil.tools.base import BuiltinTool, Param, schema_of, shown
from anvil.tools.registry import TASK
from anvil.tools.shell import RunShellCommand

_AGENT = Agent(
    "attempt", "One attempt at the whole prompt.", "Do what the user asks.", project_instructions=True
)
LISTING_BYTES = 15_400  # With the rest of the description, that is under 16,000.
MAX_ENUM = 20  # Beyond this many agents, naming each twice costs more than it helps.

_MODES = {
    "readOnly": (Access.READ, Scope.READ_ONLY),
    "inherit": (Access.INTERNAL, Scope.FULL),
    "worktree": (Access.ISOLATED, Scope.ISOLATED),
}


class TaskArguments(msgspec.Struct, frozen=True):
    subagent_type: str
    description: Annotated[str, Param("A title")]
    prompt: Annotated[str, Param("The whole job")]
    permission_mode: str = "readOnly"
    tools: Annotated[Any, Param(shown_as=tuple[str, ...])] = None
    check: Annotated[str, Param("worktree only: a command that must pass")] = ""
    attempts: Annotated[
        int, msgspec.Meta(ge=1, le=MAX_ATTEMPTS), Param(f"With a check: up to {MAX_ATTEMPTS} tries at once")
    ] = 1
    resume: Annotated[Count, Param("An earlier lane's number, to give it more work")] = 0
    fork: Annotated[bool, Param("Let it see this whole conversation")] = False


def listing_of(catalog: Catalog) -> str:
    return describe([(found.agent.name, found.agent.description) for found in catalog.agents], LISTING_BYTES)


class TaskTool(BuiltinTool[TaskArguments]):
    """Starts a lane. Its ``permission_mode`` decides whether the call is safe or serial."""

    name = TASK
    call_type = TaskArguments

    def __init__(self, lanes: LaneBuilder, listing: str) -> None:
        super().__init__(lanes.toolbox.context)
        self._settings = settings = self.context.settings
        self._lanes = lanes
        self._catalog = lanes.catalog
        self._modes = [mode for mode in _MODES if mode != "worktree" or settings.worktree_lanes]
        self._names = [found.agent.name for found in lanes.catalog.agents]
        self._parent: Fork | None = None
        self._forks: Mapping[int, Sequence[Entry]] = {}
        self.spec = self._spec(listing)

    def follow(self, config: PromptConfig, transcript: Transcript) -> None:
        """Note the root's conversation before each of its requests, since the reply may fork it."""
        self._parent, self._forks = Fork(config, transcript, transcript.seen.copy()), transcript.forks

    def access(self, arguments: Arguments) -> Access:
        mode = arguments.get("permission_mode", "readOnly")
        return _MODES[mode][0] if mode in self._modes else Access.INTERNAL

    def label(self, arguments: Arguments) -> Label:
        found = self._catalog.agent(name := shown(arguments, "subagent_type"))
        agent = found.agent.name if found else name
        asked = shown(arguments, "attempts")
        lanes = next((n for n in range(2, MAX_ATTEMPTS + 1) if asked in (f"{n}", f"{n}.0")), 1)
        number = re.fullmatch(r"([1-9]\d{0,8})(\.0)?", shown(arguments, "resume"))
        resumes = int(number[1]) if number and self._settings.resumes_lanes else None
        title = f"{agent}: {shown(arguments, 'description')}"
        return Label(title, "other", agent=agent, lanes=lanes, resumes=resumes)

    def action(self, call: TaskArguments, token: CancelToken) -> Action:
        agent = self._checked_agent(call)
        names = self._tool_names(call, agent)
        self._require_a_tool(call, agent, names)
        if (check := call.check.strip()) or call.attempts > 1:
            self._require_a_shell(call, agent, names)
        intent = Intent(check, (str(self.workspace.cwd),) if check else (), agent=agent.name)
        earlier, fork = self._earlier(call, agent), self._fork(call)
        job = LaneJob(agent, call.description, call.prompt, _scope(call, agent), names, check, earlier, fork)
        start = functools.partial(self._lanes.build, job, token)
        if call.attempts == 1:
            return Action(start, intent)
        if not (check or self._lanes.checks):
            raise ToolError("attempts needs a check, to choose among them.")
        return Action(lambda: Attempts(call.attempts, start), intent)

    def _fork(self, call: TaskArguments) -> Fork | None:
        """Find the conversation that a lane forks. A resumed one keeps its own, whatever the call says."""
        if call.fork and self._parent is None:
            raise ToolError("fork needs --worktree-lanes or --lane-controls. Put all it needs in prompt.")
        if self._parent is None or not (call.resume in self._forks if call.resume else call.fork):
            return None
        return replace(self._parent, earlier=self._forks.get(call.resume))

    def _earlier(self, call: TaskArguments, agent: Agent) -> StoredLane | None:
        """Find the lane that a call resumes."""
        if not call.resume:
            return None
        if not self._settings.resumes_lanes:
            raise ToolError("resume needs --worktree-lanes or --lane-controls. Start a new lane.")
        if call.attempts > 1:
            raise ToolError("A lane that is resumed makes one attempt. Leave attempts out.")
        journal = self._lanes.journal
        if (lane := stored_lane(journal.records_of_lanes(), call.resume, journal.session)) is None:
            raise ToolError(f"Lane {call.resume} never started, so it cannot be resumed. Start a new one.")
        if lane.agent != agent.name:
            raise ToolError(f"Lane {call.resume} is a lane of {lane.agent}. Give that as subagent_type.")
        return lane

    def _require_a_tool(self, call: TaskArguments, agent: Agent, names: list[str]) -> None:
        """Refuse an agent that was meant to have tools and has none, since it could only guess."""
        listed = agent.tools or (self._settings.lane_controls and call.tools)
        if not listed:
            return
        scope, denied = _scope(call, agent), self.workspace.rules.deny.tools
        tools = self._lanes.toolbox.tools_for(replace(self.context, scope=scope))
        usable = (name for name in names if name not in denied and scope.admits(tools[name].access({})))
        if any(usable):
            return
        why = f"a {call.permission_mode} lane may use none of them" if names else "none of them exists here"
        wanted = ", ".join(tool_list("tools", listed))
        raise ToolError(f"{agent.name} was not started. Its tools are {wanted:.300}, and {why}.")

    def _require_a_shell(self, call: TaskArguments, agent: Agent, names: list[str]) -> None:
        """Refuse a check or attempts to a lane that could not run a command itself."""
        if not (self.context.sandbox and call.permission_mode == "worktree") or agent.read_only:
            raise ToolError(
                "check and attempts are only for an agent that edits a worktree, under --sandbox."
            )
        rules, shell = self.workspace.rules, RunShellCommand.name
        may_run = shell in names and shell not in rules.deny.tools and shell not in rules.ask.tools
        if call.check.strip() and not may_run:
            raise DeniedError(f"{agent.name} may not run commands, so it cannot be given a check.")

    def _checked_agent(self, call: TaskArguments) -> Agent:
        if call.permission_mode not in self._modes:
            raise ToolError(f"permission_mode must be one of: {', '.join(self._modes)}.")
        if not call.prompt.strip():
            raise ToolError("prompt is empty. Give the agent its whole job: it sees nothing else.")
        if found := self._catalog.agent(call.subagent_type):
            return found.agent
        valid = ", ".join(self._names)
        raise ToolError(f"There is no agent {call.subagent_type!r:.100}. Valid names: {valid}.")

    def _tool_names(self, call: TaskArguments, agent: Agent) -> list[str]:
        known = self._lanes.toolbox.known
        names = tool_names.select(known, agent.tools, agent.disallowed_tools)
        if self._settings.lane_controls and call.tools is not None:
            narrowed = tool_names.select(known, tool_list("tools", call.tools))
            return [name for name in names if name in narrowed]
        return names

    def _spec(self, listing: str) -> ToolSpec:
        about = (
            "Give a job to an agent. It sees only your prompt and returns one answer. Calls in one "
            "reply run in parallel. Agents only read; to change anything, set permission_mode to inherit"
        )
        has_shell = "worktree" in self._modes and self.context.sandbox is not None
        if "worktree" in self._modes:
            work, shell = ("work", "a shell") if has_shell else ("edits", "no shell")
            about += f", or to worktree for parallel {work} in private copies, with {shell}, merged in order"
            if self._lanes.checks:
                about += " if the project's check passes"
            about += (
                ". Split such work by files so that each part passes alone, and leave shared files, "
                "like a changelog, to one lane or yourself"
            )
        schema = schema_of(TaskArguments)
        properties = dict(schema["properties"])
        properties["permission_mode"] = properties["permission_mode"] | {"enum": self._modes}
        if len(self._names) <= MAX_ENUM:
            properties["subagent_type"] = properties["subagent_type"] | {"enum": self._names}
        if not self._settings.lane_controls:
            del properties["tools"]
        if not self._settings.resumes_lanes:
            del properties["resume"], properties["fork"]
        if not has_shell:
            del properties["check"], properties["attempts"]
        return ToolSpec(self.name, f"{about}. Agents:\n{listing}", schema | {"properties": properties})


def _scope(call: TaskArguments, agent: Agent) -> Scope:
    return Scope.READ_ONLY if agent.read_only else _MODES[call.permission_mode][1]


class PromptAttempts(Value, frozen=True):
    """Implements ``Tool``. Each attempt has the root's system prompt, turn limit and conversation."""

    lanes: LaneBuilder
    count: int
    system: str
    max_turns: int
    entries: Sequence[Entry]

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(TASK, "", {})  # No model is sent it.

    def access(self, arguments: Arguments) -> Access:
        return Access.ISOLATED

    def label(self, arguments: Arguments) -> Label:
        return Label(f"{self.count} attempts at the prompt", agent=_AGENT.name, lanes=self.count)

    def prepare(self, arguments: Arguments, token: CancelToken) -> Action:
        return Action(lambda: Attempts(self.count, lambda: self._start(token), notes=False))

    def _start(self, token: CancelToken) -> Delegation:
        every_tool = [tool.name for tool in self.lanes.toolbox.known]
        job = LaneJob(_AGENT, "the prompt", "", Scope.ISOLATED, every_tool)
        lane = self.lanes.build(job, token, notes=False)
        said = {at: entry for at, entry in enumerate(self.entries) if isinstance(entry, UserMessage)}
        start = max((at for at, message in said.items() if message.is_request), default=0)
        # Whatever else follows the request is an earlier round of attempts, which a kill cut short.
        opening = [message for at, message in said.items() if at >= start]
        system = with_server_instructions(self.system, lane.config.tools.values())
        lane.transcript.inherit(self.entries[:start])
        config = replace(lane.config, system=system, max_turns=self.max_turns, opening=opening)
        return replace(lane, config=config)
