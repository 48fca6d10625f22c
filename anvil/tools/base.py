"""What the built-in tools share: a context, checked arguments, and a spec made from their struct.

msgspec's own schemas have titles, defaults and references, and every request would pay for those bytes.
"""

from __future__ import annotations

import abc
import functools
import os
import types
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic, Literal, TypeVar

import msgspec

from anvil.catalog.definitions import Skill
from anvil.config.settings import DEFAULTS, Count, Settings
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.model import ModelTraits, ToolSpec
from anvil.core.seen_files import SeenFiles
from anvil.core.tool import Access, Action, Arguments, Intent, Label
from anvil.core.values import Outcome, ToolKind, Value
from anvil.file_names import escape
from anvil.permissions.policy import Scope
from anvil.processes.runner import patiently
from anvil.tools.background import BackgroundCommands
from anvil.workspace.workspace import Workspace

if TYPE_CHECKING:
    from anvil.sandbox.sandbox import Sandbox


Schema = dict[str, Any]

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
A = TypeVar("A", bound=msgspec.Struct)


def shown(arguments: Arguments, name: str) -> str:
    """An unchecked argument as text for a label."""
    return str(arguments.get(name, ""))


class ToolContext(Value, frozen=True):
    """What the built-in tools of one prompt or lane work with."""

    workspace: Workspace
    settings: Settings = DEFAULTS
    skills: Sequence[Skill] = ()
    sandbox: Sandbox | None = None
    scope: Scope = Scope.FULL
    seen: SeenFiles = msgspec.field(default_factory=SeenFiles)
    commands: BackgroundCommands = msgspec.field(default_factory=BackgroundCommands)
    accepts_images: bool | None = None  # Of the model. None where that is not known.

    def for_model(self, traits: ModelTraits, seen: SeenFiles) -> ToolContext:
        return msgspec.structs.replace(self, seen=seen, accepts_images=traits.accepts_images)


class BuiltinTool(abc.ABC, Generic[A]):
    """A tool of Anvil's own. Each prompt and each lane has its own instance."""

    name: ClassVar[str]
    description: str
    call_type: type[A]  # The struct of its arguments.
    usual_access: ClassVar[Access] = Access.READ
    ignores_unknown_arguments = True

    def __init__(self, context: ToolContext) -> None:
        self.context = context
        self.workspace = context.workspace

    @classmethod
    def is_offered(cls, context: ToolContext) -> bool:
        return True

    @functools.cached_property
    def spec(self) -> ToolSpec:
        return ToolSpec(self.name, self.description, schema_of(self.call_type))

    def access(self, arguments: Arguments) -> Access:
        return self.usual_access

    def prepare(self, arguments: Arguments, token: CancelToken) -> Action:
        """Check a call's arguments. Unknown ones are ignored, and ``"5"`` passes for 5."""
        try:
            call = msgspec.convert(arguments, self.call_type, strict=False)
        except msgspec.ValidationError as error:
            raise ToolError(f"Invalid arguments for {self.name}: {error}") from None
        return self.action(call, token)

    @abc.abstractmethod
    def label(self, arguments: Arguments) -> Label: ...

    @abc.abstractmethod
    def action(self, call: A, token: CancelToken) -> Action:
        """Do the work of ``Tool.prepare``, with checked arguments."""

    def label_at(self, words: str, path: str, kind: ToolKind) -> Label:
        """Return a one-line label of some words and a path, which it points at if there is one."""
        locations = (escape(os.path.normpath(self.workspace.locate(path))),) if path else ()
        title = escape(f"{words} {path}".strip())
        return Label(title if len(title) <= 200 else f"{title[:100]}…{title[-99:]}", kind, locations)

    def reading(self, path: str, real: Path, read: Callable[[], str | Outcome], token: CancelToken) -> Action:
        """The action of a call that reads at a path, which ``real`` is the resolved form of."""

        def run() -> Outcome:
            result = patiently(read, token)
            return Outcome(result) if isinstance(result, str) else result

        return Action(run, Intent(paths=self.workspace.spellings(path, real)))


class Param(msgspec.Struct, frozen=True):
    """What a model is told of an argument, as in ``Annotated[int, Param("Lines to skip")]``."""

    description: str = ""
    listed: bool = True  # One that is not is still taken. Its tool may list it where it applies.
    required: bool = False  # Ask for it, although the struct can do without.
    shown_as: Any = None  # A narrower type than the one that is taken.


FilePath = Annotated[str, Param("Relative path")]
Continuation = Annotated[Count, Param("Only if a cut result asks")]


@functools.cache
def schema_of(struct: type[msgspec.Struct]) -> Schema:
    """Return the JSON Schema of a tool's arguments. The result is shared, so copy what you change."""
    properties, required = {}, []
    for field in msgspec.structs.fields(struct):
        notes = getattr(field.type, "__metadata__", ())
        param = next((note for note in notes if isinstance(note, Param)), Param())
        if param.listed:
            schema = _schema(param.shown_as or field.type)
            described = {"description": param.description} if param.description else {}
            properties[field.name] = {"type": schema["type"], **described, **schema}
            if field.required or param.required:
                required.append(field.name)
    return {"type": "object", "properties": properties, "required": required}


def _schema(hint: Any) -> Schema:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (Annotated, typing.Union, types.UnionType):  # The only unions are those with None.
        return _schema(arguments[0])
    if origin is Literal:
        return {"type": "string", "enum": list(arguments)}
    if origin is tuple:
        return {"type": "array", "items": _schema(arguments[0])}
    return {"type": _JSON_TYPES[hint]} if hint in _JSON_TYPES else schema_of(hint)
