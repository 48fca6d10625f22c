"""Turns the events of one session into ACP's updates and permission requests. It does no I/O."""

from __future__ import annotations

import enum
import os
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

import anvil
from anvil.acp import wire
from anvil.acp.cards import Cards
from anvil.acp.requests import ClientCapabilities, TextBlock, to_block
from anvil.open_calls import OpenCall, OpenCalls, OpenLane

ASSUMED_WINDOW = 128_000  # usage_update must give a size, known or not.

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
    """The updates for one session's events, in the forms that its client has said it can show."""

    def __init__(
        self, lanes: Lanes, client: ClientCapabilities | None = None, *, replay: bool = False
    ) -> None:
        self._show = lanes
        self._client = client or ClientCapabilities()
        # A silent download would look like a hang, and an editor hides the warnings on stderr.
        self._notices_as_thoughts = ("progress", "warning") if client else ("progress",)
        self.ids = MessageIds()
        self._compactions: dict[str | None, str] = {}  # Those in progress, by lane.
        self._replay = replay
        self._open = OpenCalls()
        self._cards = Cards(self._open, links_lanes=lanes is Lanes.AS_SESSIONS)
        self._asking: set[str] = set()  # The lanes that wait for an answer.

    @property
    def shows_lane_text(self) -> bool:
        return self._show is Lanes.AS_SESSIONS

    def is_child(self, session_id: str) -> bool:
        """Whether the client knows this id as a child session that is still at work."""
        return self._show is Lanes.AS_SESSIONS and session_id in self._open.lanes

    def updates(self, event: anvil.Event) -> Iterator[wire.Notification]:
        root, call = event.session_id, self._open.fold(event)
        lane = self._open.lanes.get(event.lane)
        self.ids.follow(event)
        if lane is None or isinstance(event, anvil.Notice):
            yield from (wire.Notification(root, update) for update in self._conversation(event, call))
        elif self._show is Lanes.AS_SESSIONS:
            yield from (wire.Notification(root, update) for update in self._child_state(event, lane))
            yield from (wire.Notification(lane.id, update) for update in self._conversation(event, call))
        elif self._show is Lanes.ON_CARD and isinstance(event, anvil.PromptStarted | anvil.CallStarted):
            yield wire.Notification(root, self._cards.rolled(lane))

    def permission(self, event: anvil.PermissionRequested) -> wire.RequestPermission:
        lane = self._open.lanes.get(event.lane)
        session_id = lane.id if lane and self._show is Lanes.AS_SESSIONS else event.session_id
        options = [
            wire.PermissionOption(key, name, _OPTION_KINDS[key]) for key, name in event.options.items()
        ]
        return wire.RequestPermission(session_id, self._cards.asking(event), options)

    def _conversation(
        self, event: anvil.Event, call: OpenCall | None
    ) -> Iterator[wire.Update | wire.CardFields]:
        if self._replay or isinstance(event, _BETWEEN_MESSAGES):  # In a replay, a message is one event.
            self.ids.close(event.lane)
        match event:
            case anvil.TextDelta(text=text):
                yield wire.AgentMessageChunk(TextBlock(text=text), self.ids.of(event.lane, "text"))
            case anvil.ThoughtDelta(text=text):
                yield wire.AgentThoughtChunk(TextBlock(text=text), self.ids.of(event.lane, "thought"))
            case anvil.CallQueued() if call:
                yield self._cards.pending(call)
            case anvil.CallStarted():
                yield wire.ToolCallUpdate(event.call_id, "in_progress")
            case anvil.CallProgress() if call:
                yield self._cards.printing(call)
            case anvil.ChangeSentBack() if call:
                yield self._cards.sent_back(call)
            case anvil.CallFinished() if call:
                yield self._cards.finished(call, event)
            case anvil.PlanUpdated(steps=steps):
                yield wire.Plan([wire.PlanEntry(step.step, step.status, "medium") for step in steps])
            case anvil.UsageUpdated(used=used, size=size, session_cost_usd=spent):
                cost = None if spent is None or event.lane else wire.Cost(spent, "USD")
                yield wire.UsageUpdate(used, size or max(used, ASSUMED_WINDOW), cost)
            case anvil.CompactionUpdated() if self._client.shows_compaction:
                yield self._compaction(event)
            case anvil.CommandsUpdated(commands=commands):
                yield commands_update(commands)
            case anvil.Notice(level=level, text=text) if self._client.shows_notices:
                yield wire.Notice("warning" if level == "warning" else "info", text)
            case anvil.Notice(level=level, text=text) if level in self._notices_as_thoughts:
                yield wire.AgentThoughtChunk(TextBlock(text=f"{text}\n"), self.ids.of(event.lane, "notice"))
            case anvil.PromptStarted(content=content, lane=str(lane)):
                yield wire.SessionMessage("prompt", event.session_id, lane, [*map(to_block, content)])
            case anvil.PromptUndone() if self._replay:
                yield wire.UserMessageChunk(TextBlock(text="/undo"), self.ids.new(None, "notice"))
                yield wire.AgentMessageChunk(
                    TextBlock(text="Undid the last prompt."), self.ids.new(None, "notice")
                )
            case anvil.PromptRedone() if self._replay:
                yield wire.UserMessageChunk(TextBlock(text="/redo"), self.ids.new(None, "notice"))
                yield wire.AgentMessageChunk(
                    TextBlock(text="Redid the last prompt."), self.ids.new(None, "notice")
                )
            case anvil.PromptSteered(text=text):
                yield wire.UserMessageChunk(TextBlock(text=text), self.ids.new(event.lane, "user"))
            case anvil.PromptStarted(content=content) if self._replay:
                message_id = f"prompt-{self.ids.prompts}"
                yield from (wire.UserMessageChunk(to_block(part), message_id) for part in content)

    def _compaction(self, event: anvil.CompactionUpdated) -> wire.CompactionUpdate:
        compaction_id = self._compactions.pop(event.lane, None) or self.ids.new(event.lane, "summary")
        if event.status == "in_progress":
            self._compactions[event.lane] = compaction_id
        if event.status == "completed":
            return wire.CompactionUpdate(compaction_id, event.status, [TextBlock(text=event.text)])
        return wire.CompactionUpdate(compaction_id, event.status, error=event.text or None)

    def _child_state(self, event: anvil.Event, lane: OpenLane) -> Iterator[wire.Update | wire.CardFields]:
        match event:
            case anvil.LaneStarted(agent=agent, description=description, cwd=cwd):
                update = wire.SubagentUpdate(lane.id, None, agent, description, cwd)
                running = replace(update, state=wire.WorkState("running"), capabilities={"cancel": {}})
                yield update if self._replay else running
                yield self._cards.of_task(lane.task, [])
            case anvil.PermissionRequested():
                self._asking.add(lane.id)
                yield wire.SubagentUpdate(lane.id, wire.WorkState("requires_action"))
            case anvil.CallStarted() | anvil.CallFinished() if lane.id in self._asking:
                self._asking.remove(lane.id)
                yield wire.SubagentUpdate(lane.id, wire.WorkState("running"))
            case anvil.LaneFinished(stop_reason=reason):
                error = wire.Error(wire.INTERNAL_ERROR, event.error or "") if reason == "error" else None
                yield wire.SubagentUpdate(lane.id, wire.WorkState("idle", reason, error))


def commands_update(commands: Sequence[anvil.Command]) -> wire.AvailableCommandsUpdate:
    return wire.AvailableCommandsUpdate(
        [
            wire.AvailableCommand(c.name, c.description, wire.CommandInput(c.hint) if c.hint else None)
            for c in commands
        ]
    )


def structured_output(output: anvil.StructuredOutput) -> dict[str, object]:
    detail = (
        {"validated_output": output.validated_output}
        if output.status == "success"
        else {"errors": output.errors}
    )
    return {"schema_name": output.schema_name, "status": output.status, **detail}
