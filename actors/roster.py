"""The lanes that a root session has running. It lives on the root's thread."""

from __future__ import annotations

from collections.abc import Callable

from actors import events
from actors.cancel import CancelToken
from actors.deadline import Deadline
from actors.errors import explain
from actors.lane import LaneSession
from actors.messages import Begin, LaneEnded, StartLane, StopLane
from actors.ports import Address, Services
from actors.records import LaneOpened, Value
from actors.results import failure


class Member(Value, frozen=True):
    session: Address
    worker: Address  # It holds the task call.
    agent: str
    deadline: Deadline


class Roster:
    def __init__(
        self, root: Address, services: Services, emit: Callable[[events.Event, str | None], object]
    ) -> None:
        self._root = root
        self._services = services
        self._emit = emit
        self._members: dict[str | None, Member] = {}

    def get(self, lane: str | None) -> Member | None:
        return self._members.get(lane)

    def start(self, order: StartLane, token: CancelToken) -> None:
        services, delegation = self._services, order.delegation
        lane = f"{services.session_id}.{order.card_id}"
        try:
            session = services.stage.spawn(
                lambda me: LaneSession(me, self._root, services, token, lane, order.card_id, delegation)
            )
        except RuntimeError as error:  # The process can have no more threads.
            order.worker.tell(LaneEnded(lane, events.Result("", "error"), failure(explain(error))))
            return
        late = StopLane(f"It timed out at its deadline of {delegation.timeout:g} s.")
        deadline = Deadline(services.stage, delegation.timeout, lambda: session.tell(late))
        self._members[lane] = Member(session, order.worker, delegation.agent, deadline)
        facts = (order.card_id, delegation.agent, delegation.description, delegation.cwd)
        services.journal.write(lane, [LaneOpened(*facts)])
        services.trace(
            "lane_start",
            lane,
            call_id=order.card_id,
            agent=delegation.agent,
            description=delegation.description,
        )
        self._emit(events.LaneStarted(*facts), lane)
        session.tell(Begin())
        deadline.resume()

    def end(self, ended: LaneEnded) -> None:
        member, result = self._members.pop(ended.lane), ended.result
        member.deadline.pause()
        self._services.trace(
            "lane_end", ended.lane, stop=result.stop_reason, usage=result.usage, error=result.error
        )
        self._emit(events.LaneFinished(result.stop_reason, result.error), ended.lane)
        member.worker.tell(ended)
