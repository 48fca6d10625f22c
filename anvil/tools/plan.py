"""``update_plan``."""

from __future__ import annotations

import msgspec

from anvil.core.cancel_token import CancelToken
from anvil.core.tool import Access, Action, Arguments, Label
from anvil.core.values import Outcome, PlanStep
from anvil.tools.base import BuiltinTool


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
