"""A worker takes one call at a time to its result. Only workers and blocking jobs may block.

Every call takes the same path, reads and ``task`` included. Its arguments were mended when its step was built
(``engine/step.py``), and the rest is here: hooks, prepare, policy, ask, record, run, hooks.

A call is a generator that yields whenever it needs the worker's next message: the gate's verdict, the
journal's commit, or the end of its lane.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from msgspec.structs import replace

from anvil.actors.context import CallContext, SessionServices
from anvil.actors.messages import (
    Authorize,
    CallReturned,
    Cancel,
    Decided,
    LaneEnded,
    Release,
    Report,
    RunCall,
    Saved,
    StartLane,
)
from anvil.actors.system import Address, Behavior
from anvil.core.errors import CancelledError, DeniedError, ToolError, explain
from anvil.core.events import CallProgress, CallStarted, Notice
from anvil.core.progress_feed import MAX_CHARACTERS
from anvil.core.records import CallBegan
from anvil.core.results import failure, interrupted, not_run, settled, storable
from anvil.core.shortage import shortage
from anvil.core.tool import Access, Action, Handoff, Intent, Tool
from anvil.core.values import CheckResult, DeniedCall, Outcome
from anvil.engine.attempts import Race
from anvil.engine.mending import ignored_note
from anvil.engine.prompt_config import Attempts, Delegation, Landing, Screened
from anvil.engine.step import Call, announcement, labelled
from anvil.permissions.policy import AskUser, PermissionCheck, Scope

T = TypeVar("T")
Work = Generator[None, Any, T]


class Worker(Behavior):
    """Runs the calls that its dispatcher sends, and answers each with ``CallReturned``."""

    def __init__(
        self, me: Address, dispatcher: Address, services: SessionServices, context: CallContext
    ) -> None:
        self._me = me
        self._dispatcher = dispatcher
        self._services = services
        self._context = context
        self._work: Work[None] | None = None
        self._started: float | None = None
        self._denied: tuple[DeniedCall, ...] = ()  # The call in hand, or those of its lane.
        self._snapshot = contextlib.ExitStack()  # It ends after the hooks, which may reformat a file.
        self._note_written: Callable[[], None] = lambda: None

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
        call, landing = order.call, order.landing
        self._started, self._denied = None, landing.denied if landing else ()
        work = self._land(call, landing) if landing else self._run(call)
        with self._snapshot:
            outcome = yield from self._contain(call, work)
        if (
            call.ignored
            and call.tool
            and isinstance(outcome, Outcome)
            and not (outcome.failed and self._denied)
        ):
            note = self._services.redact.value(ignored_note(call.tool, call.ignored))
            outcome = settled(replace(outcome, text=f"{outcome.text}\n{note}"))
        if self._denied:
            outcome = replace(outcome, denied=self._denied)
        self._dispatcher.tell(CallReturned(order.index, outcome, self._started))

    def _contain(self, call: Call, work: Work[T]) -> Work[T | Outcome]:
        """Whatever a tool raises, even ``SystemExit``, fails its call and nothing else."""
        try:
            return (yield from work)
        except BaseException as error:
            if isinstance(error, CancelledError) and self._context.token.cancelled:
                return (not_run if self._started is None else interrupted)("it was cancelled")
            if isinstance(error, DeniedError):
                self._denied += (DeniedCall(call.card.tool, call.card.title),)
            if lack := shortage(error):  # The user must hear of it, even from a lane.
                self._context.session.tell(
                    Report(Notice("warning", f"A call to {call.card.tool} failed. {lack}"))
                )
            return failure(self._services.redact.value(explain(error)))

    def _run(self, call: Call) -> Work[Outcome | Landing]:
        token = self._context.token
        token.raise_if_cancelled()
        if call.problem or call.tool is None:
            raise (DeniedError if call.is_denied else ToolError)(call.problem)
        tool = call.tool
        if call.hooks:
            call = _screened(call, tool, call.hooks.before(call.card, call.arguments, token))
        result = yield from self._perform(call, tool.prepare(call.arguments, token), announce=True)
        outcome = (yield from self._delegate(call, result)) if isinstance(result, Handoff) else result
        return outcome if isinstance(outcome, Landing) else self._conclude(call, outcome)

    def _land(self, call: Call, landing: Landing) -> Work[Outcome]:
        """The second half of a ``task`` call, whose card has been in progress since its lane began."""

        def trace_check(check: CheckResult, seconds: float) -> None:
            facts = {
                "command": check.command,
                "status": check.status,
                "duration_ms": round(seconds * 1000, 3),
            }
            self._services.trace("check", None, call_id=call.card.id, **facts)

        def apply() -> Work[Outcome]:
            self._context.token.raise_if_cancelled()
            edit = replace(call, card=labelled(call.card, landing.label), access=Access.EDIT)
            outcome = yield from self._perform(edit, landing.prepare(trace_check), announce=False)
            assert isinstance(outcome, Outcome)
            return outcome

        return self._conclude(call, landing.conclude((yield from self._contain(call, apply()))))

    def _perform(self, call: Call, action: Action, *, announce: bool) -> Work[Outcome | Handoff]:
        try:
            yield from self._authorize(call, action.intent)
            yield from self._record_start(call, self._begin_snapshot(call, action.intent))
            self._started = self._services.actors.now()
            if announce:
                self._context.report(CallStarted(call.card.id))
            if action.progress:
                show = functools.partial(self._show_progress, call.card.id)
                action.progress.open(show, self._services.actors.later)
            result = action.run()
            self._note_written()
            return result
        finally:
            if action.progress:
                action.progress.close()
            if call.access.mutates:
                self._context.root.tell(Release(call.card.id))

    def _show_progress(self, call_id: str, text: str) -> None:
        """On the timer's thread. After a cancel the call may be abandoned, and its card closed."""
        if self._services.unpaused.is_set() and not self._context.token.cancelled:
            self._context.report(CallProgress(call_id, storable(text[-MAX_CHARACTERS:])))

    def _authorize(self, call: Call, intent: Intent) -> Work[None]:
        """A read that the policy allows needs no message to the root. All else passes the gate there."""
        context, card = self._context, call.card
        check = PermissionCheck(card.id, card.tool, call.access, intent, context.scope, call.advice)
        verdict = self._services.permissions.policy.judge(check)
        if isinstance(verdict, AskUser) or not (verdict.refusal or call.access is Access.READ):
            ask = verdict if isinstance(verdict, AskUser) else None
            shown = announcement(card, call.arguments)
            whole = intent.whole_diffs() if ask else ()
            whole = () if whole == intent.diffs else whole
            context.root.tell(Authorize(self._me, context.token, context.lane, shown, check, ask, whole))
            decided: Decided = yield
            verdict = decided.verdict
        context.token.raise_if_cancelled()
        if verdict.refusal:
            raise DeniedError(verdict.refusal)
        if verdict.remember:
            self._services.permissions.remember(verdict.remember)

    def _begin_snapshot(self, call: Call, intent: Intent) -> CallBegan:
        context, snapshots = self._context, self._services.snapshots
        mutates = call.access.mutates and context.scope is Scope.FULL
        self._note_written = lambda: None
        if not (mutates and snapshots):
            return CallBegan(call.card.id, mutates)
        self._note_written = self._snapshot.enter_context(
            snapshots.around(
                call.card.id,
                call.access,
                intent,
                context.token,
                lambda notice: context.root.tell(Report(notice)),
            )
        )
        return CallBegan(call.card.id, mutates, watched=True)

    def _record_start(self, call: Call, record: CallBegan) -> Work[None]:
        journal, lane, began = self._services.journal, self._context.lane, [record]
        if call.access is Access.READ:  # It changes nothing, so it need not wait for its record.
            journal.write(lane, began)
            return
        journal.write(lane, began, lambda error: self._me.tell(Saved(error)))
        saved: Saved = yield
        if saved.error:
            raise ToolError(f"This call was not run, because it could not be recorded. {saved.error}")
        self._context.token.raise_if_cancelled()

    def _delegate(self, call: Call, delegation: Handoff) -> Work[Outcome | Landing]:
        if isinstance(delegation, Attempts):
            return (yield from self._race(call, delegation))
        assert isinstance(delegation, Delegation)
        self._context.session.tell(StartLane(self._me, call.card, delegation))
        ended: LaneEnded = yield
        self._denied = ended.result.denied
        return delegation.finish(ended.outcome)

    def _race(self, call: Call, attempts: Attempts) -> Work[Outcome | Landing]:
        """Whatever goes wrong with one attempt, the call lasts until every lane that it started has ended."""
        context, services = self._context, self._services
        race = Race(attempts.count, min(call.lanes, services.max_parallel))
        orders: dict[str, StartLane] = {}
        results: dict[int, Outcome | Landing] = {}
        denied: dict[int, tuple[DeniedCall, ...]] = {}

        def settle(number: int, result: Outcome | Landing) -> None:
            results[number] = result
            beaten = race.record(number, passed=isinstance(result, Landing) or not result.failed)
            for lane, order in orders.items():
                if order.attempt in beaten:
                    context.root.tell(Cancel(lane))

        while True:
            while not context.token.cancelled and (number := race.take()):
                if isinstance(begun := _caught(functools.partial(attempts.begin, number)), Outcome):
                    settle(number, begun)
                else:
                    order = StartLane(self._me, call.card, begun, number)
                    orders[order.lane(services.session_id)] = order
                    context.session.tell(order)
            if not race.running:
                break
            ended: LaneEnded = yield
            order = orders.pop(ended.lane)
            assert order.attempt is not None
            denied[order.attempt] = ended.result.denied
            settle(order.attempt, _caught(functools.partial(order.delegation.finish, ended.outcome)))
        counted = sorted(number for number in denied if number <= (race.winner or attempts.count))
        self._denied = tuple(each for number in counted for each in denied[number])
        services.trace("attempts", None, call_id=call.card.id, winner=race.winner)
        return attempts.conclude(results, race.winner)

    def _conclude(self, call: Call, outcome: Outcome) -> Outcome:
        if call.hooks:
            outcome = call.hooks.after(call.card, call.arguments, outcome, self._context.token)
        return settled(self._services.redact.value(outcome))


def _screened(call: Call, tool: Tool, screened: Screened) -> Call:
    """With new arguments comes a new label, since a question must show what would run."""
    if screened.arguments is not call.arguments:
        if tool.access(screened.arguments) is not call.access:  # Its place in the step is already fixed.
            raise ToolError("A hook changed what this call can do, so it was not run.")
        card = labelled(call.card, tool.label(screened.arguments))
        call = replace(call, card=card, arguments=screened.arguments)
    return call if screened.advice is call.advice else replace(call, advice=screened.advice)


def _caught(work: Callable[[], T]) -> T | Outcome:
    try:
        return work()
    except BaseException as error:
        return failure(explain(error))
