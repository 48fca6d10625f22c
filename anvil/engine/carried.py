"""What outlasts a summary word for word: the skills in force, and the plan. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anvil.core.results import clip
from anvil.core.values import Entry, Hint, Turn
from anvil.engine.compaction import Cut
from anvil.engine.transcript import Transcript


def carried(transcript: Transcript, cut: Cut, *, keep_request: bool) -> str:
    """A skill that would take too much of the room that the summary makes is only pointed to."""
    kept = transcript.entries[len(transcript.entries) - cut.keep :]
    if keep_request and (request := transcript.request_index) is not None:
        kept.append(transcript.entries[request])
    still_there, room, sections = set(_texts(kept)), cut.budget // 2, []
    for skill in reversed(transcript.skills.values()):  # The newest has the first claim.
        if skill.instructions in still_there:
            continue
        if (size := len(skill.instructions.encode())) <= room:
            room -= size
            sections.append(skill.instructions)
        else:
            sections.append(f"The skill {skill.name} is still in force. It is in {skill.folder}/SKILL.md.")
    sections.reverse()
    if transcript.plan:
        steps = "\n".join(f"- [{step.status}] {step.step}" for step in transcript.plan)
        sections.append(f"Your plan, as you last gave it:\n{clip(steps, cut.budget // 4)}")
    return "\n\n".join(sections)


def _texts(entries: Sequence[Entry]) -> Iterator[str]:
    for entry in entries:
        if isinstance(entry, Turn):
            yield from (result.text for result in entry.results)
        else:
            yield from (part.text for part in entry.parts if isinstance(part, Hint))
