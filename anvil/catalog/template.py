"""The placeholders in a command file or a skill. All are filled in one pass, so an argument stays text."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from anvil.core.shell_quoting import fill
from anvil.core.values import Value

# A dollar sign and a digit is as often a price or a piece of awk.
_PLACEHOLDER = r"\$ARGUMENTS\[\d{1,3}\]|\$ARGUMENTS|\$\{\w+\}|\$\d(?![.,]?\d)|\$[A-Za-z_]\w*"
_FENCE = r"^[ \t]*(?P<fence>`{3,}+)(?P<language>[^`\n]*)\n(?P<code>(?s:.*?))(?:^[ \t]*(?P=fence)|\Z)"
_SHELL = r"(?<![^\s(\"'])!`(?P<command>[^`\n]+)`"
_MENTION = r"(?<![^\s(])@(?P<file>[^\s`]+)"


class Shell(Value, frozen=True):
    """A command whose output takes its place."""

    command: str


@dataclass
class Template:
    """Fills in a command file or a skill for one use.

    ``variables`` stand for ``${NAME}``, and ``names`` for the arguments in turn.
    ``$0`` is the first argument: in prose if ``numbers_in_prose``, and in code too if ``numbers_in_code``.
    """

    arguments: str
    variables: Mapping[str, str]
    names: Sequence[str] = ()
    numbers_in_prose: bool = False
    numbers_in_code: bool = False

    def __post_init__(self) -> None:
        self.used_arguments = False
        self.mentions: list[str] = []  # What followed each ``@``.
        self._words = self.arguments.split()
        if len(self.arguments) < 100_000:
            with contextlib.suppress(ValueError):  # An apostrophe.
                self._words = shlex.split(self.arguments)

    def text(self, body: str) -> str:
        return self._filled(body, self.numbers_in_prose)

    def pieces(self, body: str) -> list[str | Shell]:
        """Cut the body into text, which is filled in, and the commands that it asks for."""
        pieces: list[str | Shell] = []
        end = 0
        for found in re.finditer(f"{_FENCE}|{_SHELL}|{_MENTION}", body, re.MULTILINE):
            pieces.append(self.text(body[end : found.start()]))
            end = found.end()
            if command := found["command"] or ((found["language"] or "").strip() == "!" and found["code"]):
                pieces.append(Shell(fill(command.strip(), _PLACEHOLDER, self._for_shell)))
            elif found["file"]:
                self.mentions.append(name := self.text(found["file"]))
                pieces.append(f"@{name}")
            else:
                pieces.append(self._filled(found[0], self.numbers_in_code))
        return [*pieces, self.text(body[end:])]

    def _filled(self, text: str, numbers: bool) -> str:
        def value(found: re.Match[str]) -> str:
            if found[0].startswith("\\"):
                return found[0][1:] if numbers or not found[0][2].isdigit() else found[0]
            words = self._value(found[0], numbers)
            if words is None:
                return found[0]
            return self.arguments if found[0] == "$ARGUMENTS" else " ".join(words)

        return re.sub(rf"\\\$(?:\d|ARGUMENTS)|{_PLACEHOLDER}", value, text)

    def _for_shell(self, placeholder: str, in_single_quotes: bool) -> Sequence[str] | None:
        return self._value(placeholder, not in_single_quotes)

    def _value(self, placeholder: str, numbers: bool) -> Sequence[str] | None:
        """Return the words that a placeholder stands for, or None to leave it as it is written."""
        name = placeholder[1:]
        if name.startswith("{"):
            return [self.variables[name[1:-1]]] if name[1:-1] in self.variables else None
        if name == "ARGUMENTS":
            words = self._words
        elif name in self.names:
            words = self._words[self.names.index(name) :][:1]
        elif name.startswith("ARGUMENTS[") or (numbers and name.isdigit()):
            if not (words := self._words[int(name.strip("ARGUMENTS[]")) :][:1]):
                return None
        else:
            return None
        self.used_arguments = True
        return words
