"""Short tools that stand for many, so that tools which are seldom used do not fill every request.

What ``find_tools`` has found is read from its results. So that needs no record of its own, and follows an
undo, a summary and a fork.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

import msgspec

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.model import ToolSpec
from anvil.core.tool import Access, Action, Arguments, Label
from anvil.core.values import Entry, Outcome, Turn, Value

FIND_TOOLS = "find_tools"
_DEFINITION = re.compile(r'(?m)^\{"name":"([^"\n]+)","description":.*\n?')


class ToolIndex(Value, frozen=True):
    """A ``Tool`` that only describes others. A call with arguments becomes a call of the one it names."""

    name: str
    subject: str
    listed: Mapping[str, ToolSpec]

    @property
    def spec(self) -> ToolSpec:
        properties = {
            "tool": {"type": "string", "enum": list(self.listed)},
            # Not an object, since some providers refuse one whose properties are not declared.
            "arguments": {"type": "string", "description": "A JSON object"},
        }
        description = f"{self.subject} Give no arguments to learn what one does and takes."
        parameters = {"type": "object", "properties": properties, "required": ["tool"]}
        return ToolSpec(self.name, description, parameters)

    def forwarded(self, arguments: Arguments) -> tuple[str, str] | None:
        """The name and the JSON arguments of the call that is meant, unless a description is."""
        tool, inner = str(arguments.get("tool")), arguments.get("arguments")
        if tool not in self.listed or inner in (None, ""):
            return None
        return tool, inner if isinstance(inner, str) else msgspec.json.encode(inner).decode()

    def access(self, arguments: Arguments) -> Access:
        return Access.READ

    def label(self, arguments: Arguments) -> Label:
        return Label(f"Look up the tool {arguments.get('tool')!s:.100}", "read")

    def prepare(self, arguments: Arguments, token: CancelToken) -> Action:
        if (spec := self.listed.get(str(arguments.get("tool")))) is None:
            raise ToolError(f"tool must be one of {', '.join(self.listed)}.")
        takes = msgspec.json.encode(spec.parameters).decode()
        text = f"{spec.description}\nTo run it, call again with arguments ({{}} for none) that fit: {takes}"
        return Action(lambda: Outcome(text))


def definition(spec: ToolSpec) -> str:
    """Return a tool as one line of a result of ``find_tools``."""
    return msgspec.json.encode(spec).decode()


def without_definitions(result: str) -> str:
    return _DEFINITION.sub("", result)


def found_in(turn: Turn, known: Collection[str]) -> dict[str, list[str]]:
    """Return the names of the ``known`` tools that each call of ``find_tools`` found, by the call's id."""
    searches = {call.id for call in turn.reply.calls if call.name == FIND_TOOLS} if known else ()
    return {
        result.provider_call_id: [name for name in _DEFINITION.findall(result.text) if name in known]
        for result in turn.results
        if result.provider_call_id in searches
    }


def all_found(entries: Sequence[Entry], known: Collection[str]) -> tuple[str, ...]:
    """Return the names of the ``known`` tools that a conversation has found, in the order of finding."""
    turns = (entry for entry in entries if isinstance(entry, Turn)) if known else ()
    found = (names for turn in turns for names in found_in(turn, known).values())
    return tuple(dict.fromkeys(name for names in found for name in names))
