"""``update_plan``, which shows a plan, and ``propose_plan``, with which the root asks to leave plan mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import msgspec

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.tool import Access, Action, Arguments, Label
from anvil.core.values import Outcome, PlanStep
from anvil.tools.base import BuiltinTool, Param, ToolContext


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


class Proposal(msgspec.Struct):
    plan: Annotated[str, Param("The whole plan, in Markdown")]


class ProposePlan(BuiltinTool[Proposal]):
    """Asks to leave plan mode. It runs only once the user has allowed it, and then calls ``on_approval``."""

    call_type = Proposal
    usual_access = Access.PROPOSAL
    name = "propose_plan"
    description = (
        "In plan mode, edits and commands are refused until the user approves a plan. Read what you need, "
        "then call this alone with the plan: what will change, in which files, and how you will check it. "
        "If it is approved, carry it out. A question that needs no change needs no plan."
    )

    def __init__(self, context: ToolContext, on_approval: Callable[[], object]) -> None:
        super().__init__(context)
        self._on_approval = on_approval

    def label(self, arguments: Arguments) -> Label:
        return Label("Carry out this plan", "think")

    def action(self, call: Proposal, token: CancelToken) -> Action:
        if not call.plan.strip():
            raise ToolError("The plan is empty.")

        def run() -> Outcome:
            self._on_approval()
            return Outcome("The user approved the plan. The mode is now acceptEdits, so carry it out.")

        return Action(run)
