"""The steps that every call takes on its worker: policy, ask, record, and the containing of its failures.

Each is a generator that yields whenever it needs the worker's next message, such as the gate's verdict.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any, TypeVar

from anvil.actors.context import CallContext
from anvil.actors.messages import Authorize, Decided, Report, Saved
from anvil.actors.system import Address
from anvil.core.errors import CancelledError, DeniedError, ToolError, explain, shortage
from anvil.core.events import Notice
from anvil.core.records import Record
from anvil.core.results import failure, interrupted, not_run
from anvil.core.tool import Access, Intent
from anvil.core.values import DeniedCall, Outcome
from anvil.engine.history import events_of
from anvil.engine.step import Call, announcement
from anvil.permissions.policy import AskUser, PermissionCheck

T = TypeVar("T")
Work = Generator[None, Any, T]


class CallPath:
    """One call in the hands of the worker ``me``."""

    def __init__(self, me: Address, context: CallContext, call: Call) -> None:
        self.me, self.services, self.context, self.call = me, context.services, context, call
        self.started: float | None = None
        self.denied: tuple[DeniedCall, ...] = ()  # The call itself, or those of its lane.

    def contain(self, work: Work[T]) -> Work[T | Outcome]:
        """Turn whatever a tool raises, even ``SystemExit``, into a failure of its call and nothing else."""
        card = self.call.card
        try:
            return (yield from work)
        except BaseException as error:
            if isinstance(error, CancelledError) and self.context.token.cancelled:
                return (not_run if self.started is None else interrupted)("it was cancelled")
            if isinstance(error, DeniedError):
                self.denied += (DeniedCall(card.tool, card.title),)
            if lack := shortage(error):  # The user must hear of it, even from a lane.
                self.context.session.tell(Report(Notice("warning", f"A call to {card.tool} failed. {lack}")))
            return failure(self.services.redact(explain(error)))

    def authorize(self, call: Call, intent: Intent) -> Work[None]:
        """Pass the policy and the gate. A read that the policy allows needs no message to the root."""
        context, card = self.context, call.card
        check = PermissionCheck(card.id, card.tool, call.access, intent, context.scope, call.advice)
        verdict = self.services.permissions.policy.judge(check)
        if isinstance(verdict, AskUser) or not (verdict.refusal or call.access is Access.READ):
            ask = verdict if isinstance(verdict, AskUser) else None
            shown = announcement(card, call.arguments)
            whole = intent.whole_diffs() if ask else ()
            whole = () if whole == intent.diffs else whole
            context.root.tell(Authorize(self.me, context.token, context.lane, shown, check, ask, whole))
            decided: Decided = yield
            verdict = decided.verdict
        context.token.raise_if_cancelled()
        if verdict.refusal:
            raise DeniedError(verdict.refusal)
        if verdict.remember:
            self.services.permissions.remember(verdict.remember)

    def record_first(self, record: Record) -> Work[None]:
        """Store a record, and go on only once it would survive a kill."""
        self.services.journal.write(self.context.lane, [record], lambda error: self.me.tell(Saved(error)))
        # A cancel ends the wait, or a slow disk would keep the gate shut for a call that will never run.
        unsubscribe = self.context.token.on_cancel(lambda: self.me.tell(Saved(None)))
        try:
            saved: Saved = yield
        finally:
            unsubscribe()
        if saved.error:
            raise ToolError(f"This call was not run, because it could not be recorded. {saved.error}")
        self.context.token.raise_if_cancelled()

    def record(self, record: Record) -> None:
        """Store a record without waiting, and show its events."""
        self.services.journal.write(self.context.lane, [record])
        for event in events_of(record):
            self.context.report(event)
