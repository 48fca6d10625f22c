"""The lanes that a root session has running. It lives on the root's thread."""

from __future__ import annotations

from collections.abc import Callable

from anvil.actors.context import SessionServices
from anvil.actors.lane_actor import LaneSession
from anvil.actors.lane_deadline import Deadline
from anvil.actors.messages import Begin, LaneEnded, StartLane, StopLane
from anvil.actors.system import Address
from anvil.core import events
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import explain
from anvil.core.records import LaneOpened
from anvil.core.results import failure
from anvil.core.values import Value
from anvil.engine.usage import UsageMeter


class RunningLane(Value, frozen=True):
    session: Address
    worker: Address  # It holds the task call.
    agent: str
    deadline: Deadline


class RunningLanes:
    """Starts and ends the lanes of one root session, and keeps their deadlines."""

    def __init__(
        self, root: Address, services: SessionServices, emit: Callable[[events.Event, str | None], object]
    ) -> None:
        self._root = root
        self._services = services
        self._emit = emit
        self._lanes: dict[str | None, RunningLane] = {}

    def get(self, lane: str | None) -> RunningLane | None:
        return self._lanes.get(lane)

    def start(self, order: StartLane, token: CancelToken, meter: UsageMeter) -> None:
        services, delegation = self._services, order.delegation
        lane = order.lane(services.session_id)
        try:
            session = services.actors.spawn(
                lambda me: LaneSession(me, self._root, services, token, meter, lane, order)
            )
        except RuntimeError as error:  # The process can have no more threads.
            order.worker.tell(LaneEnded(lane, events.Result("", "error"), failure(explain(error))))
            return
        late = StopLane(f"It timed out at its deadline of {delegation.timeout:g} s.")
        deadline = Deadline(services.actors, delegation.timeout, lambda: session.tell(late))
        self._lanes[lane] = RunningLane(session, order.worker, delegation.agent, deadline)
        facts = (order.card.id, delegation.agent, delegation.description, delegation.cwd)
        services.journal.write(lane, [LaneOpened(*facts)])
        services.trace(
            "lane_start",
            lane,
            call_id=order.card.id,
            agent=delegation.agent,
            description=delegation.description,
            attempt=order.attempt,
        )
        self._emit(events.LaneStarted(*facts), lane)
        session.tell(Begin())
        deadline.resume()

    def end(self, ended: LaneEnded) -> None:
        running, result = self._lanes.pop(ended.lane), ended.result
        running.deadline.pause()
        self._services.trace(
            "lane_end", ended.lane, stop=result.stop_reason, usage=result.usage, error=result.error
        )
        self._emit(events.LaneFinished(result.stop_reason, result.error), ended.lane)
        running.worker.tell(ended)
