"""The root session: owns the transcript, the gate and the cancel token, and is the only actor that emits."""

from __future__ import annotations

import functools
import itertools
import logging
from collections import deque
from collections.abc import Callable
from contextvars import Context

from msgspec.structs import replace

from anvil.actors import messages as m
from anvil.actors.context import CallContext, SessionServices
from anvil.actors.lane_actor import RunningLanes
from anvil.actors.loop_driver import LoopDriver
from anvil.actors.system import Address, Behavior
from anvil.core import events
from anvil.core.cancel_token import CancelSource
from anvil.core.errors import AnvilError, BusyError, ClosedError, UsageError, explain
from anvil.core.prompt import Prompt, may_be_a_command, parts_of
from anvil.core.records import PermissionAnswered, Resumed
from anvil.core.tool import Access
from anvil.core.values import Value
from anvil.engine.compaction import Compaction
from anvil.engine.conversation import Conversation
from anvil.engine.history import History
from anvil.engine.prompt_config import PromptPreparer, SessionState
from anvil.engine.prompt_run import PromptRun
from anvil.engine.usage import UsageMeter
from anvil.permissions.gate import ALLOWING_ANSWERS, UNATTENDED, Gate, Question
from anvil.permissions.policy import Verdict

logger = logging.getLogger("anvil")

NOTHING_TO_RESUME = "The session has had no prompt, so there is none to resume."
NOTHING_TO_STEER = "No prompt is running that could take this message. Send it as a prompt."


class RootSession(Behavior):
    """The actor of a session. It runs one prompt at a time, and starts that prompt's lanes."""

    def __init__(
        self,
        me: Address,
        services: SessionServices,
        preparer: PromptPreparer,
        history: History,
        sink: Callable[[events.Event], object] | None = None,
    ) -> None:
        self._me, self._services, self._preparer = me, services, preparer
        self._history, self._sink = history, sink
        self._compaction = Compaction()
        self._gate = Gate(services.permissions)
        self._lanes = RunningLanes(self._emit)
        self._asking: dict[str, m.Authorize] = {}
        self._consulting: dict[str, m.Consult] = {}
        self._question_numbers = itertools.count(1)
        # The first is running. Any other came after a cancel, and waits for the one before it to end.
        self._prompts: deque[tuple[m.Submit, CancelSource]] = deque()
        self._driver: LoopDriver | None = None
        self._never_begun: Prompt | None = None  # The last prompt, if it ended before it was stored.
        self._closing = False

    def receive(self, message: object) -> AnvilError | None:
        match message:
            case m.Submit():
                return self._submit(message)
            case Prompt():
                if refusal := self._submit(m.Submit(message)):
                    refused = events.PromptRefused(str(refusal), session_id=self._services.session_id)
                    self._deliver(self._sink, refused)
            case m.Steer(text=text):
                if not (self._driver and self._driver.run.steer(text)):
                    return UsageError(NOTHING_TO_STEER)
            case m.Cancel(lane=None):
                self._cancel()
            case m.Cancel(lane=lane):
                if running := self._lanes.get(lane):
                    running.session.tell(m.StopLane())
            case m.Retract(submission=submission):
                for candidate, source in self._prompts:
                    if candidate is submission:
                        source.cancel()
            case m.Close():
                self._closing = True
                self._cancel()
                if not self._prompts:
                    self._me.stop()
            case m.Authorize():
                self._authorize(message)
            case m.Consult():
                self._consult(message)
            case m.Answer(request_id=request_id, option=option) if request_id in self._consulting:
                self._end_consulting(request_id, option in ALLOWING_ANSWERS)
            case m.Answer(request_id=request_id, option=option, reason=reason):
                self._settle(request_id, option, reason)
            case m.Release(call_id=call_id):
                self._gate.release(call_id)
            case Value():
                if self._driver:
                    self._receive_for(self._driver, message)
            case _:
                logger.warning("A session takes anvil.Prompt, Cancel and Answer, not %.80r.", message)
        return None

    def crashed(self, cause: str) -> None:
        if self._driver:
            self._driver.stop(cause)

    def stopped(self) -> None:
        """End the prompts that are left if the host stopped this actor by force, so that nobody waits on."""
        self._cancel()
        while self._prompts:
            self._emit(events.PromptFinished(events.Result("", "cancelled")))
            self._prompts.popleft()

    def _receive_for(self, driver: LoopDriver, message: object) -> None:
        match message:
            case m.StartLane():
                self._lanes.start(message, driver.context, driver.run.meter)
            case m.LaneReported(lane=lane, event=event):
                self._emit(event, lane)
            case m.LaneEnded():
                self._lanes.end(message)
            case _:
                driver.receive(message)

    # Prompts

    def _submit(self, submission: m.Submit) -> AnvilError | None:
        if self._closing:
            return ClosedError("The session is closed.")
        if self._prompts and not self._prompts[-1][1].token.cancelled:
            return BusyError("A prompt is already running in this session. Wait for it, or cancel it.")
        can_resume = self._prompts or self._never_begun or self._history.transcript.progress
        if submission.prompt is None and not can_resume:
            return UsageError(NOTHING_TO_RESUME)
        self._prompts.append((submission, CancelSource()))
        if len(self._prompts) == 1:
            self._start()
        return None

    def _start(self) -> None:
        (submission, source), transcript = self._prompts[0], self._history.transcript
        prompt, token, progress = submission.prompt or self._never_begun, source.token, transcript.progress
        usage, skills = self._history.meter.usage, tuple(transcript.skills.values())
        state = SessionState(usage, transcript.tokens(), skills, transcript.seen, transcript.environment)
        meter = UsageMeter(self._history.meter, progress.usage if progress and not prompt else None)
        run = PromptRun(Conversation(transcript, meter, token), self._compaction, "call-")
        context = CallContext(self._services, self._me, self._me, token)
        is_read = self._services.live_text and (submission.reads_text or self._sink is not None)
        self._driver = LoopDriver(context, source, run, self._emit, self._finished, not is_read)
        self._services.caller.context = submission.context or Context()
        context.trace(prompt or Resumed())
        if prompt:
            prepare = functools.partial(self._preparer.prepare, prompt, state, token)
            self._driver.start(run.prompt(prompt, prepare, self._services.screens_prompts))
        elif progress:
            self._driver.start(run.resume(lambda: self._preparer.resume(progress, state, token)))
        else:  # It waited behind a cancelled slash command.
            self._finished(events.Result("", "error", error=NOTHING_TO_RESUME))

    def _cancel(self) -> None:
        for _, source in self._prompts:
            source.cancel()

    def _finished(self, result: events.Result) -> None:
        for card_id in list(self._consulting):
            self._end_consulting(card_id, False)
        self._emit(events.PromptFinished(result))
        prompt = self._prompts.popleft()[0].prompt
        if self._driver and self._driver.run.has_begun:
            self._never_begun = None
        elif prompt and not may_be_a_command(parts_of(prompt)):
            self._never_begun = prompt
        self._driver, self._services.caller.context = None, Context()
        if self._prompts:
            self._start()
        elif self._closing:
            self._me.stop()

    # The gate

    def _authorize(self, request: m.Authorize) -> None:
        if request.check.access.mutates and self._services.before_change:
            self._services.before_change()
        cancelled = request.token.cancelled
        decision = Verdict("Cancelled.") if cancelled else self._gate.enter(request.check, request.ask)
        if isinstance(decision, Question):
            self._ask_user(decision, request)
        else:
            request.worker.tell(m.Decided(decision))

    def _ask_user(self, question: Question, request: m.Authorize) -> None:
        self._asking[question.id] = request
        request.token.on_cancel(functools.partial(self._me.tell, m.Answer(question.id, "reject")))
        if running := self._lanes.get(request.lane):
            running.deadline.pause()
        options: dict[events.Option, str] = {"allow": "Allow"}
        if question.always:
            options["allow_always"] = f"Always allow {question.always}"
        if question.exact:
            options["allow_exact"] = "Always allow exactly this command, in this folder"
        options["reject"] = "Reject"
        diffs, agent = request.check.intent.diffs, running.agent if running else None
        call, whole = request.call, request.whole_diffs
        self._emit(events.PermissionRequested(question.id, call, options, diffs, agent, whole), request.lane)

    def _settle(self, request_id: str, option: str, reason: str | None) -> None:
        if verdict := self._gate.answer(request_id, option, reason):
            request = self._asking.pop(request_id)
            if not request.token.cancelled:
                answer = option if option in ALLOWING_ANSWERS else "reject"
                answered = PermissionAnswered(request.check.call_id, answer)
                self._services.journal.write(request.lane, [answered])
            if option == UNATTENDED and request.check.access is Access.PROPOSAL and self._driver:
                self._driver.run.conclude(request.call.arguments["plan"])
            request.worker.tell(m.Decided(verdict))
            if running := self._lanes.get(request.lane):
                running.deadline.resume()

    def _consult(self, question: m.Consult) -> None:
        """Show the question on a card of its own, which is not stored."""
        if question.token.cancelled or not self._driver:
            question.then(False)
            return
        label, card_id = question.label, f"question-{next(self._question_numbers)}"
        self._consulting[card_id] = question
        question.token.on_cancel(functools.partial(self._me.tell, m.Answer(card_id, "reject")))
        card = events.CallQueued(card_id, "question", label.title, label.kind, label.locations, {})
        self._emit(card)
        self._emit(events.PermissionRequested(card_id, card, {"allow": "Allow", "reject": "Reject"}))

    def _end_consulting(self, card_id: str, is_allowed: bool) -> None:
        cause = None if is_allowed else "Not allowed."
        self._emit(events.CallFinished(card_id, not is_allowed, cause or "Allowed.", cause=cause))
        self._consulting.pop(card_id).then(is_allowed)

    # Events

    def _emit(self, event: events.Event, lane: str | None = None) -> None:
        if isinstance(event, events.UsageUpdated):
            event = replace(event, session_cost_usd=self._history.meter.usage.cost_usd)
        if not isinstance(event, events.TextDelta | events.ThoughtDelta | events.CallFinished):
            event = self._services.redact.value(event)  # Those have lost their secrets where they arose.
        event = replace(event, session_id=self._services.session_id, lane=lane)
        self._services.trace(lane, event)
        if lane and isinstance(event, events.CheckFinished) and not self._services.watch_lanes:
            return
        self._deliver(self._sink, event)
        self._deliver(self._prompts[0][0].listener, event)

    def _deliver(self, listener: Callable[[events.Event], object] | None, event: events.Event) -> None:
        try:
            if listener:
                listener(event)
        except BaseException as error:
            logger.warning("An event could not be delivered: %s", explain(error))
