"""Calls as an ACP client sees them. A card goes pending, in progress, and then completed or failed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

import anvil
from anvil.acp import wire
from anvil.acp.content import to_block
from anvil.acp.requests import TextBlock

MAX_TITLE_PART = 200


class Lane(msgspec.Struct):
    """A lane, and what its card says of it."""

    id: str
    card_id: str
    doing: str = ""
    calls: int = 0
    tokens: int = 0
    is_asking: bool = False
    borrowed_card: bool = False


class _TaskTitle(msgspec.Struct):
    """Some clients cut a title at its first colon, so it has none before the words that tell lanes apart."""

    lane: str
    job: str

    def doing(self, what: str) -> str:
        return f"{self.lane} - {what}" if what else self.lane


class Cards:
    """The open cards of one session. With ``links_lanes``, the client shows each lane as a session."""

    def __init__(self, *, links_lanes: bool) -> None:
        self.lanes: dict[str, Lane] = {}  # The latest of each card.
        self._links_lanes = links_lanes
        self._open_calls: dict[str, anvil.CallQueued] = {}
        self._tasks: dict[str, _TaskTitle] = {}
        self._task_count = 0

    def pending(self, call: anvil.CallQueued) -> wire.ToolCall:
        self._open_calls[call.call_id] = call
        locations = [wire.Location(path) for path in call.locations]
        return wire.ToolCall(call.call_id, "pending", self._title(call), call.kind, locations, call.arguments)

    def in_progress(self, event: anvil.CallStarted) -> wire.ToolCallUpdate:
        return wire.ToolCallUpdate(event.call_id, "in_progress")

    def printing(self, event: anvil.CallProgress) -> wire.ToolCallUpdate:
        return wire.ToolCallUpdate(event.call_id, content=[_text(_fenced(event.text))])

    def finished(self, event: anvil.CallFinished) -> wire.ToolCallUpdate:
        status: wire.Status = "failed" if event.failed else "completed"
        if lane := self.lanes.pop(event.call_id, None):
            update = self.of_lane(lane, [_text(event.text), *_diffs(event.diffs)])
        else:
            is_prose = self._open_calls[event.call_id].tool == "task"
            text = _text(event.text if is_prose else _fenced(event.text))
            images = (wire.Content(to_block(image)) for image in event.images)
            update = wire.ToolCallUpdate(event.call_id, content=[*_diffs(event.diffs)] or [text, *images])
        del self._open_calls[event.call_id]
        self._tasks.pop(event.call_id, None)
        # After a refusal, Zed erases a turn in which no finished call has ``raw_output``, edits and all.
        return replace(update, status=status, raw_output=event.text)

    def asking(self, event: anvil.PermissionRequested, lane: Lane | None) -> wire.CardFields:
        call = event.call
        locations = [wire.Location(path) for path in call.locations]
        card = wire.CardFields(call.call_id, None, call.title, call.kind, locations, call.arguments)
        if task := self._tasks.get(lane.card_id if lane else call.call_id):
            card = replace(card, title=task.doing(call.title))
        if event.diffs:
            card = replace(card, content=[*_diffs(event.diffs)])
        if lane and not self._links_lanes:  # The client has never heard of the lane's own call.
            card = replace(card, tool_call_id=lane.card_id, content=card.content or [])
            lane.borrowed_card = True
        return card

    def add_lane(self, lane_id: str, card_id: str) -> Lane:
        # The attempts at a whole prompt are a call that names no agent.
        self._tasks.setdefault(card_id, _TaskTitle(self._open_calls[card_id].title, ""))
        lane = self.lanes[card_id] = Lane(lane_id, card_id)
        return lane

    def of_lane(self, lane: Lane, content: Sequence[wire.Content | wire.Diff]) -> wire.ToolCallUpdate:
        """It puts back what a permission request from the lane has replaced."""
        call, task = self._open_calls[lane.card_id], self._tasks[lane.card_id]
        link = [wire.SessionReference(lane.id)] if self._links_lanes else []
        card = wire.ToolCallUpdate(
            lane.card_id, title=task.doing(task.job), kind=call.kind, content=[*link, *content]
        )
        return replace(card, locations=[], raw_input=call.arguments) if lane.borrowed_card else card

    def rolled(self, event: anvil.Event, lane: Lane) -> wire.ToolCallUpdate | None:
        """The lane's card with a line on what it is doing, if this event changes that."""
        if not (line := self._rolling_line(event, lane)):
            return None
        card = self.of_lane(lane, [_text(line)])  # Its content is hidden while it is collapsed.
        return replace(card, title=f"{card.title} - {line}")

    def _title(self, call: anvil.CallQueued) -> str:
        if call.tool != "task" or not isinstance(agent := call.arguments.get("subagent_type"), str):
            return call.title
        self._task_count += 1
        lane = f"{_one_line(agent).replace(':', '/')} #{self._task_count}"
        task = self._tasks[call.call_id] = _TaskTitle(lane, _one_line(call.arguments.get("description", "")))
        return task.doing(task.job)

    def _rolling_line(self, event: anvil.Event, lane: Lane) -> str | None:
        before = lane.doing, lane.calls
        match event:
            case anvil.CallQueued():
                self._open_calls[event.call_id] = event
            case anvil.CallStarted(call_id=call_id):
                lane.doing, lane.calls = self._open_calls[call_id].title, lane.calls + 1
            case anvil.CallFinished(call_id=call_id):
                del self._open_calls[call_id]
            case anvil.UsageUpdated(used=used):
                lane.tokens += used
            case anvil.PromptStarted():
                lane.doing = "Thinking"
        if (lane.doing, lane.calls) == before:
            return None
        return f"{' '.join(lane.doing.split())} (calls: {lane.calls}, tokens: {lane.tokens:,})"


def _diffs(diffs: Sequence[anvil.Diff]) -> Iterator[wire.Diff]:
    return (wire.Diff(diff.path, diff.old, diff.new) for diff in diffs)


def _one_line(value: object) -> str:
    return " ".join(str(value)[:MAX_TITLE_PART].split())


def _text(text: str) -> wire.Content:
    return wire.Content(TextBlock(text=text))


def _fenced(text: str) -> str:
    """Editors render a card as Markdown, and a file or a command's output is not."""
    fence = "`" * (max(map(len, re.findall("``+", text)), default=2) + 1)
    return f"{fence}\n{text.rstrip()}\n{fence}"
