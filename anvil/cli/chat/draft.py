"""The message that is being typed: the keyboard, long pastes, earlier prompts and completions."""

from __future__ import annotations

import contextlib
import itertools
import re
import select
import sys
from collections.abc import Iterator
from pathlib import Path

from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.history import History
from prompt_toolkit.input.posix_utils import PosixStdinReader
from prompt_toolkit.input.vt100 import Vt100Input

import anvil
from anvil.cli.chat.chat import Chat
from anvil.cli.chat.mentions import MENTION, FileFinder, escaped, unescaped
from anvil.cli.terminal import one_line

MAX_COMPLETIONS = 200
MAX_INLINE_CHARACTERS = 2000
MAX_INLINE_LINES = 20
MAX_RECALLED_CHARACTERS = 20_000
RECALLED_SESSIONS = 10

_PASTE_START, _PASTE_END = "\x1b[200~", "\x1b[201~"
_MOST_TYPED = 1000  # More characters than this in one read were pasted.
_BURST_SECS = 0.1


class Pastes:
    """The long pastes. Each stands in the input as a short label, so that editing stays quick."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def take(self, pasted: str) -> str:
        """Return what to insert for a paste: its text, or a label."""
        text = pasted.replace("\r\n", "\n").replace("\r", "\n")
        lines = text.removesuffix("\n").count("\n") + 1
        if len(text) <= MAX_INLINE_CHARACTERS and lines <= MAX_INLINE_LINES:
            return text
        size = f"{lines:,} lines" if lines > 1 else f"{len(text):,} characters"
        label = f"[paste {len(self._texts) + 1}: {size}]"
        self._texts[label] = text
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
        """Do nothing, since the session stores its prompts."""


def _said(event: anvil.Event) -> str:
    if isinstance(event, anvil.PromptStarted):
        return next((part for part in event.content if isinstance(part, str)), "")
    return event.text if isinstance(event, anvil.PromptSteered) else ""


class Completions(Completer):
    """Completes a command at the start of the input, that command's argument, and a path after ``@``."""

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._files = FileFinder(chat.sessions.runtime)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        return itertools.islice(self._all(document.text_before_cursor), MAX_COMPLETIONS)

    def _all(self, typed: str) -> Iterator[Completion]:
        chat = self._chat
        if re.fullmatch(r"/[^\s/]*", typed):
            for command in chat.commands():
                if command.name.casefold().startswith(typed[1:].casefold()) and command.name.isprintable():
                    about = one_line(command.description)
                    yield Completion(f"/{command.name}", -len(typed), display_meta=about)
        elif mention := re.search(rf"{MENTION}\Z", typed[-1000:]):
            for name in self._files.matches(chat.session.cwd, unescaped(mention[1])):
                yield Completion(escaped(name), -len(mention[1]), name)
        elif begun := re.fullmatch(r"/(\w+) +(.*)", typed):
            with contextlib.suppress(anvil.AnvilError):
                for value, label in chat.arguments(begun[1].lower()):
                    if begun[2].casefold() in label.casefold() and value.isprintable():
                        yield Completion(value, -len(begun[2]), one_line(label))


class Keyboard(Vt100Input):
    def __init__(self) -> None:
        super().__init__(sys.stdin)
        self.stdin_reader = _WholePasteReader(sys.stdin.fileno(), errors="replace")


class _WholePasteReader(PosixStdinReader):
    """Holds a paste back until its end. Given in pieces, the parser takes time by the square of its size."""

    _held: list[str] | None = None
    _tail = ""

    def read(self, count: int = 1 << 16) -> str:
        data = super().read(count)
        if len(data) > _MOST_TYPED and not self._held and "\x1b" not in self._tail + data:
            return self._unmarked(data, count)
        recent = self._tail + data
        self._tail = recent[-len(_PASTE_END) :]
        start, end = recent.rfind(_PASTE_START), recent.rfind(_PASTE_END)
        if start > end or (self._held and end < 0):
            self._held = self._held or []
            self._held.append(data)
            return ""
        held, self._held = self._held or [], None
        return "".join([*held, data])

    def _unmarked(self, start: str, count: int) -> str:
        """Mark a burst as a paste, or each key would cost a pass over the input. A last Enter stays a key."""
        pieces = [start]
        while select.select([self.stdin_fd], [], [], _BURST_SECS)[0] and (more := super().read(count)):
            pieces.append(more)
        text = "".join(pieces).replace(_PASTE_END, "")
        return _PASTE_START + text.removesuffix("\r") + _PASTE_END + ("\r" if text.endswith("\r") else "")
