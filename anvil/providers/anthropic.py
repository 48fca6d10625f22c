"""Anthropic's Messages API."""

from __future__ import annotations

from collections.abc import Iterable
from urllib.parse import quote

import msgspec

from anvil.core.model import ModelRequest, ToolSpec
from anvil.core.values import Image, Part, Text, ToolCall, ToolResult, Turn, UserMessage, Value
from anvil.engine.tool_index import FIND_TOOLS, found_in, without_definitions
from anvil.providers.api import Api, Block, Json, Reader, Show, Target, arguments_text, lay_out
from anvil.providers.failures import reported

_VERTEX_VERSION = "2026-10-21"
# The first deferred tool adds to the server's own prompt, so one that Claude never sees is always there.
_RESERVED = ToolSpec("anvil_reserved", "Not in use.", {"type": "object", "properties": {}})
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 32768, "max": 32768}
_USUAL_MAX_OUTPUT = 32_000


class _Delta(Value, frozen=True):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    stop_reason: str | None = None
    stop_details: Json | None = None


class _Usage(Value, frozen=True):
    input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens: int | None = None


class _Message(Value, frozen=True):
    usage: _Usage | None = None


class _Event(Value, frozen=True):
    type: str = ""
    index: int = 0
    message: _Message | str | None = None
    content_block: Json = msgspec.field(default_factory=dict)
    delta: _Delta = _Delta()
    usage: _Usage | None = None
    error: Json | str | None = None


class MessagesReader(Reader):
    def __init__(self, target: Target, show: Show) -> None:
        super().__init__(target, show)
        self._blocks: list[Block] = []
        self._by_index: dict[int, Block] = {}
        self._tokens: dict[str, int] = {}

    def feed(self, data: str) -> None:
        event = self._decode(data, _Event)
        if event.error or event.type == "error":
            raise reported(data)
        match event.type:
            case "message_start" if isinstance(event.message, _Message):
                self._tally(event.message.usage)
            case "content_block_start":
                self._weigh(len(data))
                self._open(event.index, event.content_block)
            case "content_block_delta":
                if event.index not in self._by_index:
                    self._open(event.index, {"type": "thinking" if event.delta.thinking else "text"})
                self._extend(self._by_index[event.index], event.delta)
            case "message_delta":
                self._tally(event.usage)
                self._end(event.delta)
            case "message_stop":
                self.complete = self.ended = True

    def _open(self, index: int, fields: Json) -> None:
        match fields.get("type"):
            case "text":
                block = Block("text", {})
            case "tool_use":
                block = Block("call", fields)
            case _:
                block = Block("provider_data", fields)
        self._blocks.append(block)
        self._by_index[index] = block
        self._extend(block, _Delta(fields.get("text"), fields.get("thinking")))

    def _extend(self, block: Block, delta: _Delta) -> None:
        self._say(delta.text)
        self._think(delta.thinking)
        self._grow(len(delta.partial_json or delta.signature or ""))
        if piece := delta.text or delta.thinking or delta.partial_json:
            block.pieces.append(piece)
        if delta.signature:
            block.fields["signature"] = (block.fields.get("signature") or "") + delta.signature

    def _tally(self, usage: _Usage | None) -> None:
        """Take in counts. They are running totals, and an event leaves out those that have not changed."""
        self._tokens |= {name: n for name, n in msgspec.structs.asdict(usage or _Usage()).items() if n}
        total = _Usage(**self._tokens)
        cached, stored = total.cache_read_input_tokens or 0, total.cache_creation_input_tokens or 0
        self._count((total.input_tokens or 0) + cached + stored, total.output_tokens, cached, stored)

    def _end(self, delta: _Delta) -> None:
        reason, details = delta.stop_reason, delta.stop_details or {}
        self.complete = self.complete or bool(reason)
        self._may_be_unfinished |= reason == "tool_use"
        if reason in ("max_tokens", "model_context_window_exceeded"):
            self.stop = "max_tokens"
        elif reason == "refusal":
            self.stop = "refusal"
            self._explanation = str(details.get("explanation") or details.get("category") or "")
        elif reason == "schema_enforcement_failed":
            self._malformed, self._explanation = True, reason
        elif reason not in (None, "end_turn", "tool_use", "stop_sequence"):
            self._explanation = str(reason)

    def _finish(self) -> tuple[list[ToolCall], Json]:
        calls, layout = [], []
        for block in self._blocks:
            fields = block.fields
            if block.kind == "call":
                arguments = block.content or arguments_text(fields.get("input") or None)
                calls.append(ToolCall(str(fields.get("id") or ""), str(fields.get("name") or ""), arguments))
                block.fields = {}
            elif fields.get("type") == "thinking":
                if self.stop != "end_turn" and not fields.get("signature"):
                    continue  # It was cut off before it was signed, and would be refused.
                block.fields = {"signature": ""} | fields | {"thinking": block.content}
            layout.append(block.slot)
        return calls, {"blocks": layout}


class Messages(Api):
    path = "messages"
    conversation_key = "messages"
    reader = MessagesReader

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if target.provider.names_model_in_path:
            self.path = f"{quote(target.model, safe='@')}:streamRawPredict"

    def fields(self, request: ModelRequest) -> Json:
        profile, effort = self.target.profile, self.effort
        max_output = profile.max_output or _USUAL_MAX_OUTPUT
        fields: Json = {"model": self.target.model, "max_tokens": max_output, "stream": True}
        if self.target.provider.names_model_in_path:
            del fields["model"]
            fields["anthropic_version"] = _VERTEX_VERSION
        # The server moves this mark to the last block, so no message changes from one request to the next.
        fields["cache_control"] = self.cache_mark
        if request.system.strip():  # This one lets lanes and new sessions share the tools and the prompt.
            fields["system"] = [{"type": "text", "text": request.system, "cache_control": self.cache_mark}]
        output: Json = {}
        if profile.adaptive:
            fields["thinking"] = {"type": "adaptive", "display": "summarized"}
            output = {"effort": effort} if effort and effort not in ("none", "minimal") else {}
        elif effort and (budget := _BUDGETS.get(effort)):
            fields["thinking"] = {"type": "enabled", "budget_tokens": min(budget, max_output // 2)}
        if request.schema:
            output["format"] = {"type": "json_schema", "schema": request.schema.schema}
        if output:
            fields["output_config"] = output
        if request.tools:
            eager = {"eager_input_streaming": True} if profile.streams_calls else {}
            tools = list(request.tools)
            if profile.defers_tools and any(tool.name == FIND_TOOLS for tool in tools):
                tools.append(_RESERVED)
            fields["tools"] = [
                {"name": tool.name, "description": tool.description, "input_schema": tool.parameters, **eager}
                | ({"defer_loading": True} if tool is _RESERVED or tool.name in self.deferred else {})
                for tool in tools
            ]
            if not request.allow_calls:
                fields["tool_choice"] = {"type": "none"}
        return fields

    def user_items(self, message: UserMessage) -> list[Json]:
        return [{"role": "user", "content": _content(message.parts) or "(empty)"}]

    def turn_items(self, turn: Turn) -> list[Json]:
        blocks = [_block(part, fields) for part, fields in lay_out(turn.reply, "blocks")]
        items = [{"role": "assistant", "content": blocks}]
        results, notes, found = [], [], found_in(turn, self.deferred)
        for result in turn.results:
            results.append(_result(result))
            if names := found.get(result.provider_call_id):  # The API refuses any text beside references.
                results[-1]["content"] = [{"type": "tool_reference", "tool_name": name} for name in names]
                notes += _content([Text(without_definitions(result.text))])
        return [*items, {"role": "user", "content": results + notes}] if results else items


def _block(part: str | ToolCall | None, fields: Json) -> Json:
    if isinstance(part, ToolCall):
        arguments = msgspec.Raw(part.arguments or "{}")
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}
    return fields if part is None else {"type": "text", "text": part}


def _result(result: ToolResult) -> Json:
    content = _content([Text(result.text), *result.images]) if result.images else result.text
    block = {"type": "tool_result", "tool_use_id": result.provider_call_id, "content": content}
    return block | {"is_error": True} if result.failed else block


def _content(parts: Iterable[Part]) -> list[Json]:
    """The parts as blocks, without blank text, which the API refuses."""
    return [
        {"type": "image", "source": {"type": "base64", "media_type": part.media_type, "data": part.data}}
        if isinstance(part, Image)
        else {"type": "text", "text": part.text}
        for part in parts
        if isinstance(part, Image) or part.text.strip()
    ]
