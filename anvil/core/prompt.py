"""A prompt as a caller gives it, and the parts that it is stored as."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from anvil.core.errors import UsageError
from anvil.core.events import Content
from anvil.core.records import OutputSchema
from anvil.core.results import checked_image, storable
from anvil.core.values import Image, Part, Resource, Text


class Prompt(msgspec.Struct, frozen=True):
    """Start a prompt. With ``response_schema``, the final answer must be JSON that fits that JSON Schema."""

    content: Content | Sequence[Content]
    response_schema: dict[str, Any] | None = None
    schema_name: str = "response"

    def __post_init__(self) -> None:
        if not any(
            not isinstance(part, Text) or (part.text and not part.text.isspace()) for part in parts_of(self)
        ):
            raise UsageError("The prompt is empty.")


def parts_of(prompt: Prompt) -> tuple[Part, ...]:
    content = prompt.content if isinstance(prompt.content, list | tuple) else [prompt.content]
    return tuple(map(_part, content))


def schema_of(prompt: Prompt) -> OutputSchema | None:
    if prompt.response_schema is None:
        return None
    return OutputSchema(prompt.schema_name, prompt.response_schema)


def first_text(parts: Sequence[Part]) -> str:
    """Where a slash command would stand."""
    return next((part.text for part in parts if isinstance(part, Text)), "").lstrip()


def may_be_a_command(parts: Sequence[Part]) -> bool:
    """Whether it starts with ``/word``. Only a scan of the skills can tell for certain."""
    return bool(re.match(r"/[^\s/]+(\s|$)", first_text(parts)))


def _part(content: object) -> Part:
    match content:
        case str():
            return Text(storable(content))
        case Image():
            return checked_image(content)
        case Resource(uri=str(uri), content=str() | None as text, name=str(name)):
            return Resource(storable(uri), text and storable(text), storable(name))
    raise UsageError(f"A prompt holds text, anvil.Image and anvil.Resource, not {content!r:.80}.")
