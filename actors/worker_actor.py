"""A worker takes one call at a time to its result. Only workers and blocking jobs may block.

Every call takes the same path, reads and ``task`` included. Its arguments were mended when its step was built
(``engine/step.py``), and the rest is here: hooks, prepare, policy, ask, record, run, hooks. A ``task`` call
goes on in ``task_call.py``.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from msgspec.structs import replace

from anvil.actors.call_path import CallPath, Work
from anvil.actors.context import CallContext
from anvil.actors.messages import CallReturned, LandChange, LaneRun, Release, Report, RunCall
from anvil.actors.system import Address, Behavior
from anvil.actors.task_call import TaskCall
from anvil.core.errors import DeniedError, ToolError
from anvil.core.events import CallProgress, CallStarted
from anvil.core.records import CallBegan
from anvil.core.results import settled, storable
from anvil.core.tool import MAX_CHARACTERS, Access, Handoff, Intent, Tool
from anvil.core.values import Outcome
from anvil.engine.delegation import Attempts, Delegation
from anvil.engine.mending import ignored_note
from anvil.engine.prompt_config import Screened
from anvil.engine.step import Call, labelled
from anvil.permissions.policy import Scope


class Worker(Behavior):
    """Runs the calls that its dispatcher sends, and answers each with ``CallReturned``."""

    def __init__(self, me: Address, dispatcher: Address, context: CallContext) -> None:
        self._me, self._dispatcher, self._context, self._services = me, dispatcher, context, context.services
        self._work: Work[None] | None = None
        self._snapshot = contextlib.ExitStack()  # It ends after the hooks, which may reformat a file.

    def receive(self, message: object) -> None:
        if isinstance(message, RunCall | LandChange):
            self._work, message = self._serve(message), None
        assert self._work is not None
        try:
            self._work.send(message)
        except StopIteration:
            return

    def stopped(self) -> None:
        """Release the gate, which a call that was abandoned while it waited for a message may still hold."""
        if self._work:
            self._work.close()

    def _serve(self, order: RunCall | LandChange) -> Work[None]:
        path, call = CallPath(self._me, self._context, order.call), order.call
        with self._snapshot:
            outcome = yield from path.contain(self._run(path, order))
        if isinstance(outcome, Outcome):
            if call.ignored and call.tool and not (outcome.failed and path.denied):
                note = self._services.redact(ignored_note(call.tool, call.ignored))
                outcome = settled(replace(outcome, text=f"{outcome.text}\n{note}"))
            outcome = replace(outcome, denied=path.denied) if path.denied else outcome
        self._dispatcher.tell(CallReturned(order.index, outcome, path.started))

    def _run(self, path: CallPath, order: RunCall | LandChange) -> Work[Outcome | LaneRun]:
        result: Outcome | Handoff | LaneRun
        if isinstance(order, LandChange):
            result = yield from TaskCall(path, self._dispatcher).settle(order.lane, order.behind)
        elif isinstance(result := (yield from self._perform(path)), Handoff):
            assert isinstance(result, Delegation | Attempts)
            result = yield from TaskCall(path, self._dispatcher).start(result)
        if isinstance(result, LaneRun):
            return result
        if hooks := path.call.hooks:
            result = hooks.after(path.call.card, path.call.arguments, result, self._context.token)
        return settled(self._services.redact.value(result))

    def _perform(self, path: CallPath) -> Work[Outcome | Handoff]:
        call, context = path.call, self._context
        context.token.raise_if_cancelled()
        if call.problem or (tool := call.tool) is None:
            raise (DeniedError if call.is_denied else ToolError)(call.problem)
        if call.hooks:
            screened = call.hooks.before(call.card, call.arguments, context.token)
            path.call = call = _screened(call, tool, screened)
        action = tool.prepare(call.arguments, context.token)
        try:
            yield from path.authorize(call, action.intent)
            mutates = call.access.mutates and context.scope is Scope.FULL
            note_written = self._watch(call, action.intent) if mutates else None
            began = CallBegan(call.card.id, mutates, watched=note_written is not None)
            if call.access is Access.READ:  # It changes nothing, so it need not wait for its record.
                self._services.journal.write(context.lane, [began])
            else:
                yield from path.record_first(began)
            path.started = self._services.actors.now()
            context.report(CallStarted(call.card.id))
            if action.progress:
                show = functools.partial(self._show_progress, call.card.id)
                action.progress.open(show, self._services.actors.later)
            variables = self._services.caller.context.copy()
            variables.run(context.trace, call)
            result = variables.run(action.run)
            if note_written:
                note_written()
            return result
        finally:
            if action.progress:
                action.progress.close()
            if call.access.mutates:
                context.root.tell(Release(call.card.id))

    def _watch(self, call: Call, intent: Intent) -> Callable[[], None] | None:
        """Begin the snapshot of a call that can change the workspace, if undo is on."""
        context, snapshots = self._context, self._services.snapshots
        self._services.before_own_change()
        if snapshots is None:
            return None
        around = snapshots.around(
            call.card.id, call.access, intent, context.token, lambda notice: context.root.tell(Report(notice))
        )
        return self._snapshot.enter_context(around)

    def _show_progress(self, call_id: str, text: str) -> None:
        """Report a call's output, on the timer's thread. After a cancel its card may be closed already."""
        if self._services.unpaused.is_set() and not self._context.token.cancelled:
            self._context.report(CallProgress(call_id, storable(text[-MAX_CHARACTERS:])))


def _screened(call: Call, tool: Tool, screened: Screened) -> Call:
    """Apply what the hooks said. New arguments get a new label, since a question must show what would run."""
    if screened.arguments is not call.arguments:
        if tool.access(screened.arguments) is not call.access:  # Its place in the step is already fixed.
            raise ToolError("A hook changed what this call can do, so it was not run.")
        card = labelled(call.card, tool.label(screened.arguments))
        call = replace(call, card=card, arguments=screened.arguments)
    return call if screened.advice is call.advice else replace(call, advice=screened.advice)
