"""Replies made of ordered blocks, as in Messages and Responses, which must go back as they came.

A ``ModelReply`` holds the text and the calls, and the engine may repair the calls. So its provider data is
only a layout: the order of the blocks, and the fields of each that nobody but the provider understands.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from anvil.core.values import ModelReply, ToolCall
from anvil.providers.api import Json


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
