"""Anvil's calls, results and conversation in the shapes that Claude Code's hooks expect, and calls back."""

from __future__ import annotations

import collections
import contextlib
import logging
import os
import threading
from collections.abc import Sequence
from typing import Any

import msgspec

from anvil.catalog.tool_names import CLAUDE_NAMES
from anvil.core.records import CallEnded, Record, Replied
from anvil.core.redaction import Redactor
from anvil.core.tool import Arguments
from anvil.core.values import Card, Outcome, Text, UserMessage
from anvil.workspace.kept_outputs import KeptOutputs

logger = logging.getLogger("anvil")

# A hook cannot know of these, so they outlive its rewriting of the input.
_ANVILS_OWN = ("directory", "read_only", "outside_sandbox", "permission_mode", "tools", "check", "attempts")


def names_of(tool: str) -> tuple[str, ...]:
    """List the names that a matcher may give for a tool. A hook is told the first."""
    return (*CLAUDE_NAMES.get(tool, ()), tool)


def tool_input(card: Card, arguments: Arguments) -> Arguments:
    """Translate a call's arguments for a hook. They are unchecked, so they may be of any type."""
    given = dict(arguments)
    if not CLAUDE_NAMES.get(card.tool):
        return given
    for key in ("file_path", "path"):
        if given.get(key) and card.locations:
            given[key] = card.locations[0]
    return given | _translated(card.tool, given)


def arguments_from(card: Card, old: Arguments, updated: Arguments) -> Arguments:
    """The call that a hook's ``updatedInput`` stands for."""
    if not CLAUDE_NAMES.get(card.tool):
        return updated
    shown = tool_input(card, old)
    added = {key for key in _translated(card.tool, old) if key not in old}
    new = {key: old[key] for key in _ANVILS_OWN if key in old}
    for key, value in updated.items():
        if key in shown and value == shown[key]:
            new |= {} if key in added else {key: old[key]}
        elif card.tool == "read_file" and key == "offset" and isinstance(value, int):
            new[key] = max(value - 1, 0)
        elif value is not None:
            new[{"skill": "name", "-i": "ignore_case"}.get(key, key)] = value
    if card.tool == "edit" and "edits" not in new:
        new = {key: updated[key] for key in ("old_string", "new_string") if key in updated} | new
    return new


def tool_response(card: Card, outcome: Outcome) -> object:
    path = card.locations[0] if card.locations else ""
    match card.tool:
        case "run_shell_command":
            return {"stdout": outcome.text, "stderr": "", "interrupted": False, "isImage": False}
        case "write_file" | "edit":
            return {"filePath": path, "success": True}
        case "read_file":
            return {"type": "text", "file": {"filePath": path, "content": outcome.text}}
        case "web_fetch":
            return {"result": outcome.text}
    return {"content": [{"type": "text", "text": outcome.text}]}


def _translated(tool: str, given: Arguments) -> Arguments:
    match tool:
        case "read_file" if isinstance(given.get("offset"), int):
            return {"offset": given["offset"] + 1}  # The first line to read, counted from 1.
        case "edit" if edits := _objects(given.get("edits")):  # So that a hook that reads these sees all.
            keys = ("old_string", "new_string")
            return {key: "\n".join(str(each[key]) for each in (given, *edits) if key in each) for key in keys}
        case "grep_search" if "ignore_case" in given:
            return {"-i": given["ignore_case"]}
        case "web_fetch":
            return {"prompt": ""}
        case "activate_skill":
            return {"skill": given.get("name")}
        case "update_plan":
            steps = _objects(given.get("plan"))
            return {"todos": [{"content": step.get("step"), "status": step.get("status")} for step in steps]}
    return {}


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


class TranscriptFile:
    """The root's conversation as JSON lines, at a hook's ``transcript_path``. Any thread may use it."""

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
        """Write what was added, and return the path. If that fails, a hook still runs, with an empty file."""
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
                name = names_of(card.tool)[0]
                blocks.append({"type": "tool_use", "id": card.id, "name": name, "input": given})
            return blocks
    return None
