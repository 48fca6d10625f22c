"""Turns the events of one session into ACP's updates and permission requests. It does no I/O."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

import anvil
from anvil.acp import wire
from anvil.acp.cards import Cards, Lane
from anvil.acp.content import to_block
from anvil.acp.message_ids import MessageIds
from anvil.acp.requests import ClientCapabilities, TextBlock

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


class Translator:
    """The updates for one session's events, in the forms that its client has said it can show."""

    def __init__(
        self, lanes: Lanes, client: ClientCapabilities | None = None, *, replay: bool = False
    ) -> None:
        self._show = lanes
        self._client = client or ClientCapabilities()
        # A silent download would look like a hang, and an editor hides the warnings on stderr.
        self._notices_as_thoughts = ("progress", "warning") if client else ("progress",)
        self._ids = MessageIds()
        self._compactions: dict[str | None, str] = {}  # Those in progress, by lane.
        self._replay = replay
        self._cards = Cards(links_lanes=lanes is Lanes.AS_SESSIONS)
        self._lanes: dict[str | None, Lane] = {}

    @property
    def shows_lane_text(self) -> bool:
        return self._show is Lanes.AS_SESSIONS

    def is_child(self, session_id: str) -> bool:
        """Whether the client knows this id as a child session that is still at work."""
        return self._show is Lanes.AS_SESSIONS and session_id in self._lanes

    def updates(self, event: anvil.Event) -> Iterator[wire.Notification]:
        root = event.session_id
        if isinstance(event, anvil.LaneStarted) and event.lane:
            self._lanes[event.lane] = self._cards.add_lane(event.lane, event.call_id)
        lane = self._lanes.get(event.lane)
        if lane is None or isinstance(event, anvil.Notice):
            yield from (wire.Notification(root, update) for update in self._conversation(event))
        elif self._show is Lanes.AS_SESSIONS:
            yield from (wire.Notification(root, update) for update in self._child_state(event, lane))
            yield from (wire.Notification(lane.id, update) for update in self._conversation(event))
        elif self._show is Lanes.ON_CARD and (card := self._cards.rolled(event, lane)):
            yield wire.Notification(root, card)

    def permission(self, event: anvil.PermissionRequested) -> wire.RequestPermission:
        lane = self._lanes.get(event.lane)
        session_id = lane.id if lane and self._show is Lanes.AS_SESSIONS else event.session_id
        options = [
            wire.PermissionOption(key, name, _OPTION_KINDS[key]) for key, name in event.options.items()
        ]
        return wire.RequestPermission(session_id, self._cards.asking(event, lane), options)

    def _conversation(self, event: anvil.Event) -> Iterator[wire.Update | wire.CardFields]:
        if self._replay or isinstance(event, _BETWEEN_MESSAGES):  # In a replay, a message is one event.
            self._ids.close(event.lane)
        match event:
            case anvil.TextDelta(text=text):
                yield wire.AgentMessageChunk(TextBlock(text=text), self._ids.of(event.lane, "text"))
            case anvil.ThoughtDelta(text=text):
                yield wire.AgentThoughtChunk(TextBlock(text=text), self._ids.of(event.lane, "thought"))
            case anvil.CallQueued():
                yield self._cards.pending(event)
            case anvil.CallStarted():
                yield self._cards.in_progress(event)
            case anvil.CallProgress():
                yield self._cards.printing(event)
            case anvil.CallFinished():
                if event.call_id in self._cards.lanes:  # A call with several attempts has had several.
                    self._lanes = {
                        key: each for key, each in self._lanes.items() if each.card_id != event.call_id
                    }
                yield self._cards.finished(event)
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
                yield wire.AgentThoughtChunk(TextBlock(text=f"{text}\n"), self._ids.of(event.lane, "notice"))
            case anvil.PromptStarted(content=content, lane=str(lane)):
                yield wire.SessionMessage("prompt", event.session_id, lane, [*map(to_block, content)])
            case anvil.PromptUndone() if self._replay:
                yield wire.UserMessageChunk(TextBlock(text="/undo"), self._ids.new())
                yield wire.AgentMessageChunk(TextBlock(text="Undid the last prompt."), self._ids.new())
            case anvil.PromptRedone() if self._replay:
                yield wire.UserMessageChunk(TextBlock(text="/redo"), self._ids.new())
                yield wire.AgentMessageChunk(TextBlock(text="Redid the last prompt."), self._ids.new())
            case anvil.PromptSteered(text=text):
                yield wire.UserMessageChunk(TextBlock(text=text), self._ids.new())
            case anvil.PromptStarted(content=content) if self._replay:
                message_id = self._ids.new()
                yield from (wire.UserMessageChunk(to_block(part), message_id) for part in content)

    def _compaction(self, event: anvil.CompactionUpdated) -> wire.CompactionUpdate:
        compaction_id = self._compactions.pop(event.lane, None) or self._ids.new()
        if event.status == "in_progress":
            self._compactions[event.lane] = compaction_id
        if event.status == "completed":
            return wire.CompactionUpdate(compaction_id, event.status, [TextBlock(text=event.text)])
        return wire.CompactionUpdate(compaction_id, event.status, error=event.text or None)

    def _child_state(self, event: anvil.Event, lane: Lane) -> Iterator[wire.Update | wire.CardFields]:
        match event:
            case anvil.LaneStarted(agent=agent, description=description, cwd=cwd):
                update = wire.SubagentUpdate(lane.id, None, agent, description, cwd)
                running = replace(update, state=wire.WorkState("running"), capabilities={"cancel": {}})
                yield update if self._replay else running
                yield self._cards.of_lane(lane, [])
            case anvil.PermissionRequested():
                lane.is_asking = True
                yield wire.SubagentUpdate(lane.id, wire.WorkState("requires_action"))
            case anvil.CallStarted() | anvil.CallFinished() if lane.is_asking:
                lane.is_asking = False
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
