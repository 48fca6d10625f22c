"""The Chat Completions API, as OpenAI and the servers that imitate it speak it."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from anvil.core.model import ModelRequest, legal_name
from anvil.core.records import OutputSchema
from anvil.core.values import Image, ModelReply, Part, Text, ToolCall, Turn, UserMessage, Value
from anvil.providers.api import Api, Json, Reader, Show, Target, arguments_text, texts_of
from anvil.providers.failures import RequestError, reported

# Gemini refuses a call without a signature, and takes this one for calls that another model made.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}

# Finish reasons. Gemini puts its own after a colon, as in ``content_filter: PROHIBITED_CONTENT``.
_FINISHED = re.compile(r"stop(_sequence)?|(tool|function)_(calls?|use)|end_turn|eos(_token)?|complete|null")
_GAVE_UP = re.compile(r"(\w+_)?error|abort(ed)?|cancell?ed|insufficient_system_resource")
_CUT = re.compile(r"length|max_tokens|model_length|model_context_window_exceeded")
_MALFORMED = re.compile(r"function_call_filter|malformed|unexpected_tool_call|too_many_tool_calls")
_FILTERED = re.compile(
    r"content_filter|refusal|safety|recitation|prohibited|blocklist|spii|sensitive|guardrail|toxic"
    r"|^(other|language|escalation)$"
)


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
    fragments: list[str] = []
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
        """Whether it is no new call. Some servers end a call by repeating its head, or all of it."""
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
    """Puts the tool calls of a stream back together.

    OpenAI numbers the pieces of each call. Other servers leave the number out, always send 0, or send ids
    that are missing, late, shared or new for each piece. So no one field says where a piece belongs.
    """

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self._by_id: dict[tuple[int | None, str], _Call] = {}

    def add(self, piece: Piece) -> int:
        """Add a piece to its call. Returns about how many characters that added."""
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


class _ContentPart(Value, frozen=True):
    text: str | None = None
    thinking: tuple[_ContentPart, ...] = ()


class _Delta(Value, frozen=True):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Json] | None = None
    extra_content: Json | None = None
    tool_calls: list[Piece] | None = None


class _Choice(Value, frozen=True):
    delta: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class CacheTokens(Value, frozen=True):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(Value, frozen=True):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: CacheTokens | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek
    cost: Any = None  # OpenRouter, as are the next two.
    is_byok: Any = None
    cost_details: Json | None = None


class _Chunk(Value, frozen=True):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


class ChatReader(Reader):
    def __init__(self, target: Target, show: Show) -> None:
        super().__init__(target, show)
        self._calls = CallAssembler()
        self._details: list[Json] = []
        self._provider_data: Json = {}

    def feed(self, data: str) -> None:
        if data == "[DONE]":
            self._may_be_unfinished |= not self.complete
            self.complete = self.ended = True
            return
        chunk = self._decode(data, _Chunk)
        if chunk.usage:
            self._tally(chunk.usage)
        if chunk.error or chunk.object == "error":
            raise reported(data)
        for choice in chunk.choices or ():
            if choice.error:
                raise reported(json.dumps(choice.error))
            if choice.delta:
                self._take(choice.delta)
            if choice.finish_reason:
                self._end(choice.finish_reason)

    def _tally(self, usage: _Usage) -> None:
        details, read = usage.prompt_tokens_details or CacheTokens(), usage.prompt_tokens or 0
        # Gemini counts its thinking in the total alone.
        written = max(usage.completion_tokens or 0, (usage.total_tokens or 0) - read if read else 0)
        cached = details.cached_tokens or usage.prompt_cache_hit_tokens
        self._count(read, written, cached, details.cache_write_tokens)
        if self._target.profile.reports_cost and isinstance(usage.cost, int | float):
            # With the user's own key, the model's maker sends a bill too.
            upstream = (usage.cost_details or {}).get("upstream_inference_cost") if usage.is_byok else 0
            self.usage = replace(self.usage, cost_usd=max(usage.cost + float(upstream or 0), 0))

    def _take(self, delta: _Delta) -> None:
        if thought := delta.reasoning_content or delta.reasoning:
            field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._provider_data["reasoning_field"] = field
            self._think(thought)
        for detail in delta.reasoning_details or ():
            self._weigh(len(str(detail)))
            self.progress += bool(self.progress)  # Sealed reasoning does not show that a reply has begun.
            self._details.append(detail)
            if not thought:
                self._think(str(detail.get("text") or detail.get("summary") or ""))
        if delta.extra_content:
            self._provider_data["extra_content"] = delta.extra_content
        if isinstance(delta.content, list):  # Mistral
            for part in delta.content:
                self._think("".join(inner.text or "" for inner in part.thinking))
                self._say(part.text)
        else:
            self._say(delta.content)
        if delta.refusal:
            self.stop = "refusal"
            self._say(delta.refusal)
        for piece in delta.tool_calls or ():
            has_arguments = piece.function and piece.function.arguments
            (self._grow if has_arguments else self._weigh)(self._calls.add(piece))

    def _end(self, reason: str) -> None:
        word = reason.lower()
        if _GAVE_UP.fullmatch(word):
            raise RequestError("the server gave up on the reply", reason, transient=True)
        self.complete = True
        self._may_be_unfinished = word.startswith(("tool_", "function_"))
        if _CUT.fullmatch(word):
            self.stop = "max_tokens"
        elif _MALFORMED.search(word):
            self._malformed, self._explanation = True, reason
        elif _FILTERED.search(word):
            self.stop, self._explanation = "refusal", reason
        elif not _FINISHED.fullmatch(word):
            self._explanation = reason

    def _finish(self) -> tuple[list[ToolCall], Json]:
        if self._details:
            self._provider_data["reasoning_details"] = _join_details(self._details)
        return self._calls.calls(), self._provider_data


def _join_details(fragments: list[Json]) -> list[Json]:
    """Join each block of reasoning, which OpenRouter streams in fragments but signs as a whole."""
    details = []
    for _, group in itertools.groupby(fragments, lambda part: (part.get("type"), part.get("index"))):
        parts = list(group)
        if parts[0].get("type") not in ("reasoning.text", "reasoning.summary"):
            details += parts
            continue
        key = parts[0]["type"].removeprefix("reasoning.")
        fields = parts[0] | {name: value for part in parts for name, value in part.items() if value}
        details.append(fields | {key: "".join(part.get(key) or "" for part in parts)})
    return details


class ChatCompletions(Api):
    path = "chat/completions"
    conversation_key = "messages"
    reader = ChatReader

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if target.profile.caches_on_request and target.provider.name == "openrouter":  # It holds calls back.
            self.headers = {"x-anthropic-beta": "fine-grained-tool-streaming-2025-05-14"}

    def fields(self, request: ModelRequest) -> Json:
        profile, effort = self.target.profile, self.effort
        model = self.target.provider.model_prefix + self.target.model
        fields: Json = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        if profile.temperature is not None:
            fields["temperature"] = profile.temperature
        if profile.caches_on_request:
            fields["cache_control"] = self.cache_mark
        if effort and profile.nests_effort:
            fields["reasoning"] = {"effort": effort}
        elif effort:
            fields["reasoning_effort"] = effort
        if request.tools:
            fields["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
            if not request.allow_calls:
                fields["tool_choice"] = "none"
        if request.schema:
            fields["response_format"] = {"type": "json_schema", "json_schema": named_schema(request.schema)}
        if request.system:
            fields["messages"] = [{"role": "system", "content": request.system}]
        return fields

    def user_items(self, message: UserMessage) -> list[Json]:
        return [{"role": "user", "content": _content(message.parts)}]

    def turn_items(self, turn: Turn) -> list[Json]:
        # Many chat templates pair calls and results by position, so the two lists must agree. A signature
        # covers the order of the calls, so there it is the results that move.
        calls = {call.id: call for call in turn.reply.calls}
        results = {result.provider_call_id: result for result in turn.results}
        order = list(calls if any(call.provider_data for call in calls.values()) else results)
        items = [self._assistant(turn.reply, [calls[key] for key in order])]
        items += [{"role": "tool", "tool_call_id": key, "content": results[key].text} for key in order]
        pictured: list[Part] = []
        for key in order:  # A tool message holds only text.
            if images := results[key].images:
                pictured += [Text(f"Images from the call {key} of {calls[key].name}:"), *images]
        return items + (self.user_items(UserMessage(tuple(pictured))) if pictured else [])

    def _assistant(self, reply: ModelReply, calls: list[ToolCall]) -> Json:
        data = reply.provider_data or {}
        message: Json = {"role": "assistant", "content": reply.text or None}
        message |= {key: data[key] for key in ("reasoning_details", "extra_content") if key in data}
        if "reasoning_field" in data:
            message[data["reasoning_field"]] = reply.reasoning
        if calls:
            message["tool_calls"] = [_call(call) for call in calls]
            if self.target.profile.needs_signed_calls and not any(call.provider_data for call in calls):
                message["tool_calls"][0]["extra_content"] = _UNSIGNED
            if self.target.profile.needs_reasoning_with_calls:
                message.setdefault("reasoning_content", "")
        return message


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.data}"


def named_schema(output: OutputSchema) -> Json:
    """A schema as OpenAI takes it. Its strict mode would refuse most that were not written for it."""
    return {"name": legal_name(output.name), "schema": output.schema, "strict": False}


def _call(call: ToolCall) -> Json:
    item = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return item | {"extra_content": call.provider_data} if call.provider_data else item


def _content(parts: Sequence[Part]) -> str | list[Json]:
    texts = texts_of(parts)
    if len(texts) == len(parts):  # Every server takes a string, and not every one a list.
        return "\n\n".join(texts)
    return [
        {"type": "image_url", "image_url": {"url": data_url(part)}}
        if isinstance(part, Image)
        else {"type": "text", "text": part.text}
        for part in parts
        if isinstance(part, Image) or part.text
    ]
