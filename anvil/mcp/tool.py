"""One tool of an MCP server as a model sees it: its name, its call and its result.

An approval is remembered by name, so a name must never pass from one tool to another. It therefore depends
on the server's name and the tool's alone, never on what else happens to be running, and no two pairs give
the same one: a pair that cannot be written plainly gets a digest, which a plain name never ends in.
"""

from __future__ import annotations

import binascii
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from anvil.core.cancel_token import CancelToken
from anvil.core.model import ToolSpec
from anvil.core.results import storable
from anvil.core.tool import Access, Action, Arguments, Label, ProgressFeed, Tool
from anvil.core.values import Image, Outcome, Resource, Value

MAX_TITLE_LENGTH = 200

PREFIX = "mcp__"
MAX_LENGTH = 64
DIGEST_LENGTH = 12
SERVER_LENGTH = 20  # In a name that is cut, so that the tool's own name still shows.
LEGAL = re.compile(rf"[A-Za-z0-9_-]{{1,{MAX_LENGTH}}}")
DIGESTED = re.compile(rf".*-[0-9a-f]{{{DIGEST_LENGTH}}}")

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # What every model API takes.
MAX_IMAGE_LENGTH = 5_000_000  # In base64.
MAX_IMAGES = 8
LONG_TEXT = 100  # From here on, structured content does not repeat a text or an image.


class McpTool(Value, frozen=True, eq=False):
    """A tool of the named ``server``, which itself calls it ``bare``.

    It ``is_safe`` only if the user lists it in ``safe_tools``, or Anvil does for Bifrost. What a server says
    of its own tools, ``readOnlyHint`` included, is never read: nothing holds the server to it.
    """

    spec: ToolSpec
    server: str
    bare: str
    is_safe: bool
    instructions: str
    send: Callable[[Arguments, CancelToken, ProgressFeed], dict[str, Any]]

    def access(self, arguments: Arguments) -> Access:
        return Access.READ if self.is_safe else Access.EXTERNAL

    def label(self, arguments: Arguments) -> Label:
        name = self.spec.name
        title = f"{name} {json.dumps(arguments, ensure_ascii=False)}" if arguments else name
        if len(title) > MAX_TITLE_LENGTH:
            title = f"{title[: MAX_TITLE_LENGTH - 1]}…"
        return Label(title, "read" if self.is_safe else "other")

    def prepare(self, arguments: Arguments, token: CancelToken) -> Action:
        feed = ProgressFeed()

        def run() -> Outcome:
            token.raise_if_cancelled()
            return outcome(self.send(arguments, token, feed))

        return Action(run, progress=feed)


def with_server_instructions(system: str, tools: Iterable[Tool]) -> str:
    """Add to a system prompt what the servers of these tools say about using them."""
    said = {tool.server: tool.instructions for tool in tools if isinstance(tool, McpTool)}
    notes = (f"The MCP server {name!r} says of its tools:\n{text}" for name, text in said.items() if text)
    return "\n\n".join((system, *notes))


def qualified(server: str, tool: str, taken: Collection[str]) -> str:
    name = f"{PREFIX}{server}__{tool}"
    splits_one_way = "__" not in f"{server}_"
    if splits_one_way and LEGAL.fullmatch(name) and not DIGESTED.fullmatch(name) and name not in taken:
        return name
    return digested(server, tool)


def digested(server: str, tool: str, salt: str = "") -> str:
    import hashlib

    digest = hashlib.sha256(ascii((server, tool, salt)).encode()).hexdigest()[:DIGEST_LENGTH]
    readable = f"{PREFIX}{server[:SERVER_LENGTH]}__{tool}"[: MAX_LENGTH - DIGEST_LENGTH - 1]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', readable)}-{digest}"


def can_stand_bare(tool: str, taken: Collection[str]) -> bool:
    return bool(LEGAL.fullmatch(tool)) and not tool.startswith(PREFIX) and tool not in taken


def outcome(result: dict[str, Any]) -> Outcome:
    """Turn a call's result, which is valid and as on the wire, into an outcome."""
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
        case {"type": "resource", "resource": {"mimeType": kind, "blob": str(data)}} if kind in IMAGE_TYPES:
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
    """Tell whether the text says all of the structured content. Many servers only wrap it in an object."""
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
