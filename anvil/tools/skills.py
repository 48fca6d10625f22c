"""``activate_skill``: finds a skill, loads its instructions, and opens its files for reading."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

import msgspec

from anvil.catalog.agent import describe
from anvil.catalog.definitions import Skill
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.model import ToolSpec
from anvil.core.results import storable
from anvil.core.tool import Action, Arguments, Intent, Label
from anvil.core.values import Outcome, SkillActivated
from anvil.tools.base import BuiltinTool, ToolContext, shown
from anvil.workspace.workspace import Workspace

LISTING_BYTES = 8_000
BYTES_FOR_EACH = 150  # More skills get a longer listing, up to MAX_LISTING_BYTES.
MAX_LISTING_BYTES = 32_000
MAX_FOUND = 8

Described = TypeVar("Described", bound=Skill | ToolSpec)


def activation(skill: Skill, workspace: Workspace, arguments: str = "") -> SkillActivated:
    """Return what the model reads when it activates a skill, or when the user types ``/name arguments``."""
    from anvil.catalog.template import Template

    variables = {**skill.owner.variables(str(workspace.root)), "CLAUDE_SKILL_DIR": skill.folder}
    numbers = skill.takes_numbers
    template = Template(arguments, variables, skill.names, numbers_in_prose=numbers, numbers_in_code=numbers)
    body = template.text(skill.body)
    if arguments and not template.used_arguments:
        body += f"\n\nArguments: {arguments}"
    heading = (
        f"Follow the skill {skill.name}. Its instructions are in {skill.folder}/SKILL.md, "
        "and paths in them are relative to that folder."
    )
    return SkillActivated(skill.name, storable(skill.folder), storable(f"{heading}\n\n{body}"))


def open_files(skill: Skill, workspace: Workspace) -> None:
    workspace.allow_reading(Path(skill.folder))
    if skill.owner.plugin:
        workspace.allow_reading(Path(skill.owner.folder))


class SkillCall(msgspec.Struct, frozen=True):
    name: str


class ActivateSkill(BuiltinTool[SkillCall]):
    name = "activate_skill"
    call_type = SkillCall

    def __init__(self, context: ToolContext) -> None:
        super().__init__(context)
        self._skills = {skill.name: skill for skill in context.skills if skill.model_may_use}
        budget = min(max(LISTING_BYTES, BYTES_FOR_EACH * len(self._skills)), MAX_LISTING_BYTES)
        listing = describe([(name, skill.description) for name, skill in self._skills.items()], budget)
        about = "Load a skill's instructions before you start a job that it covers."
        if len(self._skills) > MAX_FOUND:
            about += " To search them in full, give a few words as name."
        self.description = f"{about} Skills:\n{listing}"

    @classmethod
    def is_offered(cls, context: ToolContext) -> bool:
        return any(skill.model_may_use for skill in context.skills)

    def label(self, arguments: Arguments) -> Label:
        return Label(f"Use skill {shown(arguments, 'name')}", "read")

    def action(self, call: SkillCall, token: CancelToken) -> Action:
        skill = self._skills.get(call.name) or self._of_plugin(call.name)
        if skill is None:
            return self._search(call.name)

        def run() -> Outcome:
            open_files(skill, self.workspace)
            activated = activation(skill, self.workspace)
            return Outcome(activated.instructions, skill=activated)

        return Action(run, Intent(skill=skill.name))

    def _of_plugin(self, name: str) -> Skill | None:
        """Find a plugin's skill by ``plugin:name``, as published texts call it."""
        return next((s for s in self._skills.values() if f"{s.owner.plugin}:{s.name}" == name), None)

    def _search(self, words: str) -> Action:
        if len(self._skills) <= MAX_FOUND:
            raise ToolError(f"There is no skill {words!r:.100}. Valid names: {', '.join(self._skills)}.")
        if not (found := best_matches(words, self._skills.values())):
            raise ToolError(f"There is no skill {words!r:.100}, and none is described with those words.")
        listing = describe([(skill.name, skill.description) for skill in found], LISTING_BYTES)
        text = f"No skill was loaded. These fit best; call again with a name:\n{listing}"
        return Action(lambda: Outcome(text))


def best_matches(query: str, skills: Collection[Described]) -> list[Described]:
    """Rank skills or tools. A rare word counts for more than a common one, and twice as much in a name."""
    wanted = _stems(query)
    hits = [(_stems(skill.name) & wanted, _stems(skill.description) & wanted) for skill in skills]
    spread = Counter(stem for in_name, in_text in hits for stem in in_name | in_text)
    weight = {stem: math.log(1 + len(skills) / count) for stem, count in spread.items()}
    scores = [math.fsum(weight[stem] for stem in (*name, *name, *text)) for name, text in hits]
    ranked = sorted(zip(scores, skills, strict=True), key=lambda pair: -pair[0])
    return [skill for score, skill in ranked[:MAX_FOUND] if score]


def _stems(text: str) -> set[str]:
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)  # So getInvoice also counts as two words.
    words = re.findall(r"[^\W_]+", f"{text} {parted}".casefold())
    return {re.sub(r"(?<=\w{3})(?:ing|ions?|ed|e?s|e)$", "", word) for word in words}
