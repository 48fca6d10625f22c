"""What the built-in tools share: checked arguments and a compact schema."""

from __future__ import annotations

import abc
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from actors.cancel import CancelToken
from actors.errors import ToolError
from actors.model import ToolSpec
from actors.tool import Action, Arguments, Effect, Label

A = TypeVar("A", bound=msgspec.Struct)


def parameters(*required: str, **properties: dict[str, Any]) -> dict[str, Any]:
    """The schema of an object. Written by hand, because every request pays for each byte of it."""
    return {"type": "object", "properties": properties, "required": list(required)}


def field(kind: str, description: str = "", **more: Any) -> dict[str, Any]:
    return {"type": kind, **({"description": description} if description else {}), **more}


def check(arguments: Arguments, shape: type[A], tool: str) -> A:
    """Read arguments into a struct. Unknown ones are ignored, and ``"5"`` passes for 5."""
    try:
        return msgspec.convert(arguments, shape, strict=False)
    except msgspec.ValidationError as error:
        raise ToolError(f"Invalid arguments for {tool}: {error}") from None


def shown(arguments: Arguments, name: str) -> str:
    """An unchecked argument as text for a label."""
    return str(arguments.get(name, ""))


class BuiltinTool(abc.ABC, Generic[A]):
    spec: ToolSpec
    effect: ClassVar[Effect] = Effect.READ
    shape: type[A]

    def prepare(self, arguments: Arguments, token: CancelToken) -> Action:
        return self.plan(check(arguments, self.shape, self.spec.name), token)

    @abc.abstractmethod
    def label(self, arguments: Arguments) -> Label: ...

    @abc.abstractmethod
    def plan(self, call: A, token: CancelToken) -> Action:
        """As ``Tool.prepare``, with checked arguments."""
