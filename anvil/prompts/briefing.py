"""Keeps the start of a conversation's requests the same while its instructions, agents and skills change.

A provider's cache, and Claude's signed reasoning, hold only as long as the system prompt and the tools do. So
those keep the briefing that the conversation began with, and a change is appended as a message.
"""

from __future__ import annotations

from collections.abc import Collection

from anvil.core.records import Briefing
from anvil.engine.prompt_config import Change
from anvil.tools.registry import TASK
from anvil.tools.skills import ActivateSkill

_INSTRUCTIONS = "[The instruction files have changed. This replaces all that you were told from them before.]"
_AGENTS = "[The agents have changed. This list replaces the earlier one, and task takes each name in it.]"
_SKILLS = "[The skills have changed. This replaces the earlier description of activate_skill.]"


def kept_briefing(earlier: Briefing | None, now: Briefing) -> Briefing:
    """Return the briefing for the prefix. If a tool has to appear or go, the prefix is lost in any case."""
    if earlier is None or bool(earlier.agents) != bool(now.agents) or (now.skills and not earlier.skills):
        return now
    return earlier


def changes_since(kept: Briefing, now: Briefing, tools: Collection[str]) -> list[Change]:
    parts = [(_INSTRUCTIONS, kept.instructions, now.instructions)]
    if TASK in tools:
        parts.append((_AGENTS, kept.agents, now.agents))
    if ActivateSkill.name in tools:
        parts.append((_SKILLS, kept.skills, now.skills))
    return [Change(heading, new or "There are none now.", new == old) for heading, old, new in parts]
