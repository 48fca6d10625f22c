"""What a lane starts with: its conversation, its model, its tools, its limits and its workspace.

It shares the session's workspace, unless it is a worktree lane, which is an opt-in. It is never given the
prompt's schema: structured output is the root's alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from anvil.catalog.agent import Agent
from anvil.catalog.agent_discovery import Catalog, FoundAgent
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.model import Model
from anvil.core.results import storable
from anvil.core.values import Hint, Text, UserMessage, Value
from anvil.engine.delegation import Delegation
from anvil.engine.history import StoredLane
from anvil.engine.prompt_config import PromptConfig
from anvil.engine.transcript import Transcript
from anvil.file_names import escape
from anvil.lanes.checks import Checks
from anvil.lanes.session_changes import SessionChanges
from anvil.lanes.worktree import LaneWorktree
from anvil.mcp.tool import with_server_instructions
from anvil.permissions.policy import Scope
from anvil.prompts.environment import lane_prompt
from anvil.prompts.read_first import reviser_for
from anvil.prompts.tool_descriptions import specs_for
from anvil.store.session_journal import SessionJournal
from anvil.tools.toolbox import Toolbox
from anvil.workspace.workspace import Workspace

N = TypeVar("N", int, float)


class LaneJob(Value, frozen=True):
    """What one lane is to do, the tools that it may be given, and the lane that it ``resumes``."""

    agent: Agent
    description: str
    prompt: str
    scope: Scope
    tool_names: Sequence[str]
    check: str = ""
    resumes: StoredLane | None = None


class LaneBuilder(Value, frozen=True):
    """Makes the lanes of one prompt. ``checks`` are the user's, and ``equip`` adds hooks and instructions."""

    catalog: Catalog
    toolbox: Toolbox
    open_model: Callable[[Agent], Model]
    changes: Callable[[], SessionChanges]
    journal: SessionJournal
    environment: str
    checks: Checks
    equip: Callable[[PromptConfig, FoundAgent, Workspace], PromptConfig]

    def build(self, job: LaneJob, token: CancelToken, *, notes: bool = True) -> Delegation:
        agent, scope, root = job.agent, job.scope, self.toolbox.context
        found = self.catalog.agent(agent.name) or FoundAgent(agent, None, "code")
        model, settings, transcript = self.open_model(agent), root.settings, Transcript()
        for record in job.resumes.records if job.resumes else ():
            transcript.add(record)
        # A model's own check is added to the user's, and never takes its place.
        checks = replace(
            self.checks, commands=tuple(dict.fromkeys(filter(None, (job.check, *self.checks.commands))))
        )
        worktree, hints = (
            self._open_worktree(job, checks, token, notes) if scope is Scope.ISOLATED else (None, [])
        )
        workspace = worktree.copy.workspace if worktree else root.workspace
        sandbox = worktree.copy.sandbox if worktree else root.sandbox
        context = replace(root, workspace=workspace, sandbox=sandbox, scope=scope)
        tools = self.toolbox.tools_for(context.for_model(model.traits, transcript.seen))
        admitted = {name: tools[name] for name in job.tool_names if scope.admits(tools[name].access({}))}
        if worktree:
            worktree.is_editor = any(tool.access({}).mutates for tool in admitted.values())
        # Those of the bundled agents are more than a very small model can follow. A user's are kept.
        instructions = "" if model.traits.is_very_small and found.source == "bundled" else agent.instructions
        system = lane_prompt(model.traits, workspace, self.environment, instructions)
        if checks:
            system += f"\n\n{checks.notice if worktree else checks.mention}"
        is_controlled = settings.lane_controls  # Only then do an agent's own budget and deadline count.
        config = PromptConfig(
            model,
            with_server_instructions(system, admitted.values()),
            [UserMessage((Text(job.prompt), *hints))],
            admitted,
            max_turns=_lowest(settings.max_turns, agent.max_turns),
            token_budget=_lowest(settings.lane_token_budget, agent.token_budget * is_controlled),
            reviewers=[worktree.reviewer] if worktree and sandbox and checks else [],
            described=specs_for(model.traits, tools),
            revise=reviser_for(model.traits, admitted),
            out_of_scope=tools.keys() - admitted.keys(),
            max_repeats=settings.max_repeats,
            rules=root.workspace.rules,
        )
        return Delegation(
            agent.name,
            job.description,
            storable(str(workspace.shown_cwd)),
            self.equip(config, found, workspace),
            scope,
            transcript,
            timeout=_lowest(settings.lane_timeout_secs, agent.timeout_secs * is_controlled),
            worktree=worktree,
            most_repairs=settings.repairs,
            name=job.resumes.name if job.resumes else None,
            is_numbered=notes and settings.resumes_lanes,
        )

    def _open_worktree(
        self, job: LaneJob, checks: Checks, token: CancelToken, notes: bool
    ) -> tuple[LaneWorktree, list[Hint]]:
        """Open the lane's copy. One that is resumed gets its kept change, and is told so."""
        from anvil.lanes.worktree import LaneWorktree

        try:
            worktree = LaneWorktree(
                self.changes(), checks, job.agent.name, job.description, token, notes=notes
            )
            return worktree, [Hint(worktree.resume(job.resumes.kept))] if job.resumes else []
        except (OSError, ToolError) as error:
            advice = " Use permission_mode inherit instead." * (self.toolbox.context.sandbox is None)
            raise ToolError(
                f"No worktree could be made: {escape(str(error)).removesuffix('.')}.{advice}"
            ) from None


def _lowest(*limits: N) -> N:
    """Return the tightest limit, where zero means none. So an agent can lower a limit, and never raise it."""
    return min(filter(None, limits), default=limits[0])
