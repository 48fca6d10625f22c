"""One short tool that stands for many, so that tools which are seldom used do not fill every request."""

from __future__ import annotations

from collections.abc import Mapping

import msgspec

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.model import ToolSpec
from anvil.core.tool import Access, Action, Arguments, Label
from anvil.core.values import Outcome, Value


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
