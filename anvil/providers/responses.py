"""OpenAI's Responses API, used without storing anything at the provider."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec

from anvil.core.model import ModelRequest, ToolSpec
from anvil.core.values import Image, Part, Text, ToolCall, ToolResult, Turn, UserMessage, Value
from anvil.engine.tool_index import found_in
from anvil.providers.api import Api, Block, Json, Reader, Show, Target, arguments_text, lay_out, texts_of
from anvil.providers.chat import CacheTokens, data_url, named_schema
from anvil.providers.failures import reported


class _Usage(Value, frozen=True):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: CacheTokens | None = None


class _Response(Value, frozen=True):
    status: str | None = None
    output: list[Json] | None = None
    usage: _Usage | None = None
    incomplete_details: Json | None = None
    error: Any = None


class _Event(Value, frozen=True):
    type: str = ""
    delta: Any = None
    item: Json = msgspec.field(default_factory=dict)
    response: _Response = _Response()
    error: Any = None


class _Part(Value, frozen=True):
    text: str = ""
    refusal: str = ""


class ResponsesReader(Reader):
    """Makes the reply of the finished items, which hold everything again. Deltas are only shown."""

    def __init__(self, target: Target, show: Show) -> None:
        super().__init__(target, show)
        self._items: list[Json] = []
        self._deltas: list[str] = []
        self._open_call: Json | None = None

    def feed(self, data: str) -> None:
        event = self._decode(data, _Event)
        if usage := event.response.usage:
            cache = usage.input_tokens_details or CacheTokens()
            self._count(
                usage.input_tokens, usage.output_tokens, cache.cached_tokens, cache.cache_write_tokens
            )
        if event.error or event.response.error or event.type in ("error", "response.failed"):
            raise reported(data)
        match event.type.removeprefix("response."):
            case "output_text.delta" | "refusal.delta" if isinstance(event.delta, str):
                self._say(event.delta)
                self._deltas.append(event.delta)
            case "reasoning_summary_text.delta" | "reasoning_text.delta" if isinstance(event.delta, str):
                self._think(event.delta)
            case "reasoning_summary_part.added" if self._thoughts:
                self._think("\n\n")
            case "function_call_arguments.delta":
                self._grow(len(arguments_text(event.delta)))
            case "output_item.added" if event.item.get("type") == "function_call":
                self._weigh(len(data))
                self._open_call = event.item
            case "output_item.done":
                # Reasoning without a summary is all that comes while a model thinks in silence.
                is_silent = event.item.get("type") == "reasoning" and not event.item.get("summary")
                (self._weigh if is_silent and not self.progress else self._grow)(len(data))
                self._items.append(event.item)
                self._open_call = None
            case "completed" | "incomplete":
                self._end(event.response, cut=event.type == "response.incomplete")

    def _end(self, response: _Response, cut: bool) -> None:
        if len(response.output or ()) > len(self._items):
            self._items = response.output or []
        elif self._open_call and cut:
            self._items.append(self._open_call)
        if not self._thoughts:
            self._think("\n\n".join(part.text for item in self._items for part in _parts(item, "summary")))
        parts = [part for item in self._items if item.get("type") == "message" for part in _parts(item)]
        text, said = "".join(part.text or part.refusal for part in parts), "".join(self._deltas)
        if text.startswith(said):  # A server need not send deltas.
            self._say(text.removeprefix(said))
        reason = (response.incomplete_details or {}).get("reason")
        if reason == "content_filter" or any(part.refusal for part in parts):
            self.stop, self._explanation = "refusal", str(reason or "")
        elif cut or response.status == "incomplete":
            self.stop = "max_tokens"
        self.complete = self.ended = True

    def _finish(self) -> tuple[list[ToolCall], Json]:
        calls, blocks = [], []
        for item in self._items:
            fields = {key: item[key] for key in ("id", "phase") if item.get(key)}
            if item.get("type") == "function_call":
                call_id, name = (str(item.get(key) or "") for key in ("call_id", "name"))
                calls.append(ToolCall(call_id, name, arguments_text(item.get("arguments"))))
                blocks.append(Block("call", fields))
            elif item.get("type") == "message":
                blocks.append(Block("text", fields, [part.text or part.refusal for part in _parts(item)]))
            elif item.get("encrypted_content") or item.get("content"):  # Else it names what was not stored.
                blocks.append(Block("provider_data", item))
        return calls, {"items": [block.slot for block in blocks]}


def _parts(item: Json, key: str = "content") -> list[_Part]:
    return msgspec.convert(item.get(key) or [], list[_Part])


class Responses(Api):
    path = "responses"
    conversation_key = "input"
    reader = ResponsesReader

    def fields(self, request: ModelRequest) -> Json:
        profile, efforts, effort = self.target.profile, self.target.profile.efforts, self.effort
        fields: Json = {"model": self.target.model, "stream": True, "store": False}
        fields["prompt_cache_key"] = _cache_key(request)
        if efforts != ():
            fields["include"] = ["reasoning.encrypted_content"]
        if efforts or effort:
            fields["reasoning"] = {"summary": "auto"} if profile.summarizes_reasoning else {}
            fields["reasoning"] |= {"effort": effort} if effort else {}
        if request.system and profile.has_developer_role:  # GPT-6.2 puts ``instructions`` last, uncached.
            text = {"type": "input_text", "text": request.system}
            marked = [text | {"prompt_cache_breakpoint": {"mode": "explicit"}}]
            content = marked if profile.takes_breakpoints else request.system
            fields["input"] = [{"type": "message", "role": "developer", "content": content}]
        elif request.system:
            fields["instructions"] = request.system
        if request.tools:
            fields["tools"] = [_tool(tool) for tool in request.tools if tool.name not in self.deferred]
            if not request.allow_calls:
                fields["tool_choice"] = "none"
        if request.schema:
            fields["text"] = {"format": {"type": "json_schema", **named_schema(request.schema)}}
        return fields

    def user_items(self, message: UserMessage) -> list[Json]:
        return [{"type": "message", "role": "user", "content": _content(message.parts)}]

    def turn_items(self, turn: Turn) -> list[Json]:
        blocks = list(lay_out(turn.reply, "items"))
        while blocks and blocks[-1][0] is None:  # The API refuses reasoning that led to nothing.
            blocks.pop()
        items = [*(_item(part, fields) for part, fields in blocks), *map(_output, turn.results)]
        if names := dict.fromkeys(name for found in found_in(turn, self.deferred).values() for name in found):
            tools = [_tool(self.deferred[name]) for name in names]
            items.append({"type": "additional_tools", "role": "developer", "tools": tools})
        return items


def _tool(tool: ToolSpec) -> Json:
    """A tool without strict mode, which is the default and would make every optional argument required."""
    return {"type": "function", **msgspec.structs.asdict(tool), "strict": False}


def _cache_key(request: ModelRequest) -> str:
    """A key that all requests of a conversation share, so that they reach the machine that has its cache."""
    first = request.entries[0] if request.entries else None
    texts = texts_of(first.parts) if isinstance(first, UserMessage) else ()
    key = request.cache_key or request.system + "".join(text[:1000] for text in texts)
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32]


def _item(part: str | ToolCall | None, fields: Json) -> Json:
    if isinstance(part, ToolCall):
        call = {"call_id": part.id, "name": part.name, "arguments": part.arguments}
        return {"type": "function_call", **fields, **call}
    if part is None:
        return fields
    message = {"type": "message", "role": "assistant", **fields}
    if "id" not in fields:
        return message | {"content": part}
    content = [{"type": "output_text", "text": part, "annotations": []}]
    return message | {"status": "completed", "content": content}


def _output(result: ToolResult) -> Json:
    output = _content([Text(result.text), *result.images]) if result.images else result.text
    return {"type": "function_call_output", "call_id": result.provider_call_id, "output": output}


def _content(parts: Iterable[Part]) -> list[Json]:
    return [
        {"type": "input_image", "image_url": data_url(part), "detail": "auto"}
        if isinstance(part, Image)
        else {"type": "input_text", "text": part.text}
        for part in parts
    ]
