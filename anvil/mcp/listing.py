"""Reading a server's list of tools, within limits."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import msgspec

from anvil.core.model import ToolSpec
from anvil.core.values import Value
from anvil.mcp.schema import object_schema

if TYPE_CHECKING:
    from mcp_types import ListToolsResult

MAX_TOOLS = 1000
MAX_PAGES = 1000
MAX_DESCRIPTION_LENGTH = 8000
MAX_INSTRUCTIONS_LENGTH = 4000
MAX_TOOL_BYTES = 100_000

ENDLESS = f"its list does not end within {MAX_TOOLS} tools and {MAX_PAGES} pages"


class Listing(Value, frozen=True):
    """What a server offers: its tools under its own names, and how to use them. ``faults`` are the rest."""

    tools: tuple[ToolSpec, ...] = ()
    instructions: str = ""
    faults: tuple[str, ...] = ()


class _Entry(msgspec.Struct, rename="camel"):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    execution: Any = None


async def read_tools(
    fetch: Callable[[str | None], Awaitable[ListToolsResult]],
) -> tuple[tuple[ToolSpec, ...], bool]:
    """The tools of every page, sorted, and whether they are all."""
    tools: dict[str, ToolSpec] = {}
    cursor, followed, count, complete = None, set[str | None](), 0, False
    while not complete and cursor not in followed and len(followed) < MAX_PAGES and count < MAX_TOOLS:
        followed.add(cursor)
        page = await fetch(cursor)
        for tool in page.tools[: MAX_TOOLS - count]:
            tools.setdefault(tool.name, ToolSpec(tool.name, tool.description or "", tool.input_schema))
        count, cursor = count + len(page.tools), page.next_cursor
        complete = not cursor and count <= MAX_TOOLS
    return tuple(tools[name] for name in sorted(tools)), complete


def usable_tools(entries: list[Any]) -> tuple[list[dict[str, Any]], list[str]]:
    """The entries of one page, each made fit for a model, and what is wrong with a few of the others."""
    tools, faults = [], []
    for raw in entries[: MAX_TOOLS + 1]:
        try:
            tools.append(_mended(raw))
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            name = raw.get("name") if isinstance(raw, dict) else None
            faults.append(f"{name!r:.80} ({error})")
    return tools, faults[:5]


def _mended(raw: Any) -> dict[str, Any]:
    if len(json.dumps(raw, ensure_ascii=False).encode()) > MAX_TOOL_BYTES:
        raise ValueError(f"is defined in more than {MAX_TOOL_BYTES} bytes")
    entry = msgspec.convert(raw, _Entry)
    match entry.execution:
        case {"taskSupport": "required"}:
            raise ValueError("runs only as an MCP task, which Anvil does not use")
    return {
        "name": entry.name,
        "description": (entry.description or entry.name)[:MAX_DESCRIPTION_LENGTH],
        "inputSchema": object_schema(entry.input_schema or {}),
    }
