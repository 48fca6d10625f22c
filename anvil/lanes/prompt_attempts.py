"""``--attempts``: a whole prompt as a worktree task, which Anvil calls in the model's place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from anvil.catalog.agent import Agent
from anvil.core.cancel_token import CancelToken
from anvil.core.model import ToolSpec
from anvil.core.tool import Access, Action, Arguments, Label
from anvil.core.values import Entry, UserMessage, Value
from anvil.engine.prompt_config import Delegation
from anvil.lanes.attempts import attempts_at
from anvil.lanes.lane_builder import LaneBuilder, LaneJob
from anvil.mcp.tool import with_server_instructions
from anvil.permissions.policy import Scope
from anvil.tools.registry import TASK

if TYPE_CHECKING:
    from anvil.lanes.worktrees.worktree import Worktree

_AGENT = Agent(
    "attempt", "One attempt at the whole prompt.", "Do what the user asks.", project_instructions=True
)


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
        return Action(lambda: attempts_at(self.count, lambda: self._start(token), notes=False))

    def _start(self, token: CancelToken) -> tuple[Delegation, Worktree | None]:
        every_tool = [tool.name for tool in self.lanes.toolbox.known]
        job = LaneJob(_AGENT, "the prompt", "", Scope.ISOLATED, every_tool)
        lane, worktree = self.lanes.build(job, token, notes=False)
        asked = [
            n for n, entry in enumerate(self.entries) if isinstance(entry, UserMessage) and entry.is_request
        ]
        start = asked[-1] if asked else 0
        # Whatever else follows the request is an earlier round of attempts, which a kill cut short.
        opening = [entry for entry in self.entries[start:] if isinstance(entry, UserMessage)]
        system = with_server_instructions(self.system, lane.config.tools.values())
        config = replace(
            lane.config,
            system=system,
            max_turns=self.max_turns,
            opening=opening,
            history=self.entries[:start],
        )
        return replace(lane, config=config), worktree
