"""Makes a server's list of tools acceptable to model APIs, where one bad schema fails the whole request.

The changes only loosen a schema or mend a slip. The server still checks the arguments.
"""

from __future__ import annotations

import json
from typing import Any

import msgspec

from anvil.core.model import ToolSpec
from anvil.core.values import Value

MAX_TOOLS = 1000
MAX_DESCRIPTION_LENGTH = 8000
MAX_TOOL_BYTES = 100_000

Schema = dict[str, Any]
MAX_DEPTH = 32
BRANCHES = ("allOf", "anyOf", "oneOf")
REFUSED_AT_TOP = {*BRANCHES, "not", "enum", "const", "$ref", "$schema"}
HOLD_A_MAP = {"properties", "patternProperties", "$defs", "definitions"}
HOLD_SCHEMAS = {*BRANCHES, "prefixItems", "items", "additionalProperties", "not", "if", "then", "else"}


class Listing(Value, frozen=True):
    """A server's tools under its own names, and how to use them. ``faults`` name those left out."""

    tools: tuple[ToolSpec, ...] = ()
    instructions: str = ""
    faults: tuple[str, ...] = ()


class _Entry(msgspec.Struct, rename="camel"):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    execution: Any = None


def usable_tools(entries: list[Any]) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the usable entries of one page, mended, and what is wrong with a few of the others."""
    tools, faults = [], []
    for raw in entries[: MAX_TOOLS + 1]:
        try:
            tools.append(_usable(raw))
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            name = raw.get("name") if isinstance(raw, dict) else None
            faults.append(f"{name!r:.80} ({error})")
    return tools, faults[:5]


def _usable(raw: Any) -> dict[str, Any]:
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


def object_schema(schema: Schema) -> Schema:
    """Return a plain object's schema, with the properties of all branches. Too deep is a ``ValueError``."""
    _check_depth(schema, MAX_DEPTH)
    schema = _mended(schema)
    always = [_resolved(part, schema) for part in (*_parts(schema, "allOf"), schema)] + [schema]
    maybe = [_resolved(part, schema) for part in (*_parts(schema, "anyOf"), *_parts(schema, "oneOf"))]
    choices: dict[str, list[Schema]] = {}
    for part in maybe:
        for name, shape in part.get("properties", {}).items():
            choices.setdefault(name, []).append(shape)
    properties = {
        name: shapes[0] if len(shapes) == 1 else {"anyOf": shapes} for name, shapes in choices.items()
    }
    for part in always:
        properties |= part.get("properties", {})
    required = list(dict.fromkeys(name for part in always for name in part.get("required", ())))
    kept = {key: value for key, value in schema.items() if key not in REFUSED_AT_TOP}
    return kept | {"type": "object", "properties": properties} | ({"required": required} if required else {})


def _check_depth(value: Any, allowed: int) -> None:
    if isinstance(value, dict | list):
        if not allowed:
            raise ValueError(f"its schema is nested more than {MAX_DEPTH} deep")
        for inner in value.values() if isinstance(value, dict) else value:
            _check_depth(inner, allowed - 1)


def _mended(schema: Any) -> Schema:
    if not isinstance(schema, dict):
        return {}
    mended: Schema = {}
    for key, value in schema.items():
        if key in HOLD_A_MAP:
            if isinstance(value, dict):
                mended[key] = {name: _mended(inner) for name, inner in value.items()}
        elif key == "required":
            if isinstance(value, list):
                mended[key] = [name for name in value if isinstance(name, str)]
        elif key in HOLD_SCHEMAS and isinstance(value, dict):
            mended[key] = _mended(value)
        elif key in HOLD_SCHEMAS and isinstance(value, list):
            parts = [_mended(inner) for inner in value]
            # The old way to write a tuple.
            mended[key] = {"anyOf": parts or [{}]} if key == "items" else parts
        elif value is not None or key in ("const", "default"):
            mended[key] = value
    kind = mended.get("type")
    if kind == "array" or (isinstance(kind, list) and "array" in kind):
        mended.setdefault("items", {})
    return mended


def _parts(schema: Schema, key: str) -> list[Schema]:
    parts = schema.get(key)
    return parts if isinstance(parts, list) else []


def _resolved(part: Schema, root: Schema) -> Schema:
    match str(part.get("$ref")).split("/"):
        case ["#", "$defs" | "definitions" as section, name]:
            found: Schema = root.get(section, {}).get(name, {})
            return found
    return part
