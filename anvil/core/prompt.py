"""A prompt as a caller gives it, and the parts that it is stored as."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from anvil.core.errors import UsageError
from anvil.core.events import Content
from anvil.core.records import OutputSchema
from anvil.core.results import checked_image, storable
from anvil.core.values import Image, Part, Resource, StructuredOutput, Text


class Prompt(msgspec.Struct, frozen=True):
    """Start a prompt. With ``response_schema``, the final answer must be JSON that fits that JSON Schema."""

    content: Content | Sequence[Content]
    response_schema: dict[str, Any] | None = None
    schema_name: str = "response"

    def __post_init__(self) -> None:
        if all(isinstance(part, Text) and (not part.text or part.text.isspace()) for part in parts_of(self)):
            raise UsageError("The prompt is empty.")


Converter = Callable[[Any], object]


class TypedPrompt(Prompt, frozen=True):
    """A prompt whose schema was made from a type. ``convert`` turns the answer's JSON data into that type."""

    convert: Converter | None = None


def converter_of(prompt: Prompt | None) -> Converter | None:
    return prompt.convert if isinstance(prompt, TypedPrompt) else None


def with_type(output: StructuredOutput, convert: Converter | None) -> StructuredOutput:
    """Give a valid answer the host's type. If the type refuses it, return that as a validation error."""
    if convert is None or output.status != "success":
        return output
    try:
        return StructuredOutput(output.schema_name, "success", convert(output.validated_output))
    except Exception as error:  # The type's own ``__post_init__`` may raise anything.
        problem = storable(f"{str(error) or type(error).__name__:.300}")
        return StructuredOutput(output.schema_name, "validation_error", errors=(problem,))


def parts_of(prompt: Prompt) -> tuple[Part, ...]:
    content = prompt.content if isinstance(prompt.content, list | tuple) else [prompt.content]
    return tuple(map(_part, content))


def schema_of(prompt: Prompt) -> OutputSchema | None:
    if prompt.response_schema is None:
        return None
    return OutputSchema(prompt.schema_name, prompt.response_schema)


def first_text(parts: Sequence[Part]) -> str:
    """Return the first text of a prompt, where a slash command would stand."""
    return next((part.text for part in parts if isinstance(part, Text)), "").lstrip()


def may_be_a_command(parts: Sequence[Part]) -> bool:
    """Whether a prompt starts with ``/word``. Only a scan of the skills can tell for certain."""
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
