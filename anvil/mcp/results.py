"""Turning the result of an MCP call into an outcome."""

from __future__ import annotations

import binascii
import json
from collections.abc import Iterator
from typing import Any

from anvil.core.results import storable
from anvil.core.values import Image, Outcome, Resource

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # What every model API takes.
MAX_IMAGE_LENGTH = 5_000_000  # In base64.
MAX_IMAGES = 8
LONG_TEXT = 100  # From here on, structured content does not repeat a text or an image.


def outcome(result: dict[str, Any]) -> Outcome:
    """``result`` is as on the wire, and valid."""
    content, structured = result["content"], result.get("structuredContent")
    texts: list[str] = []
    images: list[Image] = []
    for block in content:
        part = _read(block)
        if isinstance(part, str):
            texts.append(part)
        elif len(images) < MAX_IMAGES:
            images.append(part)
            texts.append(f"[image {len(images)}: {part.media_type}]")
        else:
            texts.append(f"[image left out: a result holds at most {MAX_IMAGES}]")
    if structured is not None and not _repeats(structured, content, texts):
        told = {text for text in strings_in(content) if len(text) >= LONG_TEXT}
        texts.append(as_json(_without(told, structured)))
    text = storable("\n".join(texts))
    return Outcome(text or "(no content)", failed=result.get("isError") is True, images=tuple(images))


def _read(block: Any) -> str | Image:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "resource", "resource": {"uri": str(uri), "text": str(text)}}:
            return Resource(uri, text).text
        case {"type": "resource_link", "uri": str(uri)}:
            link = Resource(uri, name=str(block.get("name") or "")).text
            return f"{link} {block.get('description') or ''}".rstrip()
        case {"type": "image", "mimeType": str(kind), "data": str(data)}:
            return _image(kind.lower(), data)
        case {"type": "resource", "resource": {"mimeType": str(kind), "blob": str(data)}} if (
            kind in IMAGE_TYPES
        ):
            return _image(kind, data)
        case {"type": "resource", "resource": {"uri": str(uri)}}:
            return f"[binary resource left out: {uri}]"
        case {"type": "audio"}:
            return "[audio left out]"
    return as_json(block)


def _image(kind: str, data: str) -> str | Image:
    kind = kind.replace("image/jpg", "image/jpeg")
    if kind not in IMAGE_TYPES:
        return f"[image left out: models do not read {kind}]"
    try:
        data = binascii.b2a_base64(binascii.a2b_base64(data), newline=False).decode()
    except ValueError:
        data = ""
    if not data:
        return "[image left out: it is not base64]"
    if len(data) > MAX_IMAGE_LENGTH:
        return f"[image left out: it is over {MAX_IMAGE_LENGTH} bytes in base64]"
    return Image(kind, data)


def _repeats(structured: Any, content: list[Any], texts: list[str]) -> bool:
    """Servers are asked to send structured content as text too. Many wrap that same text in an object."""
    match structured:
        case {"result": value, **others} | {"content": value, **others} if not others:
            items = value if isinstance(value, list) else [value]
            if items and len(items) == len(texts) and (items == content or all(map(_says, texts, items))):
                return True
    return any(_says(text, structured) for text in texts)


def _without(told: set[str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without(told, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_without(told, inner) for inner in value]
    return "[as above]" if isinstance(value, str) and value in told else value


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from strings_in(inner)


def _says(text: str, value: Any) -> bool:
    try:
        return bool(text == value or json.loads(text) == value)
    except (ValueError, RecursionError):
        return False


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
