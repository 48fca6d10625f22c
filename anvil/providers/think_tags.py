"""A reply that opens with ``<think>``, from a server that does not set reasoning apart itself."""

from __future__ import annotations

from typing import Literal

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    """Splits streamed text into thought and answer. A tag anywhere but at the start is just text."""

    def __init__(self) -> None:
        self._place: Literal["start", "thought", "gap", "answer"] = "start"
        self._held = ""  # It may turn out to be part of a tag.

    def add(self, text: str) -> tuple[str, str]:
        """The thought and then the answer that this text makes certain."""
        if self._place == "answer":
            return "", text
        thought, text, self._held = "", self._held + text, ""
        if self._place == "start":
            opening = text.lstrip()
            if opening.startswith(_OPEN):
                self._place, text = "thought", opening.removeprefix(_OPEN)
            elif _OPEN.startswith(opening) and len(text) < 100:
                self._held, text = text, ""
            else:
                self._place = "answer"
        if self._place == "thought":
            thought, closed, text = text.partition(_CLOSE)
            if closed:
                self._place = "gap"
            elif (start := thought.rfind("<")) >= 0 and _CLOSE.startswith(thought[start:]):
                thought, self._held = thought[:start], thought[start:]
        if self._place == "gap" and (text := text.lstrip()):
            self._place = "answer"
        return thought, text

    def end(self) -> tuple[str, str]:
        held, self._held = self._held, ""
        return (held, "") if self._place == "thought" else ("", held)
