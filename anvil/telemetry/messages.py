"""The content of prompts, requests and replies, in the form of the GenAI conventions' messages."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from anvil.core.model import ModelRequest
from anvil.core.prompt import Prompt, parts_of
from anvil.core.results import storable
from anvil.core.values import Entry, Image, ModelReply, Part, UserMessage

_Json = dict[str, object]

_FINISH_REASONS = {"end_turn": "stop", "max_tokens": "length", "refusal": "content_filter"}


def of_prompt(prompt: Prompt) -> _Json:
    return {"gen_ai.input.messages": [_from_user(parts_of(prompt))]}


def of_answer(text: str, stop: str) -> _Json:
    message = {**_from_model(ModelReply(text)), "finish_reason": _FINISH_REASONS.get(stop, stop)}
    return {"gen_ai.output.messages": [message]}


def of_request(request: ModelRequest) -> _Json:
    return {
        "gen_ai.system_instructions": [{"type": "text", "content": request.system}],
        "gen_ai.input.messages": list(_history(request.entries)),
    }


def of_reply(reply: ModelReply) -> _Json:
    return {"gen_ai.output.messages": [{**_from_model(reply), "finish_reason": finish_reason(reply)}]}


def finish_reason(reply: ModelReply) -> str:
    return "tool_call" if reply.calls and reply.stop == "end_turn" else _FINISH_REASONS[reply.stop]


def as_text(value: object) -> str:
    """Return text as it is and anything else as JSON, since not every backend takes nested attributes."""
    return storable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _history(entries: Sequence[Entry]) -> Iterator[_Json]:
    for entry in entries:
        if isinstance(entry, UserMessage):
            yield _from_user(entry.parts)
            continue
        yield _from_model(entry.reply)
        for result in entry.results:
            part = {"type": "tool_call_response", "id": result.provider_call_id, "response": result.text}
            yield {"role": "tool", "parts": [part]}


def _from_user(parts: Sequence[Part]) -> _Json:
    texts = (f"[{part.media_type}]" if isinstance(part, Image) else part.text for part in parts)
    return {"role": "user", "parts": [{"type": "text", "content": text} for text in texts]}


def _from_model(reply: ModelReply) -> _Json:
    said = {"reasoning": reply.reasoning, "text": reply.text}
    parts = [{"type": kind, "content": text} for kind, text in said.items() if text]
    for call in reply.calls:
        parts.append({"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments})
    return {"role": "assistant", "parts": parts}
