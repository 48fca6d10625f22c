"""What a model is told between its requests: of changed files and modes, ended commands and nearby rules.

A provider's cache, and Claude's signed reasoning, hold only as long as the system prompt and the tools do. So
those keep the briefing and the mode that the conversation began with, and a change is appended as a message.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import msgspec

from anvil.catalog.instructions import InstructionFile
from anvil.core.cancel_token import CancelToken
from anvil.core.events import Notice
from anvil.core.records import Briefing
from anvil.core.results import storable
from anvil.core.tool import Arguments
from anvil.core.values import Card, Hint, Outcome
from anvil.engine.prompt_config import BriefingChange, CallHooks, News, Screened, StepNotes
from anvil.tools.background import BackgroundCommands
from anvil.tools.registry import TASK
from anvil.tools.skills import ActivateSkill

_INSTRUCTIONS = "[The instruction files have changed. This replaces all that you were told from them before.]"
_AGENTS = "[The agents have changed. This list replaces the earlier one, and task takes each name in it.]"
_SKILLS = "[The skills have changed. This replaces the earlier description of activate_skill.]"
_MODE = "[The permission mode has changed.]"
_MODES = {
    "default": "edits and commands may need the user's approval",
    "acceptEdits": "edits need no approval",
    "readOnly": "edits, and commands that could change anything, are refused",
    "plan": "edits are refused until the user approves a plan",
    "bypassPermissions": "edits and commands need no approval",
}


def kept_briefing(earlier: Briefing | None, now: Briefing) -> Briefing:
    """Return the briefing for the prefix. If a tool has to appear or go, the prefix is lost in any case."""
    if earlier is None or bool(earlier.agents) != bool(now.agents) or (now.skills and not earlier.skills):
        return now
    return earlier


def changes_since(kept: Briefing, now: Briefing, tools: Collection[str]) -> list[BriefingChange]:
    parts = [(_INSTRUCTIONS, kept.instructions, now.instructions)]
    if TASK in tools:
        parts.append((_AGENTS, kept.agents, now.agents))
    if ActivateSkill.name in tools:
        parts.append((_SKILLS, kept.skills, now.skills))
    return [BriefingChange(heading, new or "There are none now.", new == old) for heading, old, new in parts]


def mode_line(mode: str) -> str:
    return f"Permission mode: {mode} ({_MODES[mode]})" if mode in _MODES else ""


def news(commands: BackgroundCommands, first_mode: str = "", mode: Callable[[], str] = str) -> News:
    """Return a ``PromptConfig.news``. The system prompt keeps ``first_mode``, so that it stays cached."""

    def since() -> Iterator[BriefingChange | Hint | Notice]:
        if now := mode():
            yield BriefingChange(_MODE, mode_line(now), now == first_mode)
        for line, text in commands.take_ended():
            yield Notice("info", storable(line))
            yield Hint(storable(text))

    return since


class NearbyInstructions(msgspec.Struct):
    """Gives a model the instructions of a subfolder, or a rule for some paths, once it reads a file there."""

    others: CallHooks | None  # The hooks of the prompt or lane, which this wraps.
    here: str  # Where the prompt or lane works. For a worktree lane, that is a copy of ``cwd``.
    cwd: str
    conditional: Sequence[InstructionFile]  # The files with globs that are known from the start.
    of_folder: Callable[[Path], Sequence[InstructionFile]]  # Reads the files of a folder below ``cwd``.
    _found: dict[str, str] = {}  # By path, so that their order is not that of the workers.

    def before(self, card: Card, arguments: Arguments, token: CancelToken) -> Screened:
        return self.others.before(card, arguments, token) if self.others else Screened(arguments)

    def after(self, card: Card, arguments: Arguments, outcome: Outcome, token: CancelToken) -> Outcome:
        if card.tool == "read_file" and not outcome.failed:
            for path in card.locations:
                self._note(path)
        return self.others.after(card, arguments, outcome, token) if self.others else outcome

    def end_step(self) -> StepNotes:
        notes = self.others.end_step() if self.others else StepNotes()
        if not self._found:
            return notes
        found, self._found = self._found, {}
        nearest_last = sorted(found, key=lambda path: (path.count("/"), path))
        return StepNotes([*notes.hints, *map(found.__getitem__, nearest_last)], notes.stop)

    def _note(self, path: str) -> None:
        if path.startswith(f"{self.here}/"):
            path = self.cwd + path[len(self.here) :]
        files, folder = list(self.conditional), path
        while (folder := os.path.dirname(folder)).startswith(f"{self.cwd}/"):
            files += self.of_folder(Path(folder))
        for file in files:
            if file.path != path and (not file.globs or file.applies_to(path)):
                self._found[file.path] = file.section
