"""``update_plan``."""

from __future__ import annotations

import msgspec

from actors.cancel import CancelToken
from actors.model import ToolSpec
from actors.records import Outcome, PlanStep
from actors.tool import Action, Arguments, Effect, Label
from anvil.tools.base import BuiltinTool, field, parameters

_STEP = parameters(
    "step",
    "status",
    step=field("string"),
    status=field("string", enum=["pending", "in_progress", "completed"]),
)


class PlanCall(msgspec.Struct):
    plan: tuple[PlanStep, ...]


class UpdatePlan(BuiltinTool[PlanCall]):
    shape = PlanCall
    effect = Effect.INTERNAL
    spec = ToolSpec(
        "update_plan",
        "Show the user your whole plan for a long job.",
        parameters("plan", plan=field("array", items=_STEP)),
    )

    def label(self, arguments: Arguments) -> Label:
        return Label("Update the plan", "think")

    def plan(self, call: PlanCall, token: CancelToken) -> Action:
        return Action(lambda: Outcome("Plan updated.", plan=call.plan))
