"""What the model APIs have in common: how a request is written and how a reply is read.

A ``ModelReply`` holds the text and the calls, and the engine may repair the calls. So its provider data is
only a layout: the order of the blocks, and the fields of each that nobody but the provider understands.
"""

from __future__ import annotations

import abc
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

import msgspec

from anvil.core.errors import printable_line
from anvil.core.model import ModelRequest, TextArrived, ThoughtArrived, ToolSpec, legal_name
from anvil.core.records import OutputSchema
from anvil.core.values import Image, ModelReply, ToolCall, Turn, Usage, UserMessage, Value
from anvil.providers.failures import RequestError
from anvil.providers.presets import Provider
from anvil.providers.profiles import ModelProfile, nearest_effort

_OPEN, _CLOSE = "<think>", "</think>"
MAX_REPLY_CHARACTERS = 16 * 1024 * 1024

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
        self._malformed = False
        self._may_be_unfinished = False
        self._explanation = ""
        self._target = target
        self._show = show
        self._size = 0
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._tags = ThinkTags()
        self.usage = Usage()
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

    def _count(self, read: int, written: int, cached: int = 0, stored: int = 0) -> None:
        """``read`` includes the tokens that were taken from the cache, and those stored in it."""
        read, written, cached, stored = (min(max(n, 0), 1 << 40) for n in (read, written, cached, stored))
        if read or written:
            # A first count comes before the model has begun, so only a growing one shows progress.
            self.progress += bool(self.usage.output_tokens) and written > self.usage.output_tokens
            price = self._target.profile.price
            self.usage = Usage(
                read, cached, written, price.of(read, written, cached, stored) if price else None
            )


class Api(abc.ABC):
    """Writes requests. Each entry's items depend on that entry alone, so they are written only once."""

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

    @abc.abstractmethod
    def fields(self, request: ModelRequest) -> Json:
        """All of a request but its entries. Items under ``conversation_key`` go before those."""

    @abc.abstractmethod
    def user_items(self, message: UserMessage) -> list[Json]: ...

    @abc.abstractmethod
    def turn_items(self, turn: Turn) -> list[Json]: ...


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.data}"


def named_schema(output: OutputSchema) -> Json:
    """Not strict, since OpenAI's strict mode refuses most schemas that were not written for it."""
    return {"name": legal_name(output.name), "schema": output.schema, "strict": False}


def arguments_text(arguments: object) -> str:
    """Some servers send a call's arguments as an object rather than as its text."""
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
    pieces: list[str] = msgspec.field(default_factory=list)

    @property
    def content(self) -> str:
        return "".join(self.pieces)


def layout_of(blocks: Iterable[Block]) -> list[Json]:
    return [
        {"kind": block.kind, "fields": block.fields}
        | ({"length": len(block.content)} if block.kind == "text" else {})
        for block in blocks
    ]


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
