"""Ollama's own chat API. Unlike its Chat Completions, it takes a window, and can be told not to cut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from anvil.core.model import ModelRequest
from anvil.core.values import Image, Part, Text, ToolCall, Turn, UserMessage, Value
from anvil.providers.api import Api, Json, Reader, Show, Target, arguments_text, texts_of
from anvil.providers.chat import Piece
from anvil.providers.failures import RequestError, reported

_LONGEST_MARKER = 8  # In tokens. Ollama also holds back what only ends a message or a thought.


class _Message(Value, frozen=True):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[Piece] | None = None


class _Line(Value, frozen=True):
    message: _Message = _Message()
    logprobs: list[Any] | None = None
    done: bool = False
    done_reason: str = "stop"
    prompt_eval_count: int = 0
    eval_count: int = 0
    error: Any = None


class OllamaReader(Reader):
    def __init__(self, target: Target, show: Show) -> None:
        super().__init__(target, show)
        self._calls: list[ToolCall] = []
        self._held = 0  # The latest tokens, of which nothing has been shown.

    def feed(self, data: str) -> None:
        line = self._decode(data, _Line)
        if line.error:
            if "error parsing tool call" not in str(line.error):
                raise reported(data)
            self._malformed, self._explanation = True, str(line.error)
            self.complete = self.ended = True
        message, tokens = line.message, len(line.logprobs or ())
        self._grow(tokens)
        self._held = 0 if message.content or message.thinking or message.tool_calls else self._held + tokens
        self._think(message.thinking)
        self._say(message.content)
        for call in message.tool_calls or ():
            if function := call.function:
                self._grow(len(data))
                arguments = arguments_text(function.arguments)
                self._calls.append(ToolCall(str(call.id or ""), function.name or "", arguments))
        if line.done:
            self._end(line)

    def _end(self, line: _Line) -> None:
        self._count(line.prompt_eval_count, line.eval_count, 0, 0)
        if line.done_reason not in ("stop", "length"):
            raise RequestError("the server gave up on the reply", line.done_reason, transient=True)
        self.complete = self.ended = True
        if self._held > _LONGEST_MARKER and not self._calls:
            cut = line.done_reason == "length"
            self._malformed = True
            self._explanation = "the call was cut off" if cut else "Ollama could not read the call"
        elif line.done_reason == "length":
            self.stop = "max_tokens"

    def _finish(self) -> tuple[list[ToolCall], Json]:
        return self._calls, {}


class OllamaChat(Api):
    path = "/api/chat"
    conversation_key = "messages"
    reader = OllamaReader
    has_json_lines = True

    def fields(self, request: ModelRequest) -> Json:
        profile = self.target.profile
        # Left to itself, Ollama drops the oldest messages, or the oldest tokens, without a word.
        fields: Json = {"model": self.target.model, "stream": True, "truncate": False, "shift": False}
        fields["options"] = {"num_ctx": profile.context_window}
        if self.effort:  # Only a model with known efforts takes a level.
            fields["think"] = self.effort if profile.efforts else self.effort != "none"
        if request.tools and request.allow_calls:  # There is no way to offer tools and forbid them.
            fields["tools"] = [{"type": "function", "function": tool} for tool in request.tools]
            if profile.streams_calls:  # Nothing else makes it send a line for each token of a call.
                fields["logprobs"] = True
        if request.schema:
            fields["format"] = request.schema.schema
        if request.system:
            fields["messages"] = [{"role": "system", "content": request.system}]
        return fields

    def user_items(self, message: UserMessage) -> list[Json]:
        return [{"role": "user", **_content(message.parts)}]

    def turn_items(self, turn: Turn) -> list[Json]:
        reply, calls = turn.reply, {call.id: call for call in turn.reply.calls}
        message: Json = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            message["thinking"] = reply.reasoning
        items = [message]
        for result in turn.results:  # Templates pair calls and results by position.
            call = calls[result.provider_call_id]
            function = {"name": call.name, "arguments": msgspec.Raw(call.arguments or "{}")}
            message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
            content = _content([Text(result.text), *result.images])
            items.append({"role": "tool", "tool_name": call.name, "tool_call_id": call.id, **content})
        return items


def _content(parts: Sequence[Part]) -> Json:
    text = "\n\n".join(texts_of(parts))
    images = [part.data for part in parts if isinstance(part, Image)]
    return {"content": text, "images": images} if images else {"content": text}
