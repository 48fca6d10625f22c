"""The step dispatcher: hands calls to workers as the schedule allows, and reassembles their results.

A call counts as running until its result is stored and shown. So neither the journal nor the
user ever sees more in flight than the schedule allows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from anvil.actors.context import CallContext, in_ms
from anvil.actors.messages import (
    CallReturned,
    CallTimed,
    Crashed,
    GraceExpired,
    Interrupted,
    LandChange,
    LaneRun,
    ResultSaved,
    RunCall,
    RunStep,
    RunTrials,
    StepFinished,
    StepTimed,
    TrialEnded,
)
from anvil.actors.system import Address, Behavior, BlockingJob
from anvil.actors.worker_actor import Worker
from anvil.core.cancel_token import CancelSource
from anvil.core.errors import CancelledError, explain
from anvil.core.records import CallEnded
from anvil.core.results import failure, interrupted
from anvil.core.values import CheckResult, Outcome
from anvil.engine.conversation import BlockingJobDone, Offload
from anvil.engine.delegation import Trial
from anvil.engine.history import events_of
from anvil.engine.merge_queue import Key, MergeQueue
from anvil.engine.step import Call
from anvil.engine.step_order import Schedule

GRACE_SECONDS = 1.0


class Dispatcher(Behavior):
    """Runs the steps of one prompt or lane, one after another, on a pool of workers."""

    def __init__(self, me: Address, context: CallContext) -> None:
        self._me, self._context, self._services = me, context, context.services
        self._schedule: Schedule | None = None
        self._calls: Sequence[Call] = ()
        self._step_began = 0.0
        self._queued: dict[int, LaneRun] = {}
        self._trials = Trials(me, context)
        self._idle: list[Address] = []
        self._busy: dict[int, Address] = {}
        self._end_grace: Callable[[], object] | None = None
        self._unsubscribe = context.token.on_cancel(lambda: me.tell(Interrupted()))

    def receive(self, message: object) -> None:
        if isinstance(message, RunStep):
            self._calls, self._step_began = message.calls, self._services.actors.now()
            safe, lanes = [call.safe for call in message.calls], [call.lanes for call in message.calls]
            self._schedule = Schedule(safe, self._services.max_parallel, lanes)
            self._trials = Trials(self._me, self._context)
        if (schedule := self._schedule) is None:
            return
        match message:
            case CallReturned(index=index, outcome=outcome) if index in self._busy:
                self._idle.append(self._busy.pop(index))
                if isinstance(outcome, LaneRun):
                    self._queued[index] = outcome
                    schedule.defer(index)
                else:
                    self._save(index, outcome)
                self._trace_call(index, message.started, outcome if isinstance(outcome, Outcome) else None)
            case ResultSaved(index=index, outcome=outcome):
                schedule.record(index, outcome)
                for event in events_of(CallEnded(self._calls[index].card.id, outcome)):
                    self._context.report(event)
            case RunTrials() | BlockingJobDone():
                self._trials.receive(message)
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
                expire = functools.partial(self._me.tell, GraceExpired())
                self._end_grace = self._services.actors.later(GRACE_SECONDS, expire)
        while (index := schedule.take()) is not None:
            self._start(index, schedule)
        if schedule.finished and self._trials.wind_up():
            self._finish(schedule)

    def _start(self, index: int, schedule: Schedule) -> None:
        spawn = self._services.actors.spawn
        try:
            worker = self._idle.pop() if self._idle else spawn(lambda me: Worker(me, self._me, self._context))
        except RuntimeError as error:  # The process can have no more threads.
            waiting = self._queued.pop(index, None)
            change = waiting.proposal.change if waiting and waiting.proposal else None
            kept = f" Its change is kept at {change.patch}" if change else ""
            self._save(index, replace(failure(explain(error) + kept), change=change))
        else:
            self._busy[index] = worker
            if lane := self._queued.pop(index, None):
                behind = (self._queued[later].delegation.worktree for later in schedule.queued)
                worker.tell(LandChange(index, self._calls[index], lane, list(filter(None, behind))))
            else:
                worker.tell(RunCall(index, self._calls[index]))

    def _save(self, index: int, outcome: Outcome) -> None:
        """Store a result. If that fails the call still gets it, and the next record ends the prompt."""
        record = CallEnded(self._calls[index].card.id, outcome)
        self._services.journal.write(
            self._context.lane, [record], lambda _: self._me.tell(ResultSaved(index, outcome))
        )

    def _tool_calls_running(self) -> list[int]:
        """List the running calls but for lanes, which always end, as they give up on their own calls too."""
        return [index for index in self._busy if self._calls[index].card.agent is None]

    def _abandon_running_calls(self) -> None:
        for index in self._tool_calls_running():
            self._busy.pop(index).abandon()
            self._save(index, outcome := interrupted("it did not stop when cancelled and was abandoned"))
            self._trace_call(index, None, outcome)

    def _finish(self, schedule: Schedule) -> None:
        self._schedule = None
        safe = sum(call.safe for call in self._calls)
        self._context.trace(
            StepTimed(len(self._calls) - safe, safe, self._context.ms_since(self._step_began))
        )
        self._context.session.tell(StepFinished(schedule.outcomes))

    def _trace_call(self, index: int, started: float | None, outcome: Outcome | None) -> None:
        now = self._services.actors.now()
        started = now if started is None else started
        queued, spent = in_ms(started - self._step_began), in_ms(now - started)
        self._context.trace(CallTimed(self._calls[index], index, outcome, queued, spent))


class Trials:
    """Runs the checks of one step's merge queue as ``MergeQueue`` allows, on the dispatcher's thread."""

    def __init__(self, dispatcher: Address, context: CallContext) -> None:
        self._dispatcher, self._actors, self._token = dispatcher, context.services.actors, context.token
        self._queue = MergeQueue(context.services.max_parallel)
        self._asked: RunTrials | None = None  # Until it is answered.
        self._trials: dict[Key, Trial] = {}
        self._jobs: dict[Key, tuple[Offload, CancelSource, float]] = {}
        self._seconds: dict[Key, float] = {}

    def receive(self, message: RunTrials | BlockingJobDone) -> None:
        if isinstance(message, RunTrials):
            self._asked = message if message.trials else None
            self._want(message.trials)
        else:
            key = next(key for key, job in self._jobs.items() if job[0] is message.ticket)
            self._seconds[key] = self._actors.now() - self._jobs.pop(key)[2]
            verdict = message.value if isinstance(message.value, CheckResult) else str(message.error)
            self._queue.record(key, verdict)
        while (due := self._queue.take()) is not None:
            self._run(self._trials[due])
        if self._asked and (key := self._asked.trials[0].key) in self._queue.verdicts:
            self._asked.worker.tell(TrialEnded(self._queue.verdicts[key], self._seconds.get(key, 0)))
            self._asked = None

    def wind_up(self) -> bool:
        """Stop the checks that nobody needs any more. Returns whether all have ended."""
        self._want(())
        return not self._queue.running

    def _want(self, trials: Sequence[Trial]) -> None:
        self._trials = {trial.key: trial for trial in trials}
        for key in self._queue.want(list(self._trials)):
            self._jobs[key][1].cancel()

    def _run(self, trial: Trial) -> None:
        source = CancelSource(self._token)
        work = Offload(functools.partial(trial.run, source.token))
        try:
            self._token.raise_if_cancelled()
            BlockingJob(self._dispatcher).start(self._actors, work)
        except (CancelledError, RuntimeError) as error:
            self._queue.record(trial.key, explain(error))
        else:
            self._jobs[trial.key] = work, source, self._actors.now()
