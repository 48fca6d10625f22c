"""``activate_skill``: loads a skill's instructions, and opens its folder for reading."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from actors.cancel import CancelToken
from actors.errors import ToolError
from actors.model import ToolSpec
from actors.records import Outcome
from actors.tool import Action, Arguments, Label
from anvil.catalog.definitions import Skill
from anvil.catalog.listing import describe
from anvil.tools.base import BuiltinTool, field, parameters, shown

LISTING_BYTES = 8_000


def skill_text(skill: Skill, arguments: str = "") -> str:
    """What the model reads when it activates a skill, or when the user types ``/name arguments``."""
    body = skill.body.replace("$ARGUMENTS", arguments)
    if arguments and "$ARGUMENTS" not in skill.body:
        body += f"\n\nArguments: {arguments}"
    origin = (
        f"Its instructions are in {skill.folder}/SKILL.md, and paths in them are relative to that folder."
    )
    return f"Follow the skill {skill.name}. {origin}\n\n{body}"


class Activation(msgspec.Struct, frozen=True):
    name: str


class ActivateSkill(BuiltinTool[Activation]):
    shape = Activation

    def __init__(self, skills: Sequence[Skill], allow_reading: Callable[[Path], None]) -> None:
        self._skills = {skill.name: skill for skill in skills if skill.model_may_use}
        self._allow_reading = allow_reading
        listing = describe([(name, skill.description) for name, skill in self._skills.items()], LISTING_BYTES)
        self.spec = ToolSpec(
            "activate_skill",
            f"Load a skill's instructions before you start a job that it covers. Skills:\n{listing}",
            parameters("name", name=field("string")),
        )

    def label(self, arguments: Arguments) -> Label:
        return Label(f"Use skill {shown(arguments, 'name')}", "read")

    def plan(self, call: Activation, token: CancelToken) -> Action:
        skill = self._skills.get(call.name)
        if skill is None:
            raise ToolError(f"There is no skill {call.name!r}. Valid names: {', '.join(self._skills)}.")

        def run() -> Outcome:
            self._allow_reading(Path(skill.folder))
            return Outcome(skill_text(skill))

        return Action(run)
