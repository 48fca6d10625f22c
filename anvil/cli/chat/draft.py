"""The message that is being typed: its long pastes, earlier prompts, ``/commands`` and ``@files``."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import History

import anvil
from anvil.cli.terminal import one_line

MAX_COMPLETIONS = 200

_MENTION = r"(?<!\S)@((?:\\ |\S){0,1000})"
MAX_INLINE_CHARACTERS = 2000
MAX_INLINE_LINES = 20
MAX_RECALLED_CHARACTERS = 20_000
RECALLED_SESSIONS = 10


class Pastes:
    """A long paste stands in the input as a short label, so that editing stays quick."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def take(self, pasted: str) -> str:
        """What to insert."""
        text = pasted.replace("\r\n", "\n").replace("\r", "\n")
        lines = text.removesuffix("\n").count("\n") + 1
        if len(text) <= MAX_INLINE_CHARACTERS and lines <= MAX_INLINE_LINES:
            return text
        size = f"{lines:,} lines" if lines > 1 else f"{len(text):,} characters"
        self._texts[label := f"[paste {len(self._texts) + 1}: {size}]"] = text
        return label

    def expanded(self, text: str) -> str:
        return re.sub(r"\[paste \d+: [\d,]+ \w+\]", lambda label: self._texts.get(label[0], label[0]), text)


class StoredPrompts(History):
    """The prompts of a directory's latest sessions. With no file of its own, it forgets a deleted session."""

    def __init__(self, runtime: anvil.Runtime, cwd: Path) -> None:
        super().__init__()
        self._runtime = runtime
        self._cwd = cwd

    def load_history_strings(self) -> Iterator[str]:
        with contextlib.suppress(anvil.AnvilError):
            for info in self._runtime.list_sessions(self._cwd, unused=False, limit=RECALLED_SESSIONS + 1):
                with contextlib.suppress(anvil.AnvilError):
                    said = map(_said, reversed(self._runtime.read_session(info.id).events))
                    yield from (text for text in said if 0 < len(text) <= MAX_RECALLED_CHARACTERS)

    def store_string(self, string: str) -> None:
        """The session stores it."""


def _said(event: anvil.Event) -> str:
    if isinstance(event, anvil.PromptStarted):
        return next((part for part in event.content if isinstance(part, str)), "")
    return event.text if isinstance(event, anvil.PromptSteered) else ""


class Mentions(Completer):
    """Completes a command at the start of the input, and a path after ``@``."""

    def __init__(self, cwd: Path, commands: Callable[[], Sequence[anvil.Command]]) -> None:
        self._cwd = cwd
        self._commands = commands

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        typed = document.text_before_cursor
        if re.fullmatch(r"/[^\s/]*", typed):
            for command in self._commands():
                if command.name.casefold().startswith(typed[1:].casefold()) and command.name.isprintable():
                    yield Completion(
                        f"/{command.name}", -len(typed), display_meta=one_line(command.description)
                    )
        elif mention := re.search(rf"{_MENTION}\Z", typed[-1000:]):
            folder, start = os.path.split(_unescaped(mention[1]))
            for name in self._names(folder, start)[:MAX_COMPLETIONS]:
                yield Completion(os.path.join(folder, name).replace(" ", "\\ "), -len(mention[1]), name)

    def _names(self, folder: str, start: str) -> list[str]:
        with contextlib.suppress(OSError, ValueError), os.scandir(self._cwd / folder) as entries:
            return sorted(
                entry.name + "/" * entry.is_dir()
                for entry in entries
                if entry.name.casefold().startswith(start.casefold())
                and entry.name.isprintable()
                and (start or not entry.name.startswith("."))
            )
        return []


def mentioned(text: str, cwd: Path) -> list[str]:
    """The files in the directory that a message names. Punctuation may follow a name."""
    names = []
    for written in map(_unescaped, re.findall(_MENTION, text)):
        for name in (written, written.rstrip(".,;:!?)")):
            if os.path.isfile(cwd / name) and (cwd / name).resolve().is_relative_to(cwd):
                names.append(name)
                break
    return list(dict.fromkeys(names))


def _unescaped(written: str) -> str:
    return written.replace("\\ ", " ")
