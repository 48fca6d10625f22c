"""The step dispatcher: hands calls to workers as the schedule allows, and reassembles their results.

A call counts as running until its result is stored and shown. So neither the journal nor the
user ever sees more in flight than the schedule allows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anvil.actors.context import CallContext, SessionServices
from anvil.actors.messages import (
    CallReturned,
    Crashed,
    GraceExpired,
    Interrupted,
    ResultSaved,
    RunCall,
    RunStep,
    StepFinished,
)
from anvil.actors.system import Address, Behavior
from anvil.actors.worker_actor import Worker
from anvil.core.errors import explain
from anvil.core.records import CallEnded
from anvil.core.results import failure, interrupted
from anvil.core.values import Outcome
from anvil.engine.prompt_config import Landing
from anvil.engine.replay import events_of
from anvil.engine.step import Call
from anvil.engine.step_order import Schedule

GRACE_SECONDS = 1.0


class Dispatcher(Behavior):
    """Runs the steps of one prompt or lane, one after another, on a pool of workers."""

    def __init__(self, me: Address, services: SessionServices, context: CallContext) -> None:
        self._me = me
        self._services = services
        self._context = context
        self._schedule: Schedule | None = None
        self._calls: Sequence[Call] = ()
        self._step_began = 0.0
        self._landings: dict[int, Landing] = {}
        self._idle: list[Address] = []
        self._busy: dict[int, Address] = {}
        self._end_grace: Callable[[], object] | None = None
        self._unsubscribe = context.token.on_cancel(lambda: me.tell(Interrupted()))

    def receive(self, message: object) -> None:
        if isinstance(message, RunStep):
            self._calls, self._step_began = message.calls, self._services.actors.now()
            safe, lanes = [call.safe for call in message.calls], [call.lanes for call in message.calls]
            self._schedule = Schedule(safe, self._services.max_parallel, lanes)
        if (schedule := self._schedule) is None:
            return
        match message:
            case CallReturned(index=index, outcome=outcome) if index in self._busy:
                self._idle.append(self._busy.pop(index))
                if isinstance(outcome, Landing):
                    self._landings[index] = outcome
                    schedule.defer(index)
                else:
                    self._save(index, outcome)
                self._trace_call(index, message.started, isinstance(outcome, Outcome) and outcome.failed)
            case ResultSaved(index=index, outcome=outcome):
                schedule.record(index, outcome)
                for event in events_of(CallEnded(self._calls[index].card.id, outcome)):
                    self._context.report(event)
            case GraceExpired():
                self._abandon_running_calls()
        self._advance(schedule)

    def crashed(self, cause: str) -> None:
        self._context.session.tell(Crashed(cause))  # It cancels, which ends the step.

    def stopped(self) -> None:
        self._unsubscribe()
        if self._end_grace:
            self._end_grace()
        for worker in (*self._idle, *self._busy.values()):
            worker.stop()

    def _advance(self, schedule: Schedule) -> None:
        if self._context.token.cancelled:
            schedule.halt()
            if self._end_grace is None and self._tool_calls_running():
                self._end_grace = self._services.actors.later(
                    GRACE_SECONDS, lambda: self._me.tell(GraceExpired())
                )
        while (index := schedule.take()) is not None:
            self._start(index)
        if schedule.finished:
            self._finish(schedule)

    def _start(self, index: int) -> None:
        services, context, me = self._services, self._context, self._me
        try:
            worker = (
                self._idle.pop()
                if self._idle
                else services.actors.spawn(lambda w: Worker(w, me, services, context))
            )
        except RuntimeError as error:  # The process can have no more threads.
            self._save(index, failure(explain(error)))
        else:
            self._busy[index] = worker
            worker.tell(RunCall(index, self._calls[index], self._landings.pop(index, None)))

    def _save(self, index: int, outcome: Outcome) -> None:
        """If the journal fails, the call still gets its result; the session's next record ends the prompt."""
        record = CallEnded(self._calls[index].card.id, outcome)
        self._services.journal.write(
            self._context.lane, [record], lambda _: self._me.tell(ResultSaved(index, outcome))
        )

    def _tool_calls_running(self) -> list[int]:
        """A lane is not among them. It always ends, since it gives up on its own calls in the same way."""
        return [index for index in self._busy if self._calls[index].card.agent is None]

    def _abandon_running_calls(self) -> None:
        for index in self._tool_calls_running():
            self._busy.pop(index).abandon()
            self._save(index, interrupted("it did not stop when cancelled and was abandoned"))
            self._trace_call(index, None, failed=True)

    def _finish(self, schedule: Schedule) -> None:
        self._schedule = None
        serial = sum(not call.safe for call in self._calls)
        duration = _ms(self._services.actors.now() - self._step_began)
        self._services.trace(
            "step", self._context.lane, serial=serial, safe=len(self._calls) - serial, duration_ms=duration
        )
        self._context.session.tell(StepFinished(schedule.outcomes))

    def _trace_call(self, index: int, started: float | None, failed: bool) -> None:
        card, now = self._calls[index].card, self._services.actors.now()
        started = now if started is None else started
        self._services.trace(
            "tool_timing",
            self._context.lane,
            call_id=card.id,
            index=index,
            tool=card.tool,
            title=card.title,
            failed=failed,
            queued_ms=_ms(started - self._step_began),
            duration_ms=_ms(now - started),
        )


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)
