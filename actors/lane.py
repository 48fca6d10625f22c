"""A lane: a child session that runs one agent loop and stops. It has no gate, and no means to spawn."""

from __future__ import annotations

import msgspec

from actors import events
from actors.cancel import CancelSource, CancelToken
from actors.compaction import Compaction
from actors.loop import AgentLoop
from actors.messages import Begin, LaneEnded, LaneReported, StopLane
from actors.ports import Address, Behavior, Delegation, Services
from actors.records import Outcome
from actors.results import failure
from actors.run import Run
from actors.transcript import Transcript
from actors.worker import Seat


class LaneSession(Behavior):
    def __init__(
        self,
        me: Address,
        root: Address,
        services: Services,
        token: CancelToken,
        lane: str,
        card_id: str,
        delegation: Delegation,
    ) -> None:
        self._me = me
        self._root = root
        self._lane = lane
        self._watched = services.watch_lanes
        self._briefing = msgspec.structs.replace(delegation.briefing, delegator=None)
        source = CancelSource(token)  # It can stop itself, but only hear of the prompt's cancel.
        seat = Seat(me, root, source.token, lane, delegation.scope)
        loop = AgentLoop(Transcript(), Compaction(), source.token, f"{card_id}.")
        self._run = Run(services, seat, source, loop, self._emit, self._finished)

    def receive(self, message: object) -> None:
        match message:
            case Begin():
                self._run.start(self._run.loop.lane(self._briefing))
            case StopLane(cause=cause):
                self._run.stop(cause)
            case _:
                self._run.receive(message)

    def crashed(self, cause: str) -> None:
        self._run.stop(cause)

    def _emit(self, event: events.Event) -> None:
        if self._watched or (isinstance(event, events.Notice) and event.level != "info"):
            self._root.tell(LaneReported(self._lane, event))

    def _finished(self, result: events.Result) -> None:
        cause = self._cause_of_failure(result)
        if cause is None:
            outcome = Outcome(result.text)
        else:
            said = "\n\n".join(text for text in self._run.loop.said if text.strip())
            outcome = failure(
                f"The agent did not finish. {cause}" + (f"\nIts text so far:\n{said}" if said else "")
            )
        self._root.tell(LaneEnded(self._lane, msgspec.structs.replace(result, error=cause), outcome))
        self._me.stop()

    def _cause_of_failure(self, result: events.Result) -> str | None:
        match result.stop_reason:
            case "end_turn":
                return None if result.text.strip() else "It ended on an empty message."
            case "max_turn_requests":
                return f"It reached its turn limit (max_turns is {self._briefing.max_turns})."
            case "max_tokens":
                return "Its reply reached the model's limit of output tokens."
            case "refusal":
                return "Its model refused to go on."
            case "cancelled":
                return "It was cancelled."
            case "error":
                return result.error
