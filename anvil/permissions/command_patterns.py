"""The commands that ``Bash(...)`` rules cover. Pure."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence

from anvil.core.values import Value
from anvil.permissions.rules import fits
from anvil.permissions.shell_words import Part, program


class CommandPattern(Value, frozen=True):
    """``text`` with stars in it, which any arguments may follow if it is ``open_ended``.

    A star stands for any text, unless a backslash comes before it.
    """

    rule: str
    text: str
    open_ended: bool = False

    @property
    def pieces(self) -> list[str]:
        """The plain texts between its stars."""
        return _pieces(self.text)

    def covers(self, command: str) -> bool:
        pieces = self.pieces
        return fits(pieces, command) or (
            self.open_ended and fits([*pieces[:-1], f"{pieces[-1]} ", ""], command)
        )


class CommandPatterns:
    """Several patterns, indexed by the program that they name, so that hundreds cost little."""

    def __init__(self, patterns: Iterable[CommandPattern] = ()) -> None:
        self.patterns = tuple(patterns)
        self._by_program: dict[str, list[tuple[str, CommandPattern]]] = {}
        for pattern in self.patterns:
            first = pattern.text.partition(" ")[0]
            entry = pattern.pieces[0], pattern
            self._by_program.setdefault("" if "*" in first else first, []).append(entry)

    def __bool__(self) -> bool:
        return bool(self.patterns)

    def match(self, command: str) -> str | None:
        """The first rule that covers a command's words, joined by single spaces."""
        for start, pattern in self._candidates(command):
            if command.startswith(start) and pattern.covers(command):
                return pattern.rule
        return None

    def find(self, calls: Iterable[Part]) -> str | None:
        """The first rule that covers any of these calls, however it is quoted and by whatever path."""
        spellings = (text for call in calls for text in _spellings(call)) if self.patterns else ()
        return next(filter(None, map(self.match, spellings)), None)

    def could_find(self, calls: Iterable[Part]) -> bool:
        """Whether a rule might cover one of these calls once the shell has expanded its arguments."""
        for call in calls:
            known = next((index for index, each in enumerate(call) if index and not each.known), 0)
            for text in _spellings(call[:known]) if known else ():
                for start, pattern in self._by_program.get(text.partition(" ")[0], ()):
                    if start.startswith(f"{text} ") or (pattern.pieces[1:] and f"{text} ".startswith(start)):
                        return True
        return False

    def are_mentioned_in(self, command: str) -> bool:
        """Whether the name of any of their programs stands anywhere in a command's text."""
        text = command.replace("'", "").replace('"', "").lower()
        return any(name.lower() in text for name in self._by_program)

    def _candidates(self, command: str) -> Sequence[tuple[str, CommandPattern]]:
        return [*self._by_program.get(command.partition(" ")[0], ()), *self._by_program.get("", ())]


@functools.lru_cache(4096)
def _pieces(text: str) -> list[str]:
    return [piece.replace("\\*", "*") for piece in re.split(r"(?<!\\)\*", text)]


def _spellings(call: Part) -> set[str]:
    arguments = "".join(f" {each.value}" for each in call[1:])
    return {call[0].value + arguments, program(call[0]) + arguments}
