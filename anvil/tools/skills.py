"""``activate_skill``: loads a skill's instructions, and opens its folder for reading."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec

from actors.cancel import CancelToken
from actors.errors import ToolError
from actors.model import ToolSpec
from actors.records import Entry, Hint, Outcome, UserMessage
from actors.tool import Action, Arguments, Label
from anvil.catalog.definitions import Skill
from anvil.catalog.listing import describe
from anvil.tools.base import BuiltinTool, field, parameters, shown

LISTING_BYTES = 8_000
_OPENING = "Follow the skill "


def skill_text(skill: Skill, arguments: str = "") -> str:
    """What the model reads when it activates a skill, or when the user types ``/name arguments``."""
    body = skill.body.replace("$ARGUMENTS", arguments)
    if arguments and "$ARGUMENTS" not in skill.body:
        body += f"\n\nArguments: {arguments}"
    return f"{heading(skill)}\n\n{body}"


def heading(skill: Skill) -> str:
    return (
        f"{_OPENING}{skill.name}. Its instructions are in {skill.folder}/SKILL.md, "
        "and paths in them are relative to that folder."
    )


def headings_in(entries: Iterable[Entry]) -> set[str]:
    """The headings of the skills that a conversation has activated."""
    texts: list[str] = []
    for entry in entries:
        if isinstance(entry, UserMessage):
            texts += [part.text for part in entry.parts if isinstance(part, Hint)]
        else:
            calls = {call.id for call in entry.reply.calls if call.name == "activate_skill"}
            texts += [result.text for result in entry.results if result.call_id in calls]
    return {text.partition("\n\n")[0] for text in texts if text.startswith(_OPENING)}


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
