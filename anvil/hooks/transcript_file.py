"""The file at a hook's ``transcript_path``: the root's conversation, as JSON lines in Claude Code's shape."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import threading
from collections.abc import Sequence

import msgspec

from anvil.core.records import CallEnded, Record, Replied
from anvil.core.redaction import Redactor
from anvil.core.tool import Arguments
from anvil.core.values import Text, UserMessage
from anvil.hooks.claude_tools import names_of, tool_input
from anvil.workspace.kept_outputs import KeptOutputs

logger = logging.getLogger("anvil")


class TranscriptFile:
    """Takes records with no I/O, and writes them when its path is asked for. Any thread may use it."""

    def __init__(self, outputs: KeptOutputs | None, session: str, redact: Redactor) -> None:
        self._outputs = outputs
        self._session = session
        self._redact = redact
        self._waiting: collections.deque[Record] = collections.deque()
        self._path = ""
        self._lock = threading.Lock()

    def add(self, records: Sequence[Record]) -> None:
        self._waiting.extend(each for each in records if isinstance(each, UserMessage | Replied | CallEnded))

    def path(self) -> str:
        """A hook still runs if the file cannot be written, and then reads an empty one."""
        with self._lock:
            if self._outputs is None:
                return os.devnull
            try:
                with open(self._path, "ab") if self._path else self._outputs.create() as file:
                    self._path = file.name
                    while self._waiting:
                        file.write(self._line(self._waiting.popleft()))
            except OSError as error:
                logger.warning("The transcript for hooks could not be written: %s", error)
                return os.devnull
            return self._path

    def remove(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._outputs = None
            os.unlink(self._path)

    def _line(self, record: Record) -> bytes:
        role, content = "assistant" if isinstance(record, Replied) else "user", _content(record)
        if not content:
            return b""
        line = {"type": role, "sessionId": self._session, "message": {"role": role, "content": content}}
        return msgspec.json.encode(self._redact.value(line)) + b"\n"


def _content(record: Record) -> object:
    match record:
        case UserMessage(parts=parts):
            return "\n".join(part.text for part in parts if isinstance(part, Text))
        case CallEnded(card_id=card_id, outcome=outcome):
            result = {"tool_use_id": card_id, "content": outcome.text, "is_error": outcome.failed}
            return [{"type": "tool_result", **result}]
        case Replied(reply=reply, cards=cards, order=order):
            blocks: list[Arguments] = [{"type": "text", "text": reply.text}] if reply.text else []
            for card, position in zip(cards, order, strict=True):
                given = tool_input(card, msgspec.json.decode(reply.calls[position].arguments))
                blocks.append(
                    {"type": "tool_use", "id": card.id, "name": names_of(card.tool)[0], "input": given}
                )
            return blocks
    return None
