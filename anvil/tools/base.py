"""What the built-in tools share: checked arguments and a compact schema."""

from __future__ import annotations

import abc
import contextlib
import os
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from actors.cancel import CancelToken
from actors.errors import ToolError
from actors.model import ToolSpec
from actors.records import ToolKind
from actors.tool import Action, Arguments, Effect, Label
from anvil.tools.names import escape
from anvil.tools.workspace import Workspace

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


@contextlib.contextmanager
def file_errors(path: str) -> Iterator[None]:
    """Turn the system's complaints about a path into a failed call."""
    try:
        yield
    except FileNotFoundError:
        raise ToolError(
            f"{escape(path)} does not exist. Find the path with glob or list_directory."
        ) from None
    except OSError as error:
        raise ToolError(f"{escape(path)}: {error.strerror}.") from None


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


class WorkspaceTool(BuiltinTool[A]):
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def label_at(self, path: str, title: str, kind: ToolKind) -> Label:
        """A one-line label that points at a path, if there is one."""
        locations = (escape(os.path.normpath(self.workspace.locate(path))),) if path else ()
        title = escape(title.strip())
        return Label(title if len(title) <= 200 else f"{title[:100]}…{title[-99:]}", kind, locations)
