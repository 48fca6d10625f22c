"""What a session is opened from: the caller's keywords, checked and frozen."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, get_args

from anvil.arguments import check_keywords, checked_directory, checked_list, checked_mode
from anvil.config.loading import load_settings
from anvil.config.settings import McpServer, Settings, StrPath
from anvil.core.elicitation import ElicitationHandler, ElicitationMode
from anvil.core.errors import UsageError
from anvil.core.events import Event
from anvil.core.redaction import secrets_in
from anvil.core.results import storable
from anvil.core.tool import PermissionMode
from anvil.core.values import Value
from anvil.providers.model_selection import ModelSource
from anvil.providers.profiles import checked_effort
from anvil.sessions.runtime_services import RuntimeServices
from anvil.sessions.session_rules import configured_rules

if TYPE_CHECKING:
    from anvil.permissions.rules import WrittenRule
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


class SessionSpec(Value, frozen=True, kw_only=True):
    """All that a caller asks of a session. What is None comes from the store or the settings."""

    id: str
    is_new: bool
    cwd: Path | None
    permission_mode: PermissionMode | None
    model: str | ModelSource | None
    reasoning_effort: str | None
    instructions: str
    tools: Callable[[], ToolChoice]
    rules: Sequence[WrittenRule]
    environ: Mapping[str, str]
    additional_directories: tuple[Path, ...]
    mcp_servers: Mapping[str, McpServer]
    on_elicitation: ElicitationHandler | None
    elicitation_modes: tuple[ElicitationMode, ...]
    sink: Callable[[Event], object] | None
    lane_events: bool
    lane_text: bool
    live_text: bool
    max_turns: int
    max_cost_usd: float
    check: str | None
    around_check: Callable[[], AbstractContextManager[object]]
    attempts: int
    undo: bool


def checked_spec(
    services: RuntimeServices, session_id: str, cwd: StrPath | None, options: SessionOptions, *, is_new: bool
) -> SessionSpec:
    check_keywords(options, SessionOptions.__annotations__)
    mode, model, sink = options.get("permission_mode"), options.get("model"), options.get("sink")
    if sink is not None and not callable(getattr(sink, "tell", None)):
        raise UsageError("sink must be a pykka.ActorRef, or another object with a tell method.")
    if (on_elicitation := options.get("on_elicitation")) is not None and not callable(on_elicitation):
        raise UsageError("on_elicitation must be a function.")
    if not callable(options.get("around_check") or nullcontext):
        raise UsageError("around_check must be a function that returns a context manager.")
    modes: tuple[Any, ...] = tuple(
        checked_list(options.get("elicitation_modes", ["form"]), "elicitation_modes")
    )
    if any(each not in get_args(ElicitationMode) for each in modes):
        raise UsageError("elicitation_modes may hold only 'form' and 'url'.")
    additional = checked_list(options.get("additional_directories", ()), "additional_directories")
    check, attempts = _check_and_attempts(services.settings, options)
    own = load_settings({"instructions": options.get("instructions"), "deny": options.get("deny")}, {}, None)
    instructions = (storable(each.instructions or "").strip() for each in (services.settings, own))
    return SessionSpec(
        id=session_id,
        is_new=is_new,
        cwd=None if cwd is None else checked_directory(cwd),
        permission_mode=None if mode is None else checked_mode(mode),
        model=model if model is None or isinstance(model, ModelSource) else services.qualify(model),
        reasoning_effort=checked_effort(options.get("reasoning_effort")),
        instructions="\n\n".join(filter(None, instructions)),
        tools=_tools(services, options.get("tools")),
        rules=[*services.rules, *configured_rules(own, {"deny": own.deny})],
        environ=_environ(services, options.get("env")),
        additional_directories=tuple(map(checked_directory, additional)),
        mcp_servers=load_settings({"mcp_servers": options.get("mcp_servers")}, {}, None).mcp_servers,
        on_elicitation=on_elicitation,
        elicitation_modes=modes,
        sink=None if sink is None else sink.tell,
        check=check,
        around_check=options.get("around_check") or nullcontext,
        attempts=attempts,
        undo=options.get("undo", True),
        lane_text=options.get("lane_text", True),
        live_text=options.get("live_text", True),
        lane_events=options.get("lane_events", False),
        max_turns=_own_or_default("max_turns", services.settings, options),
        max_cost_usd=_own_or_default("max_cost_usd", services.settings, options),
    )


def _tools(services: RuntimeServices, own: Sequence[Callable[..., Any]] | None) -> Callable[[], ToolChoice]:
    """Without tools of the session's own, nothing is loaded before the first prompt."""
    if not own:
        return services.tools
    choice = services.tools().with_more(checked_list(own, "tools"))
    return lambda: choice


def _environ(services: RuntimeServices, own: Mapping[str, str | None] | None) -> Mapping[str, str]:
    """Return the environment of the session's commands. Its secrets are redacted from now on."""
    if own is None:
        return services.environ
    if not isinstance(own, Mapping):
        raise UsageError("env must be a mapping of names to text.")
    for name, value in own.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise UsageError(f"env: {str(name).partition('=')[0]!r:.80} cannot name a variable.")
        if not isinstance(value, str | None) or "\0" in (value or ""):
            raise UsageError(f"env: the value of {name:.80} must be text with no NUL, or None to remove it.")
    secrets = secrets_in({name: value for name, value in own.items() if value})
    services.providers.redact.learn(
        each for each in secrets if not (each[:1] == "/" and os.path.exists(each))
    )
    return {name: value for name, value in {**services.environ, **own}.items() if value is not None}


def _own_or_default(name: str, settings: Settings, options: Mapping[str, object]) -> Any:
    """A keyword that is also a setting is checked as that is."""
    own = options.get(name)
    return getattr(settings if own is None else load_settings({name: own}, {}, None), name)


def _check_and_attempts(settings: Settings, options: SessionOptions) -> tuple[str | None, int]:
    own = load_settings({"check": options.get("check"), "attempts": options.get("attempts")}, {}, None)
    check = settings.check if own.check is None else own.check
    attempts = settings.attempts if options.get("attempts") is None else own.attempts
    if check is not None and (not check.strip() or "\0" in check):
        raise UsageError(f"check must be a command, not {check!r:.80}.")
    if attempts > 1 and not (settings.sandbox and check):
        raise UsageError("--attempts needs --sandbox, to keep them apart, and --check, to choose among them.")
    return check, attempts
