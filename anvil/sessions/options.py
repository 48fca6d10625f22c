"""The keywords that a session is opened with, and their checks. A wrong one is a ``UsageError``."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, get_args

from msgspec.structs import replace

from anvil.arguments import check_keywords, checked_directory, checked_list, checked_mode
from anvil.config.settings import McpServer, Settings, StrPath, load_settings
from anvil.core.elicitation import ElicitationHandler, ElicitationMode
from anvil.core.errors import UsageError
from anvil.core.events import Event
from anvil.core.redaction import secrets_in
from anvil.core.results import storable
from anvil.core.tool import PermissionMode
from anvil.providers.profiles import checked_effort
from anvil.providers.registry import ModelSource
from anvil.sessions.runtime_services import RuntimeServices

if TYPE_CHECKING:
    from anvil.sessions.tool_choice import ToolChoice


class Sink(Protocol):
    """Takes events on the session's own thread, so it must not block. A ``pykka.ActorRef`` is one."""

    def tell(self, message: Event, /) -> object: ...


class SessionOptions(TypedDict, total=False):
    """The keywords of ``new_session`` and ``load_session``."""

    permission_mode: PermissionMode | None
    model: str | ModelSource | None
    reasoning_effort: str | None
    instructions: str | None
    tools: Sequence[Callable[..., Any]]
    deny: Sequence[str]
    env: Mapping[str, str | None]
    additional_directories: Sequence[StrPath]
    mcp_servers: Mapping[str, McpServer | Mapping[str, Any]]
    on_elicitation: ElicitationHandler | None
    elicitation_modes: Sequence[ElicitationMode]
    sink: Sink | None
    lane_events: bool
    lane_text: bool
    live_text: bool
    max_turns: int | None
    max_cost_usd: float | None
    check: str | None
    around_check: Callable[[], AbstractContextManager[object]] | None
    attempts: int | None
    undo: bool


def checked_options(runtime: RuntimeServices, options: SessionOptions) -> SessionOptions:
    """Check the keywords that are not settings. The result has the model's full name, and real paths."""
    check_keywords(options, SessionOptions.__annotations__)
    if (sink := options.get("sink")) is not None and not callable(getattr(sink, "tell", None)):
        raise UsageError("sink must be a pykka.ActorRef, or another object with a tell method.")
    if (on_elicitation := options.get("on_elicitation")) is not None and not callable(on_elicitation):
        raise UsageError("on_elicitation must be a function.")
    if not callable(options.get("around_check") or nullcontext):
        raise UsageError("around_check must be a function that returns a context manager.")
    modes: list[Any] = checked_list(options.get("elicitation_modes", ["form"]), "elicitation_modes")
    if any(each not in get_args(ElicitationMode) for each in modes):
        raise UsageError("elicitation_modes may hold only 'form' and 'url'.")
    additional = checked_list(options.get("additional_directories", ()), "additional_directories")
    mode, model = options.get("permission_mode"), options.get("model")
    return {
        **options,
        "permission_mode": None if mode is None else checked_mode(mode),
        "model": model if model is None or isinstance(model, ModelSource) else runtime.qualify(model),
        "reasoning_effort": checked_effort(options.get("reasoning_effort")),
        "additional_directories": list(map(checked_directory, additional)),
        "elicitation_modes": modes,
    }


def session_settings(shared: Settings, options: SessionOptions) -> Settings:
    """Return the runtime's settings with the session's own limits and check, and with both instructions."""
    names = ("max_turns", "max_cost_usd", "check", "attempts", "instructions")
    given = {name: value for name, value in options.items() if name in names and value is not None}
    own = load_settings(given, {}, None)
    instructions = (storable(each.instructions or "").strip() for each in (shared, own))
    changes = {name: getattr(own, name) for name in given}
    settings = replace(shared, **changes | {"instructions": "\n\n".join(filter(None, instructions))})
    if (check := settings.check) is not None and (not check.strip() or "\0" in check):
        raise UsageError(f"check must be a command, not {check!r:.80}.")
    if settings.attempts > 1 and not (settings.sandbox and check):
        raise UsageError("--attempts needs --sandbox, to keep them apart, and --check, to choose among them.")
    return settings


def session_tools(
    runtime: RuntimeServices, own: Sequence[Callable[..., Any]] | None
) -> Callable[[], ToolChoice]:
    """Return what gives the session's tools. Without any of its own, none loads before the first prompt."""
    if not own:
        return runtime.tools
    choice = runtime.tools().with_more(checked_list(own, "tools"))
    return lambda: choice


def session_environ(runtime: RuntimeServices, own: Mapping[str, str | None] | None) -> Mapping[str, str]:
    """Return the environment of the session's commands. Its secrets are redacted from now on."""
    if own is None:
        return runtime.environ
    if not isinstance(own, Mapping):
        raise UsageError("env must be a mapping of names to text.")
    for name, value in own.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise UsageError(f"env: {str(name).partition('=')[0]!r:.80} cannot name a variable.")
        if not isinstance(value, str | None) or "\0" in (value or ""):
            raise UsageError(f"env: the value of {name:.80} must be text with no NUL, or None to remove it.")
    secrets = secrets_in({name: value for name, value in own.items() if value})
    runtime.providers.redact.learn(each for each in secrets if not (each[:1] == "/" and os.path.exists(each)))
    return {name: value for name, value in {**runtime.environ, **own}.items() if value is not None}
