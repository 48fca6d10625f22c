"""Puts the tool calls of a Chat Completions stream back together.

OpenAI numbers the pieces of each call. Other servers leave the number out, always send 0, or send ids that
are missing, late, shared or new for each piece. So no one field says where a piece belongs.
"""

from __future__ import annotations

import json
from typing import Any

import msgspec

from anvil.core.values import ToolCall, Value
from anvil.providers.api import arguments_text


class Function(Value, frozen=True):
    name: str | None = None
    arguments: Any = None


class Piece(Value, frozen=True):
    index: int | None = None
    id: str | int | None = None
    function: Function | None = None
    extra_content: Any = None  # Gemini's thought signature.


class _Call(msgspec.Struct):
    id: str = ""
    name: str = ""
    fragments: list[str] = msgspec.field(default_factory=list)
    extra_content: Any = None
    follows: _Call | None = None  # The call that had its index before.

    @property
    def arguments(self) -> str:
        return "".join(self.fragments)

    @property
    def is_whole(self) -> bool:
        if not self.fragments or self.fragments[-1].rstrip()[-1:] not in ("}", ""):
            return False
        try:
            json.loads(self.arguments)
        except (ValueError, RecursionError):
            return False
        return True

    @property
    def is_echo(self) -> bool:
        """Some servers end a call by repeating its head, or all of it."""
        before = self.follows
        if before is None or self.name != before.name or self.id not in ("", before.id):
            return not self.name and not self.fragments
        return not self.fragments or (bool(self.id) and self.arguments == before.arguments)

    def is_continued_by(self, call_id: str, name: str, fragment: str) -> bool:
        if call_id and self.id and call_id != self.id:
            return not name and not self.is_whole
        if not name or not self.name:
            return True
        if name != self.name:  # The rest of a name, or the next call.
            return not self.fragments and bool(self.id) and not call_id
        return not (fragment.lstrip()[:1] in ("{", "") and self.is_whole)


class CallAssembler:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self._by_id: dict[tuple[int | None, str], _Call] = {}

    def add(self, piece: Piece) -> int:
        """Returns about how many characters the piece added, its arguments among them."""
        function, index, call_id = piece.function or Function(), piece.index, str(piece.id or "")
        name, fragment = function.name or "", arguments_text(function.arguments)
        size = len(fragment)
        call = self._by_id.get((index, call_id)) or self._by_index.get(index)
        if call is None or not call.is_continued_by(call_id, name, fragment):
            call = _Call(follows=call)
            self._calls.append(call)
            size += 1000  # So that the limit on a reply also bounds the number of its calls.
        self._by_index[index] = self._by_index[None] = call
        if call_id and not call.id:
            call.id = call_id
            self._by_id[index, call_id] = self._by_id[None, call_id] = call
            size += len(call_id)
        if name and name != call.name:
            call.name += name
            size += len(name)
        if call.fragments == ["{}"] and fragment.strip():  # A placeholder for the arguments that follow.
            call.fragments.clear()
        if fragment:
            call.fragments.append(fragment)
        if piece.extra_content:
            call.extra_content = piece.extra_content
            size += len(str(piece.extra_content))
        return size

    def calls(self) -> list[ToolCall]:
        return [ToolCall(c.id, c.name, c.arguments, c.extra_content) for c in self._calls if not c.is_echo]
