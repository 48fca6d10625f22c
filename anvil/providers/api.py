"""What the model APIs have in common: how a request is written and how a reply is read.

A ``ModelReply`` holds the text and the calls, and the engine may repair the calls. So its provider data is
only a layout: the order of the blocks, and the fields of each that nobody but the provider understands.
"""

from __future__ import annotations

import abc
import hashlib
import json
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.json import encode
from msgspec.structs import replace

from anvil.core.errors import printable_line
from anvil.core.model import ModelRequest, TextArrived, ThoughtArrived, ToolSpec, legal_name
from anvil.core.values import Entry, Image, ModelReply, Part, ToolCall, Turn, Usage, UserMessage, Value
from anvil.providers.failures import RequestError
from anvil.providers.presets import Provider
from anvil.providers.profiles import ModelProfile, nearest_effort

MAX_REPLY_CHARACTERS = 16 * 1024 * 1024
_OPEN, _CLOSE = "<think>", "</think>"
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

Json = dict[str, Any]
Delta = type[TextArrived] | type[ThoughtArrived]
Show = Callable[[Delta, str], None]
T = TypeVar("T")


class Target(Value, frozen=True):
    """A model, and how it is to be asked."""

    provider: Provider
    model: str
    profile: ModelProfile
    wanted_effort: str | None = None


class Reader(abc.ABC):
    """Builds one reply from the events of a stream."""

    def __init__(self, target: Target, show: Show) -> None:
        self.progress = 0  # Grows with every event that has content.
        self.complete = False  # The reply stands, even if nothing more comes.
        self.ended = False  # Nothing more will come.
        self.stop: Literal["end_turn", "max_tokens", "refusal"] = "end_turn"
        self.usage = Usage()
        self._malformed = self._may_be_unfinished = False
        self._explanation = ""
        self._target, self._show = target, show
        self._size = 0
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._tags = ThinkTags()
        self._has_surrogates = False

    @abc.abstractmethod
    def feed(self, data: str) -> None:
        """Take in one event. Raises ``RequestError`` for an error, and ``ValueError`` for nonsense."""

    @abc.abstractmethod
    def _finish(self) -> tuple[list[ToolCall], Json]:
        """The reply's calls, and what else must return to the provider with it."""

    def reply(self) -> ModelReply:
        self._add(*self._tags.end())
        calls, provider_data = self._finish()
        text, thoughts = "".join(self._text), "".join(self._thoughts)
        reply = ModelReply(
            text,
            thoughts,
            () if self._malformed else tuple(calls),
            self.stop,
            self.usage,
            self._target.provider.name,
            provider_data or None,
            self._malformed,
            printable_line(self._explanation)[:500],
            self._may_be_unfinished and not calls,
        )
        if self._has_surrogates:
            halves = json.dumps(msgspec.to_builtins(reply), ensure_ascii=False)
            mended = halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            return msgspec.json.decode(mended, type=ModelReply)
        return reply

    def _decode(self, data: str, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(data, type=shape, strict=False)
        except msgspec.DecodeError:
            # A JavaScript server can cut an emoji between two events, and msgspec refuses each half.
            self._has_surrogates = True
            return msgspec.convert(json.loads(data), shape, strict=False)

    def _grow(self, characters: int) -> None:
        self.progress += characters
        self._weigh(characters)

    def _weigh(self, characters: int) -> None:
        """Count towards the limit on a reply, but not as progress: the model may yet be silent for long."""
        self._size += characters
        if self._size > MAX_REPLY_CHARACTERS:
            raise RequestError(f"the reply is longer than the limit of {MAX_REPLY_CHARACTERS:,} characters")

    def _say(self, text: str | None) -> None:
        if text:
            self._grow(len(text))
            self._add(*self._tags.add(text))

    def _think(self, text: str | None) -> None:
        if text:
            self._grow(len(text))
            self._add(text, "")

    def _add(self, thought: str, answer: str) -> None:
        if thought:
            self._thoughts.append(thought)
            self._show(ThoughtArrived, thought)
        if answer:
            self._text.append(answer)
            self._show(TextArrived, answer)

    def _count(self, read: int | None, written: int | None, cached: int | None, stored: int | None) -> None:
        """Set the usage. ``read`` includes the tokens that were taken from the cache or stored in it."""
        counts = (min(max(count or 0, 0), 1 << 40) for count in (read, written, cached, stored))
        read, written, cached, stored = counts
        if read or written:
            # A first count comes before the model has begun, so only a growing one shows progress.
            self.progress += bool(self.usage.output_tokens) and written > self.usage.output_tokens
            price = self._target.profile.price
            cost = price.of(read, written, cached, stored) if price else None
            self.usage = Usage(read, cached, written, cost)


class Api(abc.ABC):
    """Writes the requests of one conversation, each of which extends the one before byte for byte.

    An entry's items depend on that entry alone and are encoded once, so a late step costs little more than an
    early one.
    """

    path: str
    conversation_key: str
    reader: Callable[[Target, Show], Reader]
    has_json_lines = False  # In place of server-sent events.

    def __init__(self, target: Target) -> None:
        self.target = target
        self.effort = nearest_effort(target.profile, target.wanted_effort)
        self.headers: dict[str, str] = {}
        self.deferred: dict[str, ToolSpec] = {}  # The tools that join the conversation where they were found.
        self.cache_mark = {"type": "ephemeral"} | ({"ttl": "1h"} if target.profile.caches_for_an_hour else {})
        self._stripped = 0  # So many entries go without their provider data.
        self._forget()

    @abc.abstractmethod
    def fields(self, request: ModelRequest) -> Json:
        """All of a request but its entries. Items under ``conversation_key`` go before those."""

    @abc.abstractmethod
    def user_items(self, message: UserMessage) -> list[Json]: ...

    @abc.abstractmethod
    def turn_items(self, turn: Turn) -> list[Json]: ...

    def write(self, request: ModelRequest) -> bytes:
        entries, profile, before = request.entries, self.target.profile, self.deferred
        if profile.defers_tools:
            self.deferred = {tool.name: tool for tool in request.tools if tool.name in request.found}
        if (
            len(entries) < len(self._entries)
            or not all(map(operator.is_, entries, self._entries))
            or any(self.deferred.get(name) != tool for name, tool in before.items())
        ):
            self._forget()
            self._stripped = 0
        if not self._entries:
            marked = (index for index, entry in enumerate(entries) if _starts_afresh(entry))
            self._stripped = max(self._stripped, *marked, request.rewritten if profile.binds_reasoning else 0)
        for entry in entries[len(self._entries) :]:
            self._add(entry)
        fields, key = self.fields(request), self.conversation_key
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
        self._entries: list[Entry] = []
        self._encoded: list[bytes] = []
        self._last_role = ""
        self.fewest_tokens = 0  # No tokenizer makes fewer of the last request's entries.

    def _add(self, entry: Entry) -> None:
        if isinstance(entry, UserMessage):
            items, texts = self.user_items(entry), texts_of(entry.parts)
        else:
            is_own = entry.reply.provider == self.target.provider.name
            items = self.turn_items(_acceptable(entry, is_own and len(self._entries) >= self._stripped))
            texts = [entry.reply.text, *(result.text for result in entry.results)]
        if self.target.profile.alternates_roles:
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


def texts_of(parts: Iterable[Part]) -> list[str]:
    return [part.text for part in parts if not isinstance(part, Image)]


def arguments_text(arguments: object) -> str:
    """A call's arguments as text. Some servers send them as an object."""
    if arguments is None:
        return ""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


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


class Block(msgspec.Struct):
    """A block that is arriving. ``pieces`` are its text, its arguments or its thoughts."""

    kind: Literal["text", "call", "provider_data"]
    fields: Json
    pieces: list[str] = []

    @property
    def content(self) -> str:
        return "".join(self.pieces)

    @property
    def slot(self) -> Json:
        """Its entry in the reply's layout."""
        length = {"length": len(self.content)} if self.kind == "text" else {}
        return {"kind": self.kind, "fields": self.fields, **length}


def lay_out(reply: ModelReply, key: str) -> Iterator[tuple[str | ToolCall | None, Json]]:
    """Each block's text or call, None for an opaque one, and its fields. ``key`` names the layout."""
    text, calls = reply.text, iter(reply.calls)
    for slot in (reply.provider_data or {}).get(key, ()):
        if slot["kind"] == "provider_data":
            yield None, slot["fields"]
        elif slot["kind"] == "text":
            part, text = text[: slot["length"]], text[slot["length"] :]
            if part.strip():
                yield part, slot["fields"]
        elif call := next(calls, None):
            yield call, slot["fields"]
    if text.strip():
        yield text, {}
    for call in calls:
        yield call, {}


def _starts_afresh(entry: Entry) -> bool:
    return isinstance(entry, Turn) and _STARTS_AFRESH in (entry.reply.provider_data or ())


def _fewest_tokens(text: str) -> int:
    """A lower bound on the tokens of a text."""
    starts = range(0, len(text), _PIECE)  # A list of all its words would take twenty times its memory.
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
        results = tuple(replace(each, provider_call_id=_legal_id(each.provider_call_id)) for each in results)
    return Turn(replace(reply, calls=calls), results)


def _legal_id(call_id: str) -> str:
    """An id that every API takes. Messages limits its characters, and Chat Completions its length."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,40}", call_id):
        return call_id
    return "call_" + hashlib.sha256(call_id.encode()).hexdigest()[:24]
