"""Every setting, with its type, limits and default. ``config`` fills them in."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

import msgspec

from actors.gate import Mode

PermissionMode = Mode
StrPath = str | os.PathLike[str]
Api = Literal["openai", "anthropic", "responses"]

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(gt=0)]
Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9)]


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A misspelt key is an error, since ignoring it could drop a limit."""


class McpServer(Section, frozen=True, kw_only=True):
    """An MCP server: either a ``command`` to start or a ``url`` to connect to.

    ``safe_tools`` vouches that those tools change nothing, so they run unasked and side by side. Without a
    ``transport``, a URL whose path ends in ``/sse`` is SSE and any other is streamable HTTP.
    """

    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    url: str | None = None
    headers: dict[str, str] = {}
    transport: Literal["http", "sse"] | None = None
    safe_tools: tuple[str, ...] = ()
    timeout_secs: Seconds = 300


class ProviderSettings(Section, frozen=True, kw_only=True):
    api: Api = "openai"
    base_url: str
    api_key_env: str | None = None


class WebSettings(Section, frozen=True, kw_only=True):
    search_url: str | None = None
    allow_hosts: tuple[str, ...] | None = None
    allow_private: bool = False


class Settings(Section, frozen=True, kw_only=True):
    model: str | None = None
    reasoning_effort: str | None = None
    context_window: Positive | None = None
    model_aliases: dict[str, str] = {}
    providers: dict[str, ProviderSettings] = {}
    llm_idle_timeout_secs: Seconds = 300
    llm_stall_timeout_secs: Seconds = 60
    llm_retries: Count = 3

    permission_mode: PermissionMode | None = None
    allow: tuple[str, ...] = ()
    add_dir: tuple[str, ...] = ()

    agents_dir: tuple[str, ...] = ()
    plugin_dir: tuple[str, ...] = ()
    no_bundled_agents: bool = False
    no_project_files: bool = False

    mcp_servers: dict[str, McpServer] = {}
    no_bifrost: bool = False
    web: WebSettings = WebSettings()
    no_web: bool = False

    max_turns: Count = 0
    max_parallel: Annotated[int, msgspec.Meta(ge=1, le=32)] = 6
    max_sessions: Positive = 2000
    lane_controls: bool = False
    lane_timeout_secs: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0
    lane_token_budget: Count = 0
    worktree_lanes: bool = False

    trace_jsonl: str | None = None

    # Only the command line reads these.
    cwd: str | None = None
    output_format: Literal["text", "json", "stream-json"] = "text"
    response_schema: str | None = None
    timeout_secs: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0
    no_store: bool = False


class Options(TypedDict, total=False):
    """The settings that ``Runtime`` takes as keywords. Each has the meaning that it has in the config."""

    reasoning_effort: str | None
    context_window: int | None
    model_aliases: Mapping[str, str]
    providers: Mapping[str, Mapping[str, str]]
    llm_idle_timeout_secs: float
    llm_stall_timeout_secs: float
    llm_retries: int
    permission_mode: PermissionMode | None
    allow: Sequence[str]
    add_dir: Sequence[StrPath]
    agents_dir: Sequence[StrPath]
    plugin_dir: Sequence[StrPath]
    no_bundled_agents: bool
    no_project_files: bool
    mcp_servers: Mapping[str, McpServer | Mapping[str, Any]]
    no_bifrost: bool
    web: Mapping[str, Any]
    no_web: bool
    max_turns: int
    max_parallel: int
    max_sessions: int
    lane_controls: bool
    lane_timeout_secs: float
    lane_token_budget: int
    worktree_lanes: bool
    trace_jsonl: StrPath | None
