"""What a lane starts with: its conversation, its model, its tools, its limits and its workspace.

It shares the session's workspace, unless it is a worktree lane, which is an opt-in. It is never given the
prompt's schema: structured output is the root's alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from anvil.catalog.agent import Agent
from anvil.catalog.definitions import FoundAgent
from anvil.catalog.discovery import Catalog
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.model import Model
from anvil.core.results import listed, storable
from anvil.core.seen_files import SeenFiles
from anvil.core.values import Entry, Hint, Text, UserMessage, Value
from anvil.engine.delegation import Delegation
from anvil.engine.history import StoredLane
from anvil.engine.prompt_config import PromptConfig
from anvil.engine.tool_index import ToolIndex
from anvil.engine.transcript import Transcript
from anvil.file_names import escape
from anvil.lanes.checks import Checks
from anvil.mcp.tool import with_server_instructions
from anvil.permissions.policy import Scope
from anvil.prompts.environment import lane_prompt
from anvil.prompts.news import news
from anvil.prompts.tool_descriptions import reviser_for, specs_for, with_tools_on_demand
from anvil.store.session_journal import SessionJournal
from anvil.tools.background import BackgroundCommands
from anvil.tools.registry import FindTools, Toolbox
from anvil.workspace.workspace import Workspace

if TYPE_CHECKING:
    from anvil.lanes.session_changes import SessionChanges
    from anvil.lanes.worktree import LaneWorktree

N = TypeVar("N", int, float)

_FORKED = (
    "[You are now the agent {agent}, started from a copy of the conversation above. Do only the job in this "
    "message: the earlier requests are not yours to finish. Of the tools, you may use {usable}. Only your "
    "last message is delivered, as plain text, so put your whole answer in it.]"
)


class Fork(Value, frozen=True):
    """The root's conversation as of its latest request. A resumed lane began at ``earlier`` entries."""

    config: PromptConfig
    transcript: Transcript  # Its entries stay as they are until the step has ended.
    seen: SeenFiles
    earlier: Sequence[Entry] | None = None

    def copy_into(self, transcript: Transcript) -> None:
        transcript.inherit(self.transcript.entries if self.earlier is None else self.earlier)
        if self.earlier is None:
            transcript.rewritten = self.transcript.rewritten


class LaneJob(Value, frozen=True):
    """What one lane is to do, the tools that it may be given, and the lane that it ``resumes``."""

    agent: Agent
    description: str
    prompt: str
    scope: Scope
    tool_names: Sequence[str]
    check: str = ""
    resumes: StoredLane | None = None
    fork: Fork | None = None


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
        # A cache serves only the model that wrote it, so a fork takes the root's.
        model = self.open_model(replace(agent, model=None) if job.fork else agent)
        settings, transcript = root.settings, Transcript()
        if job.fork:
            job.fork.copy_into(transcript)
        for record in job.resumes.records if job.resumes else ():
            transcript.add(record)
        # A model's own check is added to the user's, and never takes its place.
        to_pass = dict.fromkeys(filter(None, (job.check, *self.checks.commands)))
        checks = replace(self.checks, commands=tuple(to_pass))
        worktree, hints, workspace, sandbox = None, list[Hint](), root.workspace, root.sandbox
        if scope is Scope.ISOLATED:
            worktree, hints = self._open_worktree(job, checks, token, notes)
            workspace, sandbox = worktree.copy.workspace, worktree.copy.sandbox
        commands = BackgroundCommands(root.commands, shares=worktree is None)
        context = replace(root, workspace=workspace, sandbox=sandbox, scope=scope, commands=commands)
        tools = self.toolbox.tools_for(context.for_model(model.traits, transcript.seen))
        admitted = {name: tools[name] for name in job.tool_names if scope.admits(tools[name].access({}))}
        if scope is Scope.READ_ONLY or "run_shell_command" not in admitted:
            admitted.pop("background_command", None)  # It could start none.
        if worktree:
            worktree.is_editor = any(tool.access({}).mutates for tool in admitted.values())
            worktree.running = commands.running
        # A bundled agent's instructions are more than a very small model can follow. A user's are kept.
        instructions = "" if model.traits.is_very_small and found.source == "bundled" else agent.instructions
        system = lane_prompt(model.traits, workspace, self.environment, instructions)
        if checks:
            system += f"\n\n{checks.notice if worktree else checks.mention}"
        # An agent's own budget and deadline count only with lane controls.
        budget, timeout = (agent.token_budget, agent.timeout_secs) if settings.lane_controls else (0, 0)
        config = PromptConfig(
            model,
            with_server_instructions(system, admitted.values()),
            [UserMessage((Text(job.prompt), *hints))],
            admitted,
            max_turns=_lowest(settings.max_turns, agent.max_turns),
            token_budget=_lowest(settings.lane_token_budget, budget),
            reviewers=[worktree.reviewer] if worktree and sandbox and checks else [],
            described=specs_for(model.traits, tools),
            revise=reviser_for(model.traits, admitted),
            out_of_scope=tools.keys() - admitted.keys(),
            max_repeats=settings.max_repeats,
            rules=root.workspace.rules,
            news=news(commands),
            cache_key=f"{root.workspace.cwd}\n{agent.name}",
        )
        if job.fork:
            config = self._forked(self.equip(config, found, workspace), job, job.fork, workspace, checks)
            if not job.resumes:
                transcript.seen.take_from(job.fork.seen, escape(root.workspace.cwd), escape(workspace.cwd))
        else:
            config = self.equip(with_tools_on_demand(config), found, workspace)
        return Delegation(
            agent.name,
            job.description,
            storable(str(workspace.shown_cwd)),
            config,
            scope,
            transcript,
            timeout=_lowest(settings.lane_timeout_secs, timeout),
            worktree=worktree,
            most_repairs=settings.repairs,
            name=job.resumes.name if job.resumes else None,
            is_numbered=notes and settings.resumes_lanes,
        )

    def _forked(
        self, config: PromptConfig, job: LaneJob, fork: Fork, workspace: Workspace, checks: Checks
    ) -> PromptConfig:
        """Give a lane the root's prefix. What is its own follows as a message, and it keeps its own tools."""
        parent = fork.config
        searches = {n: tool for n, tool in parent.tools.items() if isinstance(tool, FindTools | ToolIndex)}
        refused = [name for name in parent.tools if name not in config.tools and name not in searches]
        if len(config.tools) < len(refused):
            usable = f"only {listed(list(config.tools), 50) or 'none'}"
        else:
            usable = f"all but {listed(refused, 50)}"
        lines = [_FORKED.format(agent=job.agent.name, usable=usable), job.agent.instructions]
        if workspace.shown_cwd != self.toolbox.context.workspace.shown_cwd:
            copy = escape(workspace.shown_cwd)
            lines.append(f"You now work in a private copy, {copy}. Use relative paths.")
        if checks:
            lines.append(checks.notice if job.scope is Scope.ISOLATED else checks.mention)
        request, *rest = config.opening
        if isinstance(request, UserMessage) and not job.resumes:
            request = UserMessage((*request.parts, Hint(storable("\n\n".join(filter(None, lines))))))
        return replace(
            config,
            system=parent.system,
            opening=[request, *rest],
            tools={**config.tools, **searches},
            out_of_scope=refused,
            inherited_specs=parent.specs,
            on_demand=parent.on_demand,
            changes=parent.changes,
            cache_key=parent.cache_key,
        )

    def _open_worktree(
        self, job: LaneJob, checks: Checks, token: CancelToken, notes: bool
    ) -> tuple[LaneWorktree, list[Hint]]:
        """Open the lane's copy. One that is resumed gets its kept change, and is told so."""
        from anvil.lanes.worktree import LaneWorktree

        try:
            changes = self.changes()
            worktree = LaneWorktree(changes, checks, job.agent.name, job.description, token, notes=notes)
            return worktree, [Hint(worktree.resume(job.resumes.kept))] if job.resumes else []
        except (OSError, ToolError) as error:
            cause = escape(str(error)).removesuffix(".")
            advice = "" if self.toolbox.context.sandbox else " Use permission_mode inherit instead."
            raise ToolError(f"No worktree could be made: {cause}.{advice}") from None


def _lowest(*limits: N) -> N:
    """Return the tightest limit, where zero means none. So an agent can lower a limit, and never raise it."""
    return min(filter(None, limits), default=limits[0])
