"""The body of each request in a conversation, which extends the one before byte for byte."""

from __future__ import annotations

import hashlib
import operator
import re
from collections.abc import Iterator

from msgspec.json import encode
from msgspec.structs import replace

from anvil.core.model import ModelRequest, legal_name
from anvil.core.values import Entry, Image, ModelReply, Turn, UserMessage
from anvil.providers.api import Api, Json

_PIECE = 1 << 16

# In a reply's provider data: it was made without the provider data of any turn before it.
_STARTS_AFRESH = "starts_afresh"

# What goes between two messages, by their roles, for a server that wants roles to alternate.
_ACKNOWLEDGEMENT = {"role": "assistant", "content": "Understood."}
_BETWEEN = {
    ("user", "user"): _ACKNOWLEDGEMENT,
    ("tool", "user"): _ACKNOWLEDGEMENT,
    ("assistant", "assistant"): {"role": "user", "content": "Go on."},
}


class BodyWriter:
    """Remembers what it has encoded, so that a late step costs little more than an early one."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._entries: list[Entry] = []
        self._encoded: list[bytes] = []
        self._stripped = 0  # So many entries go without their provider data.
        self._last_role = ""
        self.fewest_tokens = 0  # No tokenizer makes fewer of the last request's entries.

    def write(self, request: ModelRequest) -> bytes:
        entries, profile, before = request.entries, self._api.target.profile, self._api.deferred
        if profile.defers_tools:
            self._api.deferred = {tool.name: tool for tool in request.tools if tool.name in request.found}
        if (
            len(entries) < len(self._entries)
            or not all(map(operator.is_, entries, self._entries))
            or any(self._api.deferred.get(name) != tool for name, tool in before.items())
        ):
            self._forget()
            self._stripped = 0
        if not self._entries:
            marked = (index for index, entry in enumerate(entries) if _starts_afresh(entry))
            self._stripped = max(self._stripped, *marked, request.rewritten * profile.binds_reasoning)
        for entry in entries[len(self._entries) :]:
            self._add(entry)
        fields, key = self._api.fields(request), self._api.conversation_key
        items = [*map(encode, fields.pop(key, ())), *self._encoded]
        return b'%b,"%b":[%b]}' % (encode(fields)[:-1], key.encode(), b",".join(items))

    def drop_provider_data(self) -> bool:
        """Leave out the provider data of the last request's turns from now on. False if that is no change."""
        changed = any(isinstance(entry, Turn) for entry in self._entries[self._stripped :])
        self._stripped = len(self._entries)
        self._forget()
        return changed

    def mark(self, reply: ModelReply) -> ModelReply:
        """Note in the reply to the last request what that left out, so that a later process does the same."""
        if self._stripped and not any(map(_starts_afresh, self._entries[self._stripped :])):
            return replace(reply, provider_data=(reply.provider_data or {}) | {_STARTS_AFRESH: True})
        return reply

    def _forget(self) -> None:
        self._entries, self._encoded, self._last_role, self.fewest_tokens = [], [], "", 0

    def _add(self, entry: Entry) -> None:
        if isinstance(entry, UserMessage):
            items = self._api.user_items(entry)
            texts = [part.text for part in entry.parts if not isinstance(part, Image)]
        else:
            is_own = entry.reply.provider == self._api.target.provider.name
            items = self._api.turn_items(_acceptable(entry, is_own and len(self._entries) >= self._stripped))
            texts = [entry.reply.text, *(result.text for result in entry.results)]
        if self._api.target.profile.alternates_roles:
            items = list(self._alternating(items))
        if items:
            self._encoded.append(encode(items)[1:-1])
        self._entries.append(entry)
        self.fewest_tokens += sum(map(_fewest_tokens, texts))

    def _alternating(self, items: list[Json]) -> Iterator[Json]:
        for item in items:
            role = item.get("role", "")
            if between := _BETWEEN.get((self._last_role, role)):
                yield between
            self._last_role = role
            yield item


def _starts_afresh(entry: Entry) -> bool:
    return isinstance(entry, Turn) and _STARTS_AFRESH in (entry.reply.provider_data or ())


def _fewest_tokens(text: str) -> int:
    """Words are counted piece by piece, since a list of them all takes twenty times the text's memory."""
    starts = range(0, len(text), _PIECE)
    words = sum(len(text[start : start + _PIECE].split()) for start in starts) - max(len(starts) - 1, 0)
    return max(words, len(text) // 12)


def _acceptable(turn: Turn, is_own: bool) -> Turn:
    """The turn without another provider's private data, and without what an API would refuse for ever."""
    reply, results = turn.reply, turn.results
    calls = tuple(replace(call, name=legal_name(call.name)) for call in reply.calls)
    if not calls and not reply.text.strip():
        reply = replace(reply, text="(no answer)", provider_data=None)
    if not is_own:
        reply = replace(reply, reasoning="", provider_data=None)
        calls = tuple(replace(call, id=_legal_id(call.id), provider_data=None) for call in calls)
        results = tuple(
            replace(result, provider_call_id=_legal_id(result.provider_call_id)) for result in results
        )
    return Turn(replace(reply, calls=calls), results)


def _legal_id(call_id: str) -> str:
    """Messages limits the characters of an id, and Chat Completions its length."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,40}", call_id):
        return call_id
    return "call_" + hashlib.sha256(call_id.encode()).hexdigest()[:24]
