"""Turns the events of one session into ACP's updates and permission requests. It does no I/O."""

from __future__ import annotations

import enum
import functools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import anvil
from anvil.acp import rpc
from anvil.acp.requests import ClientCapabilities, TextBlock, to_block
from anvil.acp.rpc import Json, without_nulls
from anvil.open_calls import OpenCall, OpenCalls, OpenLane

ASSUMED_WINDOW = 128_000  # usage_update must give a size, known or not.
MAX_TITLE_PART = 200

_BETWEEN_MESSAGES = (anvil.PromptStarted, anvil.PromptFinished, anvil.UsageUpdated, anvil.LaneFinished)
_OPTION_KINDS = {
    "allow": "allow_once",
    "allow_always": "allow_always",
    "allow_exact": "allow_always",
    "reject": "reject_once",
}


class Lanes(enum.Enum):
    """How the client is shown what happens inside a lane."""

    HIDDEN = enum.auto()
    ON_CARD = enum.auto()
    AS_SESSIONS = enum.auto()


class MessageIds:
    """Numbers the messages of each kind within their prompt, so that a replay gives each its old id.

    What is not stored, such as a notice or the answer to a slash command, gets a random id.
    """

    def __init__(self) -> None:
        self.prompts = 0
        self._is_in_prompt = False
        self._counts: Counter[tuple[str | None, str]] = Counter()
        self._open: dict[str | None, dict[str, str]] = {}  # By lane, and then by kind of message.

    def follow(self, event: anvil.Event) -> None:
        if isinstance(event, anvil.PromptStarted) and event.lane is None:
            self.prompts, self._is_in_prompt, self._counts = self.prompts + 1, True, Counter()
        elif isinstance(event, anvil.PromptFinished | anvil.PromptUndone | anvil.PromptRedone):
            self._is_in_prompt = False

    def new(self, lane: str | None, kind: str) -> str:
        if kind == "notice" or not self._is_in_prompt:
            return os.urandom(8).hex()
        self._counts[lane, kind] += 1
        inner = f"-{lane.rpartition('.')[2]}" if lane else ""
        return f"prompt-{self.prompts}{inner}-{kind}-{self._counts[lane, kind]}"

    def of(self, lane: str | None, kind: str) -> str:
        """Return the same id for every chunk until ``close``."""
        messages = self._open.setdefault(lane, {})
        return messages.get(kind) or messages.setdefault(kind, self.new(lane, kind))

    def close(self, lane: str | None) -> None:
        self._open.pop(lane, None)


class Translator:
    """Makes the updates for one session's events, in the forms that its client has said it can show.

    A call's card goes pending, in progress, and then completed or failed.
    """

    def __init__(
        self, lanes: Lanes, client: ClientCapabilities | None = None, *, replay: bool = False
    ) -> None:
        self.lanes = lanes
        self.ids = MessageIds()
        self._client = client or ClientCapabilities()
        # A silent download would look like a hang, and an editor hides the warnings on stderr.
        self._notices_as_thoughts = ("progress", "warning") if client else ("progress",)
        self._replay = replay
        self._open = OpenCalls()
        self._compactions: dict[str | None, str] = {}  # Those in progress, by lane.
        self._asking: set[str] = set()  # The lanes that wait for an answer.
        self._borrowed: set[str] = set()  # The cards on which a lane has asked a question.

    def is_child(self, session_id: str) -> bool:
        """Whether the client knows this id as a child session that is still at work."""
        return self.lanes is Lanes.AS_SESSIONS and session_id in self._open.lanes

    def updates(self, event: anvil.Event) -> Iterator[Json]:
        """Yield the params of each ``session/update`` for an event."""
        root, call = event.session_id, self._open.fold(event)
        lane = self._open.lanes.get(event.lane)
        self.ids.follow(event)
        if lane is None or isinstance(event, anvil.Notice):
            for each in self._conversation(event, call):
                yield notification(root, each)
        elif self.lanes is Lanes.AS_SESSIONS:
            yield from (notification(root, each) for each in self._child_state(event, lane))
            yield from (notification(lane.id, each) for each in self._conversation(event, call))
        elif self.lanes is Lanes.ON_CARD and isinstance(event, anvil.PromptStarted | anvil.CallStarted):
            doing = " ".join(lane.current.queued.title.split()) if lane.current else "Thinking"
            line = f"{doing} (calls: {lane.calls}, tokens: {lane.tokens:,})"
            yield notification(root, self._task_card_saying(lane.task, line))

    def permission(self, event: anvil.PermissionRequested) -> Json:
        """Return the params of ``session/request_permission``."""
        asked, session_id, lane = event.call, event.session_id, self._open.lanes.get(event.lane)
        task = lane.task if lane else self._open.calls.get(asked.call_id)
        card = _card(asked, _title(task, asked.title) if task and task.number else asked.title, event.diffs)
        if lane and self.lanes is Lanes.AS_SESSIONS:
            session_id = lane.id
        elif lane:  # The client has never heard of the lane's own call.
            card |= {"toolCallId": lane.task.queued.call_id, "content": card.get("content", [])}
            del card["name"]
            self._borrowed.add(lane.task.queued.call_id)
        options = [
            {"optionId": key, "name": name, "kind": _OPTION_KINDS[key]} for key, name in event.options.items()
        ]
        return {"sessionId": session_id, "toolCall": card, "options": options}

    def _conversation(self, event: anvil.Event, call: OpenCall | None) -> Iterator[Json]:
        if self._replay or isinstance(event, _BETWEEN_MESSAGES):  # In a replay, a message is one event.
            self.ids.close(event.lane)
        match event:
            case anvil.TextDelta():
                yield _chunk("agent_message_chunk", event.text, self.ids.of(event.lane, "text"))
            case anvil.ThoughtDelta():
                yield _chunk("agent_thought_chunk", event.text, self.ids.of(event.lane, "thought"))
            case anvil.CallQueued() if call:
                yield update("tool_call", status="pending") | _card(event, _title(call))
            case anvil.CallStarted():
                yield update("tool_call_update", toolCallId=event.call_id, status="in_progress")
            case anvil.CallProgress() if call:
                yield update("tool_call_update", toolCallId=event.call_id, content=[_fenced(call.output)])
            case anvil.ChangeSentBack() if call:
                yield self._task_card_saying(call, call.last_repair)
            case anvil.CallFinished() if call:
                yield self._finished_card(call, event)
            case anvil.PlanUpdated(steps=steps):
                entries = [{"content": s.step, "status": s.status, "priority": "medium"} for s in steps]
                yield update("plan", entries=entries)
            case anvil.UsageUpdated(used=used, size=size, session_cost_usd=spent):
                cost = {} if spent is None or event.lane else {"cost": {"amount": spent, "currency": "USD"}}
                yield update("usage_update", used=used, size=size or max(used, ASSUMED_WINDOW), **cost)
            case anvil.CompactionUpdated() if self._client.shows("compaction"):
                yield self._compaction(event)
            case anvil.CommandsUpdated():
                yield commands_update(event.commands)
            case anvil.Notice(level=level) if self._client.shows("notices"):
                yield update("notice", severity="warning" if level == "warning" else "info", title=event.text)
            case anvil.Notice() if event.level in self._notices_as_thoughts:
                yield _chunk("agent_thought_chunk", f"{event.text}\n", self.ids.of(event.lane, "notice"))
            case anvil.PromptStarted(content=content, lane=str(lane)):
                route = {"senderSessionId": event.session_id, "recipientSessionId": lane}
                yield update(
                    "session_message", messageId="prompt", **route, content=[*map(to_block, content)]
                )
            case anvil.PromptUndone() | anvil.PromptRedone() if self._replay:
                typed, done = (
                    ("/undo", "Undid") if isinstance(event, anvil.PromptUndone) else ("/redo", "Redid")
                )
                yield _chunk("user_message_chunk", typed, self.ids.new(None, "notice"))
                yield _chunk("agent_message_chunk", f"{done} the last prompt.", self.ids.new(None, "notice"))
            case anvil.PromptSteered():
                yield _chunk("user_message_chunk", event.text, self.ids.new(event.lane, "user"))
            case anvil.PromptStarted() if self._replay:
                for part in event.content:
                    yield _chunk("user_message_chunk", part, f"prompt-{self.ids.prompts}")

    def _compaction(self, event: anvil.CompactionUpdated) -> Json:
        compaction_id = self._compactions.pop(event.lane, None) or self.ids.new(event.lane, "summary")
        if event.status == "in_progress":
            self._compactions[event.lane] = compaction_id
        state = update("compaction_update", compactionId=compaction_id, status=event.status)
        if event.status == "completed":
            return state | {"summary": [TextBlock(event.text)]}
        return state | without_nulls(error=event.text or None)

    def _child_state(self, event: anvil.Event, lane: OpenLane) -> Iterator[Json]:
        child = functools.partial(update, "subagent_update", sessionId=lane.id)
        match event:
            case anvil.LaneStarted():
                live = {} if self._replay else {"state": {"state": "running"}, "capabilities": {"cancel": {}}}
                yield child(title=event.agent, description=event.description, cwd=event.cwd, **live)
                yield self._task_card(lane.task, [])
            case anvil.PermissionRequested():
                self._asking.add(lane.id)
                yield child(state={"state": "requires_action"})
            case anvil.CallStarted() | anvil.CallFinished() if lane.id in self._asking:
                self._asking.remove(lane.id)
                yield child(state={"state": "running"})
            case anvil.LaneFinished(stop_reason=reason):
                error = rpc.Error(rpc.INTERNAL_ERROR, event.error or "") if reason == "error" else None
                yield child(state=without_nulls(state="idle", stopReason=reason, error=error))

    def _finished_card(self, call: OpenCall, event: anvil.CallFinished) -> Json:
        diffs = _diffs(event.diffs)
        if call.lanes:
            card = self._task_card(call, [_content(event.text), *diffs])
            self._borrowed.discard(event.call_id)
        else:
            plan = _plan(call.queued)
            text = _content(event.text) if plan or call.queued.tool == "task" else _fenced(event.text)
            content = diffs or [*plan, text, *map(_content, event.images)]
            card = update("tool_call_update", toolCallId=event.call_id, content=content)
        # After a refusal, Zed erases a prompt in which no finished call has ``rawOutput``, edits and all.
        return card | {"status": "failed" if event.failed else "completed", "rawOutput": event.text}

    def _task_card(self, task: OpenCall, content: list[Json]) -> Json:
        """Return a lane's card, with all put back that a question from the lane has replaced."""
        queued = task.queued
        if self.lanes is Lanes.AS_SESSIONS and task.lanes:
            content = [{"type": "session", "sessionId": task.lanes[-1].id}, *content]
        card = update("tool_call_update", toolCallId=queued.call_id, title=_title(task), kind=queued.kind)
        if queued.call_id in self._borrowed:
            card |= {"locations": [], "rawInput": queued.arguments}
        return card | {"content": content}

    def _task_card_saying(self, task: OpenCall, line: str) -> Json:
        """Put a line in a lane's card and in its title, since a collapsed card hides its content."""
        return self._task_card(task, [_content(line)]) | {"title": f"{_title(task)} - {line}"}


def notification(session_id: str, change: Json) -> Json:
    return {"sessionId": session_id, "update": change}


def update(kind: str, /, **fields: object) -> Json:
    return {"sessionUpdate": kind, **fields}


def commands_update(commands: Sequence[anvil.Command]) -> Json:
    available = [
        without_nulls(name=c.name, description=c.description, input={"hint": c.hint} if c.hint else None)
        for c in commands
    ]
    return update("available_commands_update", availableCommands=available)


def structured_output(output: anvil.StructuredOutput) -> Json:
    verdict: Json = {"schema_name": output.schema_name, "status": output.status}
    if output.status == "success":
        return verdict | {"validated_output": output.validated_output}
    return verdict | {"errors": output.errors}


def _chunk(kind: str, part: str | anvil.Image | anvil.Resource, message_id: str) -> Json:
    return {"sessionUpdate": kind, "content": to_block(part), "messageId": message_id}


def _card(call: anvil.CallQueued, title: str, diffs: Sequence[anvil.Diff] = ()) -> Json:
    card: Json = {"toolCallId": call.call_id, "title": title, "kind": call.kind, "name": call.tool}
    card |= {"locations": [{"path": path} for path in call.locations], "rawInput": call.arguments}
    if content := _plan(call) + _diffs(diffs):
        card["content"] = content
    return card


def _title(call: OpenCall, doing: str | None = None) -> str:
    """Return a card's title. Some clients cut one at its first colon, so a lane's name has none."""
    queued, name = call.queued, call.queued.title
    if queued.tool == "task" and isinstance(agent := queued.arguments.get("subagent_type"), str):
        name = f"{_one_line(agent).replace(':', '/')} #{call.number}"
        doing = _one_line(queued.arguments.get("description", "")) if doing is None else doing
    return f"{name} - {doing}" if doing else name


def _one_line(value: object) -> str:
    return " ".join(str(value)[:MAX_TITLE_PART].split())


def _plan(call: anvil.CallQueued) -> list[Json]:
    plan = call.arguments.get("plan") if call.tool == "propose_plan" else None
    return [_content(plan)] if isinstance(plan, str) else []


def _diffs(diffs: Sequence[anvil.Diff]) -> list[Json]:
    return [{"type": "diff", "path": diff.path, "oldText": diff.old, "newText": diff.new} for diff in diffs]


def _content(part: str | anvil.Image) -> Json:
    return {"type": "content", "content": to_block(part)}


def _fenced(text: str) -> Json:
    """Return text as a block of code. Editors render a card as Markdown, which a command's output is not."""
    fence = "`" * (max(map(len, re.findall("``+", text)), default=2) + 1)
    return _content(f"{fence}\n{text.rstrip()}\n{fence}")
