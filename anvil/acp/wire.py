"""What Anvil sends. A field at its default is left out, so no field that ACP requires may have one."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from anvil.acp.requests import Block

Status = Literal["pending", "in_progress", "completed", "failed"]


class Wire(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


# Tool calls


class Content(Wire, frozen=True, tag="content"):
    content: Block


class Diff(Wire, frozen=True, tag="diff"):
    path: str
    old_text: str | None
    new_text: str


class SessionReference(Wire, frozen=True, tag="session"):
    session_id: str


class Location(Wire, frozen=True):
    path: str


class CardFields(Wire, frozen=True):
    tool_call_id: str
    status: Status | None = None
    title: str | None = None
    kind: str | None = None
    locations: list[Location] | None = None
    raw_input: dict[str, Any] | None = None
    content: list[Content | Diff | SessionReference] | None = None
    raw_output: str | None = None
    name: str | None = None


class PermissionOption(Wire, frozen=True):
    option_id: str
    name: str
    kind: str


class RequestPermission(Wire, frozen=True):
    session_id: str
    tool_call: CardFields
    options: list[PermissionOption]


# Session settings


class Choice(Wire, frozen=True):
    value: str
    name: str
    description: str | None = None


class ConfigOption(Wire, frozen=True, tag="select"):
    id: str
    name: str
    category: str
    current_value: str
    options: list[Choice]


class Mode(Wire, frozen=True):
    id: str
    name: str
    description: str


class Modes(Wire, frozen=True):
    current_mode_id: str
    available_modes: list[Mode]


# Session updates


class Update(Wire, frozen=True, tag_field="sessionUpdate"):
    pass


class UserMessageChunk(Update, frozen=True, tag="user_message_chunk"):
    content: Block
    message_id: str


class AgentMessageChunk(Update, frozen=True, tag="agent_message_chunk"):
    content: Block
    message_id: str


class AgentThoughtChunk(Update, frozen=True, tag="agent_thought_chunk"):
    content: Block
    message_id: str


class ToolCall(CardFields, frozen=True, tag_field="sessionUpdate", tag="tool_call"):
    pass


class ToolCallUpdate(CardFields, frozen=True, tag_field="sessionUpdate", tag="tool_call_update"):
    pass


class PlanEntry(Wire, frozen=True):
    content: str
    status: str
    priority: str


class Plan(Update, frozen=True, tag="plan"):
    entries: list[PlanEntry]


class Cost(Wire, frozen=True):
    amount: float
    currency: str


class UsageUpdate(Update, frozen=True, tag="usage_update"):
    used: int
    size: int
    cost: Cost | None = None


class SessionInfoUpdate(Update, frozen=True, tag="session_info_update"):
    title: str


class CompactionUpdate(Update, frozen=True, tag="compaction_update"):
    compaction_id: str
    status: str
    summary: list[Block] | None = None
    error: str | None = None


class Notice(Update, frozen=True, tag="notice"):
    severity: str
    title: str


class CommandInput(Wire, frozen=True):
    hint: str


class AvailableCommand(Wire, frozen=True):
    name: str
    description: str
    input: CommandInput | None = None


class AvailableCommandsUpdate(Update, frozen=True, tag="available_commands_update"):
    available_commands: list[AvailableCommand]


class CurrentModeUpdate(Update, frozen=True, tag="current_mode_update"):
    current_mode_id: str


class ConfigOptionUpdate(Update, frozen=True, tag="config_option_update"):
    config_options: list[ConfigOption]


class Error(Wire, frozen=True):
    code: int
    message: str
    data: Any = None


class WorkState(Wire, frozen=True):
    state: Literal["running", "requires_action", "idle"]
    stop_reason: str | None = None
    error: Error | None = None


class SubagentUpdate(Update, frozen=True, tag="subagent_update"):
    session_id: str
    state: WorkState | None = None
    title: str | None = None
    description: str | None = None
    cwd: str | None = None
    capabilities: dict[str, Any] | None = None


class SessionMessage(Update, frozen=True, tag="session_message"):
    message_id: str
    sender_session_id: str
    recipient_session_id: str
    content: list[Block]


class Notification(Wire, frozen=True):
    """The params of ``session/update``."""

    session_id: str
    update: Update | CardFields


# Responses


class SessionOpened(Wire, frozen=True):
    modes: Modes
    config_options: list[ConfigOption]
    session_id: str | None = None


class Usage(Wire, frozen=True):
    """``input_tokens`` includes the cached ones."""

    input_tokens: int
    output_tokens: int
    total_tokens: int
    cached_read_tokens: int


class SessionInfo(Wire, frozen=True):
    session_id: str
    cwd: str
    updated_at: str
    title: str | None = None
    additional_directories: tuple[str, ...] = ()


PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
REQUEST_CANCELLED = -32800
AUTH_REQUIRED = -32000
RESOURCE_NOT_FOUND = -32002
