"""Folds the events of a session into the state of its open calls and lanes, which every front end shows."""

from __future__ import annotations

import time

import msgspec

import anvil


class OpenCall(msgspec.Struct, eq=False):
    """A call from when it is queued. ``number`` is that of its lane, and ``since`` is when it started."""

    queued: anvil.CallQueued
    number: int | None = None
    since: float | None = None
    output: str = ""
    lanes: list[OpenLane] = []  # Several, for a call that makes attempts.
    repairs: list[anvil.ChangeSentBack] = []
    finished: anvil.CallFinished | None = None

    @property
    def last_repair(self) -> str:
        return f"Sent back for repair {self.repairs[-1].repair}. {self.repairs[-1].reason}"


class OpenLane(msgspec.Struct, eq=False):
    """A lane of an open call. ``current`` is its latest call to start, until that ends."""

    id: str
    task: OpenCall
    name: str
    is_running: bool = True
    current: OpenCall | None = None
    calls: int = 0
    tokens: int = 0


class OpenCalls:
    """The calls that have no result yet, and their lanes. Give it every event of a session, in order."""

    def __init__(self) -> None:
        self.calls: dict[str, OpenCall] = {}
        self.lanes: dict[str | None, OpenLane] = {}
        self._count = 0

    def fold(self, event: anvil.Event) -> OpenCall | None:
        """Take in an event. Returns the call that it is about, even if that has now ended."""
        lane, call = self.lanes.get(event.lane), self.calls.get(getattr(event, "call_id", ""))
        match event:
            case anvil.CallQueued():
                number = event.lane_number or (self._count + 1 if event.tool == "task" else None)
                self._count = max(self._count, number or 0)
                call = self.calls[event.call_id] = OpenCall(event, number)
            case anvil.CallStarted() if call:
                call.since = time.monotonic()
                if lane:
                    lane.current, lane.calls = call, lane.calls + 1
            case anvil.CallProgress() if call:
                call.output = event.text
            case anvil.ChangeSentBack() if call:
                call.repairs.append(event)
            case anvil.CallFinished() if call:
                call.finished = event
                del self.calls[event.call_id]
                for each in call.lanes:
                    del self.lanes[each.id]
                if lane and lane.current is call:
                    lane.current = None
            case anvil.LaneStarted() if lane:
                lane.is_running = True
            case anvil.LaneStarted(lane=str(lane_id)) if call:
                attempt = f"/{len(call.lanes) + 1}" if call.lanes else ""
                self.lanes[lane_id] = OpenLane(lane_id, call, f"{event.agent} #{call.number}{attempt}")
                call.lanes.append(self.lanes[lane_id])
            case anvil.LaneFinished() if lane:
                lane.is_running = False
            case anvil.UsageUpdated() if lane:
                lane.tokens += event.used
        return call

    def prefix(self, lane: str | None) -> str:
        """Return what tells a lane's line from those of other lanes of the same agent."""
        return f"[{self.lanes[lane].name}] " if lane in self.lanes else ""

    def title(self, queued: anvil.CallQueued, lane: str | None = None, *, most: int = 200) -> str:
        """Return a call's title, after the name of the ``lane`` that made it and before its lane's number."""
        call = self.calls.get(queued.call_id)
        number = call.number if call else queued.lane_number
        return self.prefix(lane) + queued.title[:most] + (f" #{number}" if number else "")
