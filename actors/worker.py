"""A worker: takes one call from its check to its result. Workers and errands are the only actors that block.

A call is a generator that yields whenever it needs the worker's next message: the gate's verdict, the
journal's commit, or the end of its lane.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, TypeVar

import msgspec

from actors.cancel import CancelToken
from actors.errors import CancelledError, ToolError, explain
from actors.events import CallStarted
from actors.gate import Petition
from actors.messages import (
    Authorize,
    CallReturned,
    Decided,
    LaneEnded,
    Release,
    Report,
    RunCall,
    Saved,
    StartLane,
)
from actors.ports import Address, Behavior, Delegator, Landing, Scope, Services
from actors.records import CallBegan, Outcome, Value
from actors.results import failure, interrupted, not_run, settled, storable
from actors.step import Call, announcement
from actors.tool import Action, Effect, Intent

T = TypeVar("T")
Work = Generator[None, Any, T]


class Seat(Value, frozen=True):
    """Whose calls these are."""

    session: Address
    root: Address  # It holds the gate.
    token: CancelToken
    lane: str | None = None
    scope: Scope = Scope.FULL


class Worker(Behavior):
    def __init__(self, me: Address, dispatcher: Address, services: Services, seat: Seat) -> None:
        self._me = me
        self._dispatcher = dispatcher
        self._services = services
        self._seat = seat
        self._work: Work[None] | None = None
        self._started: float | None = None

    def receive(self, message: object) -> None:
        if isinstance(message, RunCall):
            self._work, message = self._serve(message), None
        assert self._work is not None
        try:
            self._work.send(message)
        except StopIteration:
            return

    def stopped(self) -> None:
        """Abandoned while it waited for a message, its call may still hold the gate."""
        if self._work:
            self._work.close()

    def _serve(self, order: RunCall) -> Work[None]:
        self._started = None
        call = order.call
        outcome = yield from self._contain(
            self._land(call, order.landing) if order.landing else self._run(call)
        )
        if isinstance(outcome, Outcome):
            outcome = settled(outcome)
        self._dispatcher.tell(CallReturned(order.index, outcome, self._started))

    def _contain(self, work: Work[T]) -> Work[T | Outcome]:
        """Whatever a tool raises, even ``SystemExit``, fails its call and nothing else."""
        try:
            return (yield from work)
        except BaseException as error:
            if isinstance(error, CancelledError) and self._seat.token.cancelled:
                return (not_run if self._started is None else interrupted)("it was cancelled")
            return failure(explain(error))

    def _run(self, call: Call) -> Work[Outcome | Landing]:
        token = self._seat.token
        token.raise_if_cancelled()
        if call.problem:
            raise ToolError(call.problem)
        if call.effect is Effect.READ:  # It changes nothing, so it need not wait for its record.
            self._services.journal.write(self._seat.lane, [CallBegan(call.card.id)])
        if call.delegator:
            return (yield from self._delegate(call, call.delegator))
        assert call.tool is not None
        if call.effect is Effect.READ:
            self._begin(call)
            return call.tool.prepare(call.arguments, token).run()
        return (yield from self._gated(call, call.tool.prepare(call.arguments, token), self._begin))

    def _gated(self, call: Call, action: Action, begin: Callable[[Call], None]) -> Work[Outcome]:
        try:
            yield from self._authorize(call, action.intent)
            begin(call)
            return action.run()
        finally:
            self._seat.root.tell(Release(call.card.id))

    def _authorize(self, call: Call, intent: Intent) -> Work[None]:
        """Returns once the gate has allowed the call and the journal knows that it is about to run."""
        seat, card = self._seat, call.card
        petition = Petition(card.id, card.tool, call.effect, intent, seat.scope)
        seat.root.tell(
            Authorize(self._me, seat.token, seat.lane, announcement(card, call.arguments), petition)
        )
        decided: Decided = yield
        seat.token.raise_if_cancelled()
        if decided.verdict.refusal:
            raise ToolError(decided.verdict.refusal)
        if decided.verdict.remember:
            self._services.approvals.remember(decided.verdict.remember)
        self._services.journal.write(
            seat.lane, [CallBegan(card.id)], lambda error: self._me.tell(Saved(error))
        )
        saved: Saved = yield
        if saved.error:
            raise ToolError(f"This call was not run, because it could not be recorded. {saved.error}")
        seat.token.raise_if_cancelled()

    def _begin(self, call: Call) -> None:
        self._started = self._services.stage.now()
        self._seat.session.tell(Report(CallStarted(call.card.id)))

    def _delegate(self, call: Call, delegator: Delegator) -> Work[Outcome | Landing]:
        if call.effect is not Effect.READ:
            yield from self._authorize(call, Intent())
        self._begin(call)
        delegation = delegator.prepare(call.arguments, self._seat.token)
        self._seat.session.tell(StartLane(self._me, call.card.id, delegation))
        ended: LaneEnded = yield
        return delegation.finish(ended.outcome)

    def _land(self, call: Call, landing: Landing) -> Work[Outcome]:
        label = landing.label
        card = msgspec.structs.replace(
            call.card,
            title=storable(label.title),
            kind=label.kind,
            locations=tuple(map(storable, label.locations)),
        )
        edit = msgspec.structs.replace(call, card=card, effect=Effect.EDIT)

        def start_clock(_: Call) -> None:  # Its card has been in progress since its lane began.
            self._started = self._services.stage.now()

        def apply() -> Work[Outcome]:
            self._seat.token.raise_if_cancelled()
            return (yield from self._gated(edit, landing.prepare(), start_clock))

        return landing.conclude((yield from self._contain(apply())))
