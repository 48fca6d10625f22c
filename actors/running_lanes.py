"""The lanes that a root session has running, and their deadlines. They live on the root's thread."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from anvil.actors.context import SessionServices
from anvil.actors.lane_actor import LaneSession
from anvil.actors.messages import Begin, LaneEnded, StartLane, StopLane
from anvil.actors.system import ActorSystem, Address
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
        services, lane, delegation = self._services, order.run.id, order.run.delegation
        try:
            session = services.actors.spawn(
                lambda me: LaneSession(me, self._root, services, token, meter, order)
            )
        except RuntimeError as error:  # The process can have no more threads.
            order.worker.tell(LaneEnded(lane, events.Result("", "error"), failure(explain(error))))
            return
        late = StopLane(f"It timed out at its deadline of {delegation.timeout:g} s.")
        deadline = Deadline(services.actors, order.run.seconds_left, lambda: session.tell(late))
        self._lanes[lane] = RunningLane(session, order.worker, delegation.agent, deadline)
        facts = (order.card.id, delegation.agent, delegation.description, delegation.cwd)
        services.journal.write(lane, [LaneOpened(*facts)])
        self._emit(events.LaneStarted(*facts, order.run.attempt), lane)
        session.tell(Begin())
        deadline.resume()

    def end(self, ended: LaneEnded) -> None:
        running, result = self._lanes.pop(ended.lane), ended.result
        running.deadline.pause()
        self._emit(events.LaneFinished(result.stop_reason, result.error, result.usage), ended.lane)
        running.worker.tell(replace(ended, seconds_left=running.deadline.left))


class Deadline:
    """A timer that can be paused."""

    def __init__(self, system: ActorSystem, seconds: float | None, expire: Callable[[], object]) -> None:
        """It starts paused. None means no deadline."""
        self._system = system
        self._expire = expire
        self.left = seconds
        self._since = 0.0
        self._call_off: Callable[[], object] | None = None

    def resume(self) -> None:
        if self.left is not None and self._call_off is None:
            self._since = self._system.now()
            self._call_off = self._system.later(max(self.left, 0), self._expire)

    def pause(self) -> None:
        if self.left is not None and self._call_off is not None:
            self._call_off()
            self._call_off = None
            self.left -= self._system.now() - self._since
