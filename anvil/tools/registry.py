"""The one list of built-in tools, in the order in which a model is offered them."""

from __future__ import annotations

from typing import Any

import msgspec

from anvil.core.cancel_token import CancelToken
from anvil.core.tool import Access, Action, Arguments, Label
from anvil.core.values import Outcome, PlanStep
from anvil.tools.base import BuiltinTool, ToolContext
from anvil.tools.git_inspect import GitInspect
from anvil.tools.read import ListDirectory, ReadFile
from anvil.tools.search import FindFiles, GrepSearch
from anvil.tools.shell import BackgroundCommand, RunShellCommand
from anvil.tools.skills import ActivateSkill
from anvil.tools.web.tools import WebFetch, WebSearch
from anvil.tools.write import Edit, WriteFile


class PlanCall(msgspec.Struct):
    plan: tuple[PlanStep, ...]


class UpdatePlan(BuiltinTool[PlanCall]):
    call_type = PlanCall
    usual_access = Access.INTERNAL
    name = "update_plan"
    description = "Show the user your whole plan for a long job."

    def label(self, arguments: Arguments) -> Label:
        return Label("Update the plan", "think")

    def action(self, call: PlanCall, token: CancelToken) -> Action:
        return Action(lambda: Outcome("Plan updated.", plan=call.plan))


TOOLS: tuple[type[BuiltinTool[Any]], ...] = (
    ReadFile,
    ListDirectory,
    FindFiles,
    GrepSearch,
    GitInspect,
    WriteFile,
    Edit,
    RunShellCommand,
    BackgroundCommand,
    UpdatePlan,
    WebSearch,
    WebFetch,
    ActivateSkill,
)
TASK = "task"  # Only the root has it. It is in ``anvil.lanes``, since it hands the others on.
BUILT_IN = (*(tool.name for tool in TOOLS), TASK)


def built_in_tools(context: ToolContext) -> dict[str, BuiltinTool[Any]]:
    return {tool.name: tool(context) for tool in TOOLS if tool.is_offered(context)}
