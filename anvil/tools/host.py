"""Tools made from a host program's functions."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import types
import typing
from collections.abc import Callable, Coroutine
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

import msgspec

from anvil.actors.context import CALLERS_LOOP
from anvil.core.cancel_token import CancelToken, Flag
from anvil.core.errors import CancelledError, ToolError, UsageError, explain
from anvil.core.model import ToolSpec
from anvil.core.results import unusable
from anvil.core.tool import Access, Action, Arguments, Label
from anvil.core.values import Image, Outcome

if TYPE_CHECKING:
    import asyncio

P = ParamSpec("P")
R = TypeVar("R")

LOOP_CHECK_SECS = 0.2


class Tool(Generic[P, R]):
    """A function that a model can call. Make one with ``anvil.tool``; you can still call it yourself."""

    def __init__(
        self, function: Callable[P, R], read_only: bool, name: str | None, description: str | None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._adapter = HostTool(function, read_only, name, description)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)


@overload
def tool(
    function: Callable[P, R],
    /,
    *,
    read_only: bool = False,
    name: str | None = None,
    description: str | None = None,
) -> Tool[P, R]: ...


@overload
def tool(
    *, read_only: bool = False, name: str | None = None, description: str | None = None
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...


def tool(
    function: Callable[P, R] | None = None,
    /,
    *,
    read_only: bool = False,
    name: str | None = None,
    description: str | None = None,
) -> Tool[P, R] | Callable[[Callable[P, R]], Tool[P, R]]:
    """Make a tool of a function, plain or ``async``, from its name, docstring and type hints.

    A ``read_only`` tool runs unasked, side by side with others, and in read-only lanes. Any other is serial
    and needs permission. A parameter typed ``anvil.CancelToken`` gets the token, unseen by the model.
    Return text, an ``anvil.Image``, or anything that JSON can hold. An exception fails that one call.
    """
    if function is None:
        return lambda function: Tool(function, read_only, name, description)
    return Tool(function, read_only, name, description)


def adapt(function: Callable[..., Any]) -> HostTool:
    """Return the engine's side of a function. One that was not decorated is serial and gated."""
    return (function if isinstance(function, Tool) else tool(function))._adapter


class HostTool:
    """A host's function, as the engine sees it."""

    def __init__(
        self, function: Callable[..., Any], read_only: bool, name: str | None, description: str | None
    ) -> None:
        name = getattr(function, "__name__", "") if name is None else name
        is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        if is_generator or not callable(function):
            raise UsageError(f"A tool must be a function that returns its result, not {function!r:.80}.")
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise UsageError(f"{name!r} cannot name a tool. Pass name= with 1 to 64 letters, digits, _ or -.")
        if not isinstance(read_only, bool) or not isinstance(description, str | None):
            raise UsageError(f"For the tool {name}, read_only must be True or False, and description text.")
        self._function = function
        self._access = Access.READ if read_only else Access.EXTERNAL
        try:
            self._signature = inspect.signature(function)
            self._parameters = [_evaluated(p, function) for p in self._signature.parameters.values()]
            schema = _schema([p for p in self._parameters if not _is_token(p)])
        except (NameError, TypeError, ValueError) as error:
            raise UsageError(f"The tool {name} cannot be described to a model: {error}") from None
        self.spec = ToolSpec(name, description or inspect.getdoc(function) or name, schema)

    ignores_unknown_arguments = refuses_unknown_arguments = True

    def access(self, arguments: Arguments) -> Access:
        return self._access

    def label(self, arguments: Arguments) -> Label:
        shown = ", ".join(f"{key}={value!r:.100}" for key, value in arguments.items())
        return Label(f"{self.spec.name}({shown})", "read" if self._access is Access.READ else "other")

    def prepare(self, arguments: Arguments, token: CancelToken) -> Action:
        bound = self._signature.bind_partial()
        for parameter in self._parameters:
            bound.arguments[parameter.name] = (
                token if _is_token(parameter) else self._convert(parameter, arguments)
            )

        def run() -> Outcome:
            value = self._function(*bound.args, **bound.kwargs)
            if inspect.iscoroutine(value):
                loop = CALLERS_LOOP.get()
                value = _await_in(loop, value, token) if loop else _await(value, token)
            return _outcome(value)

        return Action(run)

    def _convert(self, parameter: inspect.Parameter, arguments: Arguments) -> object:
        if parameter.name not in arguments and parameter.default is not parameter.empty:
            return parameter.default
        try:
            return converted(arguments.get(parameter.name), parameter.annotation)
        except msgspec.ValidationError as error:
            problem = error if parameter.name in arguments else "it is required"
            raise ToolError(f"Invalid argument {parameter.name} for {self.spec.name}: {problem}") from None


def _evaluated(parameter: inspect.Parameter, function: Callable[..., Any]) -> inspect.Parameter:
    """Resolve a hint that is written as text. The return type is left alone, since it need not exist."""
    if parameter.annotation is parameter.empty:
        return parameter
    inner = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    namespace = getattr(inner, "__globals__", None) or vars(inspect.getmodule(inner) or typing)
    holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
    return parameter.replace(annotation=typing.get_type_hints(holder, namespace, include_extras=True)["hint"])


def converted(value: object, kind: Any) -> object:
    """Turn JSON data into a host's type. Raises ``msgspec.ValidationError`` if it does not fit."""
    return msgspec.convert(value, kind, strict=False, dec_hook=lambda path_type, text: path_type(text))


def schema_for(kind: Any) -> dict[str, Any]:
    """Return the JSON Schema of a host's type. Raises ``UsageError`` if JSON cannot hold it."""
    try:
        schema = msgspec.json.schema(kind, schema_hook=_path_schema)
    except (NameError, TypeError, ValueError) as error:
        raise UsageError(f"{kind!r:.80} cannot be described to a model: {error}") from None
    if reference := schema.pop("$ref", None):  # Providers want the object itself at the top.
        definitions, name = schema.pop("$defs"), reference.rpartition("/")[2]
        is_recursive = f'"{reference}"'.encode() in msgspec.json.encode(definitions)
        schema |= definitions[name] if is_recursive else definitions.pop(name)
        schema |= {"$defs": definitions} if definitions else {}
    return schema


def _path_schema(kind: type) -> dict[str, Any]:
    if not issubclass(kind, PurePath):
        raise TypeError(f"JSON cannot hold a {kind.__name__}.")
    return {"type": "string"}


def _is_token(parameter: inspect.Parameter) -> bool:
    return parameter.annotation in (CancelToken, CancelToken | None)


def _schema(parameters: list[inspect.Parameter]) -> dict[str, Any]:
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"{parameter} takes any number of arguments.")
        if parameter.name == "self":
            raise TypeError("it is an unbound method. Pass anvil.tool(instance.method).")
        if parameter.annotation is parameter.empty:
            raise TypeError(f"its parameter {parameter.name} has no type hint.")
    schemas, definitions = msgspec.json.schema_components(
        [parameter.annotation for parameter in parameters], schema_hook=_path_schema
    )
    return {
        "type": "object",
        "properties": {parameter.name: schema for parameter, schema in zip(parameters, schemas, strict=True)},
        "required": [parameter.name for parameter in parameters if parameter.default is parameter.empty],
        **({"$defs": definitions} if definitions else {}),
    }


def _await(coroutine: Coroutine[Any, Any, object], token: CancelToken) -> object:
    """Run a tool in a new event loop on its worker's thread, where blocking holds up nothing else."""
    import asyncio

    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        task = loop.create_task(coroutine)
        withdraw = token.on_cancel(lambda: loop.is_closed() or loop.call_soon_threadsafe(task.cancel))
        try:
            return loop.run_until_complete(task)
        except asyncio.CancelledError:
            raise CancelledError("The tool's task was cancelled.") from None
        finally:
            withdraw()


def _await_in(
    loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, object], token: CancelToken
) -> object:
    """Run a tool in the caller's loop. Wait for its task to end, so that its clean-up precedes its result."""
    import asyncio

    ended, tasks = Flag(), list[asyncio.Task[object]]()

    async def contained() -> object:
        try:
            return await coroutine
        except (SystemExit, KeyboardInterrupt) as error:  # These would stop the caller's loop.
            raise ToolError(explain(error)) from None

    def start() -> None:
        tasks.append(loop.create_task(contained()))
        tasks[0].add_done_callback(lambda _: ended.set())

    def soon(callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed, which the wait below finds out.
            loop.call_soon_threadsafe(callback)

    soon(start)
    withdraw = token.on_cancel(lambda: soon(lambda: tasks[0].cancel()))
    try:
        while not ended.wait(LOOP_CHECK_SECS):
            if loop.is_closed():
                raise ToolError("The event loop that started this prompt was closed.")
        return tasks[0].result()
    except asyncio.CancelledError:
        raise CancelledError("The tool's task was cancelled.") from None
    finally:
        withdraw()
        if inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED:
            coroutine.close()


def _outcome(value: object) -> Outcome:
    match value:
        case str():
            return Outcome(value)
        case None:
            return Outcome("Done.")
        case Image():
            return Outcome("An image.", images=(value,))
        case types.GeneratorType() | types.AsyncGeneratorType() | map() | filter():
            return unusable("It is a lazy iterator, whose work was not done. The tool must return a list.")
    try:
        return Outcome(msgspec.json.encode(value, enc_hook=str).decode())
    except Exception as error:  # The host's own ``__str__`` may raise anything.
        return unusable(explain(error))
