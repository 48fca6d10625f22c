"""Puts a system prompt together from the files in ``texts``.

Nothing in it changes from one request to the next, so prefix caches hit. What all sessions share comes first.
"""

from __future__ import annotations

import functools
from pathlib import Path

from anvil.core.model import ModelTraits
from anvil.workspace.file_names import escape
from anvil.workspace.workspace import Workspace

_TEXTS = Path(__file__).parent / "texts"


def root_prompt(
    traits: ModelTraits, workspace: Workspace, environment: str, instructions: str, *, can_delegate: bool
) -> str:
    names = ["small"] if traits.is_very_small else ["general", *_advice(traits.family)]
    if can_delegate and not traits.is_very_small:
        names.append("delegating")
    return _joined(*map(_text, names), _whereabouts(traits, workspace, environment), instructions)


def lane_prompt(traits: ModelTraits, workspace: Workspace, environment: str, instructions: str) -> str:
    names = ["small-lane"] if traits.is_very_small else ["lane", *_advice(traits.family)]
    return _joined(instructions, *map(_text, names), _whereabouts(traits, workspace, environment))


@functools.cache
def _advice(family: str) -> tuple[str, ...]:
    return (family, "steps") if (_TEXTS / f"{family}.md").exists() else ("steps",)


def _whereabouts(traits: ModelTraits, workspace: Workspace, environment: str) -> str:
    if traits.is_very_small:  # One that is shown the working directory copies it into its calls, with typos.
        lines = [environment, "Use relative paths, exactly as the user writes them."]
    else:
        here = f"Working directory: {escape(workspace.shown_cwd)} (give paths relative to it)"
        lines = ["# Environment, as the session began", environment, here]
    if workspace.additional:
        lines.append(f"You may also use: {', '.join(map(escape, workspace.additional))}")
    return "\n".join(lines)


@functools.cache
def _text(name: str) -> str:
    return (_TEXTS / f"{name}.md").read_text("utf-8").strip()


def _joined(*sections: str) -> str:
    return "\n\n".join(filter(None, sections))
