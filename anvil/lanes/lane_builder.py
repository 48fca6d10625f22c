"""What a lane starts with: a fresh transcript, its model, its tools and its workspace.

It shares the session's workspace, unless it is a worktree lane, which is an opt-in. It is never given the
prompt's schema: structured output is the root's alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import msgspec

from anvil.catalog.agent import Agent
from anvil.catalog.agent_discovery import Catalog, FoundAgent
from anvil.core.cancel_token import CancelToken
from anvil.core.model import Model
from anvil.core.results import storable
from anvil.core.seen_files import SeenFiles
from anvil.core.values import Text, UserMessage, Value
from anvil.engine.prompt_config import Delegation, PromptConfig
from anvil.lanes.limits import limits_of
from anvil.mcp.tool import with_server_instructions
from anvil.permissions.policy import Scope
from anvil.prompts.check import CheckReviewer, Checks
from anvil.prompts.read_first import reviser_for
from anvil.prompts.system_prompt import lane_prompt
from anvil.prompts.tool_descriptions import specs_for
from anvil.tools.commands import Shell
from anvil.tools.toolbox import Toolbox
from anvil.workspace.workspace import Workspace

if TYPE_CHECKING:
    from anvil.lanes.worktrees.worktree import Worktree


class LaneJob(Value, frozen=True):
    """What one lane is to do, and the names of the tools that it may be given."""

    agent: Agent
    description: str
    prompt: str
    scope: Scope
    tool_names: Sequence[str]
    check: str = ""


class LaneBuilder(Value, frozen=True):
    """Makes the lanes of one prompt. ``check`` is the user's, and ``equip`` adds the team's hooks."""

    catalog: Catalog
    toolbox: Toolbox
    open_model: Callable[[Agent], Model]
    open_worktree: Callable[[Checks, CancelToken], Worktree]
    environment: str
    check: str | None
    equip: Callable[[PromptConfig, FoundAgent, Workspace], PromptConfig]

    def build(
        self, job: LaneJob, token: CancelToken, *, notes: bool = True
    ) -> tuple[Delegation, Worktree | None]:
        agent, scope, root = job.agent, job.scope, self.toolbox.context
        found = self.catalog.agent(agent.name) or FoundAgent(agent, None, "code")
        model, limits = self.open_model(agent), limits_of(agent, root.settings)
        # A model's own check is added to the user's, and never takes its place.
        commands = dict.fromkeys(filter(None, (job.check, self.check)))
        checks = Checks(tuple(commands), root.settings.check_timeout_secs)
        worktree = self.open_worktree(checks, token) if scope is Scope.ISOLATED else None
        workspace = worktree.workspace if worktree else root.workspace
        sandbox = worktree.sandbox if worktree else root.sandbox
        context = msgspec.structs.replace(root, workspace=workspace, sandbox=sandbox, scope=scope)
        tools = self.toolbox.tools_for(context.for_model(model.traits, seen := SeenFiles()))
        admitted = {name: tools[name] for name in job.tool_names if scope.admits(tools[name].access({}))}
        # What a check writes is thrown away, so that none of it lands.
        run_checks = functools.partial(checks.run, Shell(workspace, sandbox, read_only=True))
        # Those of the bundled agents are more than a very small model can follow. A user's are kept.
        instructions = "" if model.traits.is_very_small and found.source == "bundled" else agent.instructions
        system = lane_prompt(model.traits, workspace, self.environment, instructions)
        config = PromptConfig(
            model,
            with_server_instructions(system, admitted.values()),
            [UserMessage((Text(job.prompt),))],
            admitted,
            max_turns=limits.max_turns,
            token_budget=limits.token_budget,
            reviewers=[CheckReviewer(run_checks)] if worktree and sandbox and checks else [],
            described=specs_for(model.traits, tools),
            revise=reviser_for(model.traits, admitted),
            out_of_scope=tools.keys() - admitted.keys(),
            max_repeats=root.settings.max_repeats,
            rules=root.workspace.rules,
        )
        lane = Delegation(
            agent.name,
            job.description,
            storable(str(workspace.shown_cwd)),
            self.equip(config, found, workspace),
            scope,
            finish=lambda outcome: worktree.finish(agent.name, outcome, notes=notes) if worktree else outcome,
            timeout=limits.timeout_secs,
            seen=seen,
        )
        return lane, worktree
