"""A stored session as a tree of prompts, calls and lanes. It is also the output of ``--json``."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal

import msgspec

import anvil
from anvil.cli.terminal import cost
from anvil.open_calls import OpenCall, OpenCalls


class Said(msgspec.Struct):
    type: Literal["reply", "thought", "steering"]
    text: str


class Plan(msgspec.Struct, tag="plan"):
    steps: list[dict[str, str]]


class Check(msgspec.Struct, tag="check"):
    command: str
    status: str
    output: str


class Call(msgspec.Struct, tag="call"):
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

    def add(self, event: anvil.Event) -> None:
        match event:
            case anvil.PromptStarted(content=content):
                self.text = "\n".join(part for part in content if isinstance(part, str))
                self.attachments = [part for part in content if not isinstance(part, str)]
            case anvil.TextDelta():
                self.entries.append(Said("reply", event.text))
            case anvil.ThoughtDelta():
                self.entries.append(Said("thought", event.text))
            case anvil.PromptSteered():
                self.entries.append(Said("steering", event.text))
            case anvil.PlanUpdated():
                self.entries.append(Plan(list(map(msgspec.structs.asdict, event.steps))))
            case anvil.CheckFinished(check=check):
                self.entries.append(Check(check.command, check.status, check.output))
            case anvil.LaneFinished():
                self.stop_reason, self.error = event.stop_reason, event.error

    def ending(self) -> str:
        """Say how it ended, unless it ended well."""
        reason = "" if self.stop_reason == "end_turn" else self.stop_reason or "not finished"
        return "; ".join(filter(None, (reason, self.error)))


class Lane(Exchange, kw_only=True):
    agent: str
    description: str


class Prompt(Exchange, kw_only=True):
    usage: dict[str, Any] | None = None
    undone: bool = False

    def finish(self, result: anvil.Result) -> None:
        if result.check and not any(isinstance(entry, Check) for entry in self.entries):
            self.add(anvil.CheckFinished(result.check))  # It has no record of its own.
        self.stop_reason, self.error = result.stop_reason, result.error
        self.usage = msgspec.structs.asdict(result.usage)

    def ending(self) -> str:
        return "; ".join(filter(None, (super().ending(), _spent(self.usage) if self.usage else "")))


class Outline(msgspec.Struct):
    session_id: str
    cwd: str
    title: str | None
    updated_at: datetime
    is_open: bool
    models: tuple[str, ...]
    usage: dict[str, Any]
    prompts: list[Prompt]

    def facts(self) -> list[tuple[str, str]]:
        """Return the names and values that head the text and the page."""
        return [
            ("Session", self.session_id + (" (open now)" if self.is_open else "")),
            ("Directory", self.cwd),
            ("Updated", f"{self.updated_at.astimezone():%Y-%m-%d %H:%M}"),
            ("Models", ", ".join(self.models) or "none recorded"),
            ("Usage", _spent(self.usage)),
        ]


def outline(stored: anvil.StoredSession) -> Outline:
    info, usage, prompts = stored.info, msgspec.structs.asdict(stored.usage), _prompts(stored.events)
    return Outline(
        info.id, info.cwd, info.title, info.updated_at, stored.is_open, stored.models, usage, prompts
    )


def _prompts(events: Sequence[anvil.Event]) -> list[Prompt]:
    """Sort the events into prompts and lanes. They are folded first, so each call is in its last state."""
    calls = list(map(OpenCalls().fold, events))
    prompts: list[Prompt] = []
    standing: list[Prompt] = []
    undone: list[Prompt] = []
    lanes_of: defaultdict[OpenCall, list[Lane]] = defaultdict(list)
    between = current = Prompt()  # Takes what comes while no prompt is known to run.
    lane = Exchange()  # A replay gives one lane after another.
    for event, call in zip(events, calls, strict=True):
        exchange = lane if event.lane else current
        match event:
            case anvil.PromptStarted(lane=None):  # Its command file may have made calls before it.
                current, between = between, Prompt()
                prompts.append(current)
                standing.append(current)
                current.add(event)
            case anvil.CallQueued() if call:
                exchange.entries.append(_entry(call, lanes_of[call]))
            case anvil.LaneStarted() if call:
                lane = Lane(agent=event.agent, description=event.description)
                lanes_of[call].append(lane)
            case anvil.PromptUndone() if standing:
                undone.append(standing.pop())
                undone[-1].undone, current = True, between
            case anvil.PromptRedone() if undone:
                standing.append(undone.pop())
                standing[-1].undone = False
            case anvil.PromptFinished() if standing:
                standing[-1].entries += between.entries  # It was resumed.
                standing[-1].finish(event.result)
                between = current = Prompt()
            case _:
                exchange.add(event)
    if standing:
        standing[-1].entries += between.entries
    return prompts


def _entry(call: OpenCall, lanes: list[Lane]) -> Call:
    queued, repairs = call.queued, [each.reason for each in call.repairs]
    entry = Call(queued.call_id, queued.tool, queued.title, queued.arguments, repairs=repairs, lanes=lanes)
    if end := call.finished:
        entry.status = "failed" if end.failed else "completed"
        entry.result, entry.diffs, entry.change = end.text, end.diffs, end.change
    return entry


def _spent(fields: dict[str, Any]) -> str:
    usage = anvil.Usage(**fields)
    tokens = f"{usage.input_tokens:,} tokens in ({usage.cached_tokens:,} cached), {usage.output_tokens:,} out"
    return f"{tokens}, {cost(usage)}"
