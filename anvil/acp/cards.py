"""Calls as an ACP client sees them. A card goes pending, in progress, and then completed or failed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

import anvil
from anvil.acp import wire
from anvil.acp.requests import TextBlock, to_block
from anvil.open_calls import OpenCall, OpenCalls, OpenLane

MAX_TITLE_PART = 200


class Cards:
    """The cards of a session's open calls. With ``links_lanes``, the client shows each lane as a session."""

    def __init__(self, open_calls: OpenCalls, *, links_lanes: bool) -> None:
        self._open = open_calls
        self._links_lanes = links_lanes
        self._borrowed: set[str] = set()  # The cards on which a lane has asked a question.

    def pending(self, call: OpenCall) -> wire.ToolCall:
        queued = call.queued
        locations = [wire.Location(path) for path in queued.locations]
        card = wire.ToolCall(
            queued.call_id, "pending", _title(call), queued.kind, locations, queued.arguments
        )
        return replace(card, name=queued.tool, content=_plan(queued) or None)

    def printing(self, call: OpenCall) -> wire.ToolCallUpdate:
        return wire.ToolCallUpdate(call.queued.call_id, content=[_text(_fenced(call.output))])

    def sent_back(self, call: OpenCall) -> wire.ToolCallUpdate:
        return self._with_line(call, call.last_repair)

    def finished(self, call: OpenCall, event: anvil.CallFinished) -> wire.ToolCallUpdate:
        status: wire.Status = "failed" if event.failed else "completed"
        if call.lanes:
            update = self.of_task(call, [_text(event.text), *_diffs(event.diffs)])
            self._borrowed.discard(event.call_id)
        else:
            plan = _plan(call.queued)
            text = _text(event.text if plan or call.queued.tool == "task" else _fenced(event.text))
            images = (wire.Content(to_block(image)) for image in event.images)
            update = wire.ToolCallUpdate(
                event.call_id, content=[*_diffs(event.diffs)] or [*plan, text, *images]
            )
        # After a refusal, Zed erases a turn in which no finished call has ``raw_output``, edits and all.
        return replace(update, status=status, raw_output=event.text)

    def asking(self, event: anvil.PermissionRequested) -> wire.CardFields:
        asked, lane = event.call, self._open.lanes.get(event.lane)
        locations = [wire.Location(path) for path in asked.locations]
        card = wire.CardFields(asked.call_id, None, asked.title, asked.kind, locations, asked.arguments)
        if (task := lane.task if lane else self._open.calls.get(asked.call_id)) and task.number:
            card = replace(card, title=_title(task, asked.title))
        card = replace(card, name=asked.tool, content=[*_plan(asked), *_diffs(event.diffs)] or None)
        if lane and not self._links_lanes:  # The client has never heard of the lane's own call.
            card = replace(card, tool_call_id=lane.task.queued.call_id, content=card.content or [], name=None)
            self._borrowed.add(lane.task.queued.call_id)
        return card

    def of_task(self, task: OpenCall, content: Sequence[wire.Content | wire.Diff]) -> wire.ToolCallUpdate:
        """Return a lane's card, with all put back that a question from the lane has replaced."""
        queued = task.queued
        link = [wire.SessionReference(lane.id) for lane in task.lanes[-1:] if self._links_lanes]
        card = wire.ToolCallUpdate(
            queued.call_id, title=_title(task), kind=queued.kind, content=[*link, *content]
        )
        return (
            replace(card, locations=[], raw_input=queued.arguments)
            if queued.call_id in self._borrowed
            else card
        )

    def rolled(self, lane: OpenLane) -> wire.ToolCallUpdate:
        """Return a lane's card with a line on what it is doing."""
        doing = " ".join(lane.current.queued.title.split()) if lane.current else "Thinking"
        return self._with_line(lane.task, f"{doing} (calls: {lane.calls}, tokens: {lane.tokens:,})")

    def _with_line(self, task: OpenCall, line: str) -> wire.ToolCallUpdate:
        card = self.of_task(task, [_text(line)])  # Its content is hidden while it is collapsed.
        return replace(card, title=f"{card.title} - {line}")


def _title(call: OpenCall, doing: str | None = None) -> str:
    """Some clients cut a title at its first colon, so a lane has none before the words that name it."""
    queued = call.queued
    if queued.tool == "task" and isinstance(agent := queued.arguments.get("subagent_type"), str):
        name = f"{_one_line(agent).replace(':', '/')} #{call.number}"
        doing = _one_line(queued.arguments.get("description", "")) if doing is None else doing
    else:
        name = queued.title
    return f"{name} - {doing}" if doing else name


def _plan(call: anvil.CallQueued) -> list[wire.Content | wire.Diff | wire.SessionReference]:
    plan = call.arguments.get("plan") if call.tool == "propose_plan" else None
    return [_text(plan)] if isinstance(plan, str) else []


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
