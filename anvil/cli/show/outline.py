"""A stored session as a tree of prompts, calls and lanes. It is also the output of ``--json``."""

from __future__ import annotations

from datetime import datetime
from typing import Any, Literal

import msgspec

import anvil
from anvil.cli.terminal import spent


class Said(msgspec.Struct):
    type: Literal["reply", "thought", "steering"]
    text: str


class Plan(msgspec.Struct, kw_only=True):
    type: Literal["plan"] = "plan"
    steps: list[dict[str, str]]


class Check(msgspec.Struct, kw_only=True):
    type: Literal["check"] = "check"
    command: str
    status: str
    output: str


class Call(msgspec.Struct, kw_only=True):
    type: Literal["call"] = "call"
    call_id: str
    tool: str
    title: str
    arguments: dict[str, Any]
    status: Literal["open", "completed", "failed"] = "open"
    result: str = ""
    diffs: tuple[anvil.Diff, ...] = ()
    change: anvil.ChangeReport | None = None
    repairs: list[str] = []  # Why its change went back to its lane, each time.
    lanes: list[Lane] = []  # Several, for a call that makes attempts or repairs.

    @property
    def repeats_its_lane(self) -> bool:
        """Whether the result is only the lane's last reply."""
        return any(lane.entries[-1:] == [Said("reply", self.result)] for lane in self.lanes)


class Exchange(msgspec.Struct, kw_only=True):
    """A request and all that came of it. ``stop_reason`` is None if it has not ended, or was killed."""

    text: str = ""
    attachments: list[anvil.Image | anvil.Resource] = []
    entries: list[Said | Plan | Call | Check] = []
    stop_reason: str | None = None
    error: str | None = None


class Lane(Exchange, kw_only=True):
    agent: str
    description: str


class Prompt(Exchange, kw_only=True):
    usage: dict[str, Any] | None = None
    undone: bool = False


class Outline(msgspec.Struct):
    session_id: str
    cwd: str
    title: str | None
    updated_at: datetime
    is_open: bool
    models: tuple[str, ...]
    usage: dict[str, Any]
    prompts: list[Prompt]


def outline(stored: anvil.StoredSession) -> Outline:
    prompts: list[Prompt] = []
    standing: list[Prompt] = []
    undone: list[Prompt] = []
    lanes: dict[str, Lane] = {}
    calls: dict[str, Call] = {}
    between = current = Prompt()  # Takes what comes while no prompt is known to run.
    for event in stored.events:
        match event:
            case anvil.PromptStarted(lane=None):  # Its command file may have made calls before it.
                current, between = between, Prompt()
                prompts.append(current)
                standing.append(current)
            case anvil.LaneStarted(lane=str(lane)):
                lanes[lane] = Lane(agent=event.agent, description=event.description)
                calls[event.call_id].lanes.append(lanes[lane])
            case anvil.PromptUndone() if standing:
                undone.append(standing.pop())
                undone[-1].undone, current = True, between
            case anvil.PromptRedone() if undone:
                standing.append(undone.pop())
                standing[-1].undone = False
            case anvil.PromptFinished(result=result) if standing:
                standing[-1].entries += between.entries  # It was resumed.
                between = current = Prompt()
                if result.check and not any(isinstance(entry, Check) for entry in standing[-1].entries):
                    _add(
                        standing[-1], anvil.CheckFinished(result.check), calls
                    )  # It has no record of its own.
                standing[-1].stop_reason, standing[-1].error = result.stop_reason, result.error
                standing[-1].usage = msgspec.structs.asdict(result.usage)
        _add(lanes[event.lane] if event.lane else current, event, calls)
    if standing:
        standing[-1].entries += between.entries
    info, usage = stored.info, msgspec.structs.asdict(stored.usage)
    return Outline(
        info.id, info.cwd, info.title, info.updated_at, stored.is_open, stored.models, usage, prompts
    )


def _add(exchange: Exchange, event: anvil.Event, calls: dict[str, Call]) -> None:
    match event:
        case anvil.PromptStarted(content=content):
            exchange.text = "\n".join(part for part in content if isinstance(part, str))
            exchange.attachments = [part for part in content if not isinstance(part, str)]
        case anvil.TextDelta(text=text):
            exchange.entries.append(Said("reply", text))
        case anvil.ThoughtDelta(text=text):
            exchange.entries.append(Said("thought", text))
        case anvil.PromptSteered(text=text):
            exchange.entries.append(Said("steering", text))
        case anvil.PlanUpdated(steps=steps):
            exchange.entries.append(Plan(steps=[{"step": s.step, "status": s.status} for s in steps]))
        case anvil.CheckFinished(check=check):
            exchange.entries.append(Check(command=check.command, status=check.status, output=check.output))
        case anvil.CallQueued(call_id=call_id):
            calls[call_id] = Call(
                call_id=call_id, tool=event.tool, title=event.title, arguments=event.arguments
            )
            exchange.entries.append(calls[call_id])
        case anvil.CallFinished(call_id=call_id, failed=failed):
            call = calls[call_id]
            call.change = event.change
            call.status, call.result, call.diffs = (
                "failed" if failed else "completed",
                event.text,
                event.diffs,
            )
        case anvil.ChangeSentBack():
            calls[event.call_id].repairs.append(event.reason)
        case anvil.LaneFinished():
            exchange.stop_reason, exchange.error = event.stop_reason, event.error


def facts(session: Outline) -> list[tuple[str, str]]:
    """What heads the text and the page."""
    return [
        ("Session", session.session_id + (" (open now)" if session.is_open else "")),
        ("Directory", session.cwd),
        ("Updated", f"{session.updated_at.astimezone():%Y-%m-%d %H:%M}"),
        ("Models", ", ".join(session.models) or "none recorded"),
        ("Usage", spent(anvil.Usage(**session.usage))),
    ]


def ending(exchange: Exchange) -> str:
    """How it ended, and what it used. Empty for a lane that ended well."""
    words = [] if exchange.stop_reason == "end_turn" else [exchange.stop_reason or "not finished"]
    words += [exchange.error] if exchange.error else []
    if isinstance(exchange, Prompt) and exchange.usage:
        words.append(spent(anvil.Usage(**exchange.usage)))
    return "; ".join(words)
