"""What a session tells the outside. These types are public, as members of ``anvil``."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

from anvil.core.values import (
    ChangeReport,
    CheckResult,
    DeniedCall,
    Diff,
    Image,
    PlanStep,
    Resource,
    StopReason,
    StructuredOutput,
    ToolKind,
    Usage,
)

Content = str | Image | Resource
Option = Literal["allow", "allow_always", "allow_exact", "reject"]


class LaneReport(msgspec.Struct, frozen=True):
    """How one ``task`` call ended, whether or not its lane got to start."""

    agent: str
    status: Literal["completed", "failed"]
    error: str | None = None
    change: ChangeReport | None = None


class Result(msgspec.Struct, frozen=True):
    """How a prompt ended. ``text`` is the model's last message, and the lanes count in all else."""

    text: str
    stop_reason: StopReason
    usage: Usage = Usage()
    lanes: tuple[LaneReport, ...] = ()
    structured_output: StructuredOutput | None = None
    error: str | None = None
    denied: tuple[DeniedCall, ...] = ()
    check: CheckResult | None = None


class Event(msgspec.Struct, frozen=True, kw_only=True):
    """The base of all events. ``lane`` is None for the root. Later releases may add kinds of event."""

    session_id: str = ""
    lane: str | None = None


class PromptStarted(Event, frozen=True):
    """A prompt has become part of the conversation."""

    content: tuple[Content, ...]


class PromptSteered(Event, frozen=True):
    """A message from ``Session.steer`` has become part of the conversation."""

    text: str


class PromptFinished(Event, frozen=True):
    """The last event of a prompt."""

    result: Result


class PromptRefused(Event, frozen=True):
    """A ``Prompt`` sent to ``Session.ref`` was not taken. A prompt that is running goes on."""

    reason: str


class PromptUndone(Event, frozen=True):
    """The last prompt was taken back. ``files`` are as before it, and ``caveats`` say what is not."""

    files: tuple[str, ...]
    caveats: tuple[str, ...] = ()


class PromptRedone(Event, frozen=True):
    """The latest undo was taken back. ``files`` are again as its prompt left them."""

    files: tuple[str, ...]


class CheckFinished(Event, frozen=True):
    """A check has run. ``call_id`` names the ``task`` call, if it judged that call's change as merged."""

    check: CheckResult
    call_id: str | None = None
    duration_ms: float = 0


class ChangeSentBack(Event, frozen=True):
    """The change of the ``task`` call ``call_id`` goes back to its lane, for the ``repair``-th time."""

    call_id: str
    repair: int
    reason: str


class UndoRefused(Event, frozen=True):
    """An undo or a redo did nothing. ``files`` may hold someone else's work, if that is why."""

    reason: str
    files: tuple[str, ...] = ()


class TextDelta(Event, frozen=True):
    """The next piece of the model's message."""

    text: str


class ThoughtDelta(Event, frozen=True):
    """The next piece of the model's reasoning."""

    text: str


class CallQueued(Event, frozen=True):
    """The model asked for a tool call. The calls of a step are announced in dispatch order."""

    call_id: str
    tool: str
    title: str
    kind: ToolKind
    locations: tuple[str, ...]
    arguments: dict[str, Any]
    lane_number: int | None = None  # Of the lane that it starts or resumes, counted from 1 over the session.


class CallStarted(Event, frozen=True):
    """A call began to run. One that is refused never does."""

    call_id: str


class CallProgress(Event, frozen=True):
    """The latest of a running call, such as the end of a command's output. It replaces the one before."""

    call_id: str
    text: str


class CallFinished(Event, frozen=True):
    """A call has its one result. ``text`` is what the model reads, and ``cause`` why the call failed."""

    call_id: str
    failed: bool
    text: str
    diffs: tuple[Diff, ...] = ()
    cause: str | None = None
    images: tuple[Image, ...] = ()
    change: ChangeReport | None = None


class PlanUpdated(Event, frozen=True):
    """The model replaced its plan."""

    steps: tuple[PlanStep, ...]


class PermissionRequested(Event, frozen=True):
    """A call waits for ``Session.answer``. ``options`` maps each answer to its label.

    If ``diffs`` is cut for its size, ``whole_diffs`` holds all of the change.
    """

    request_id: str
    call: CallQueued
    options: dict[Option, str]
    diffs: tuple[Diff, ...] = ()
    agent: str | None = None
    whole_diffs: tuple[Diff, ...] = ()


class UsageUpdated(Event, frozen=True):
    """The tokens that the conversation now takes, and the size of the context window where known.

    ``session_cost_usd`` is all that the session has spent, lanes included, or None if that is unknown.
    """

    used: int
    size: int | None
    session_cost_usd: float | None = None


class CompactionUpdated(Event, frozen=True):
    """Older history is being replaced by a summary. ``text`` is the summary, or the cause of a failure."""

    status: Literal["in_progress", "completed", "failed", "cancelled"]
    text: str = ""


class Notice(Event, frozen=True):
    """One line for the user that is no part of the conversation."""

    level: Literal["progress", "info", "warning"]
    text: str


class Command(msgspec.Struct, frozen=True):
    """A slash command: a prompt that starts with ``/name``. ``hint`` describes what may follow."""

    name: str
    description: str
    hint: str | None = None


class CommandsUpdated(Event, frozen=True):
    """The slash commands in force. Sent at the first prompt, and at any later one that finds them changed."""

    commands: tuple[Command, ...]


class LaneStarted(Event, frozen=True):
    """The ``task`` call ``call_id`` started the lane ``lane``."""

    call_id: str
    agent: str
    description: str
    cwd: str
    attempt: int | None = None


class LaneFinished(Event, frozen=True):
    """The last event of a lane."""

    stop_reason: StopReason
    error: str | None = None
    usage: Usage = Usage()
