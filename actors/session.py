"""The root session: owns the transcript, the gate and the cancel token, and is the only actor that emits."""

from __future__ import annotations

import functools
import logging
from collections import deque
from collections.abc import Callable

import msgspec

from actors import events
from actors import messages as m
from actors.cancel import CancelSource
from actors.compaction import Compaction
from actors.errors import AnvilError, BusyError, ClosedError, explain
from actors.gate import Gate, Mode, Question, Verdict
from actors.loop import AgentLoop
from actors.ports import Address, Behavior, Briefer, Services, Tally
from actors.records import UserMessage, Value
from actors.roster import Roster
from actors.run import Run
from actors.transcript import Transcript
from actors.worker import Seat

logger = logging.getLogger("anvil")


class RootSession(Behavior):
    def __init__(
        self,
        me: Address,
        services: Services,
        brief: Briefer,
        transcript: Transcript,
        mode: Mode,
        sink: Callable[[events.Event], object] | None = None,
    ) -> None:
        self._me = me
        self._services = services
        self._brief = brief
        self._transcript = transcript
        self._sink = sink
        self._compaction = Compaction()
        self._gate = Gate(mode, services.approvals)
        self._roster = Roster(me, services, self._emit)
        self._asking: dict[str, m.Authorize] = {}
        # The first is running. Any other came after a cancel, and waits for the one before it to end.
        self._prompts: deque[tuple[m.Submit, Run]] = deque()
        self._closing = False

    def receive(self, message: object) -> AnvilError | None:
        match message:
            case m.Submit():
                return self._submit(message)
            case m.Prompt():
                if refusal := self._submit(m.Submit(message)):
                    self._deliver(
                        self._sink, events.PromptRefused(str(refusal), session_id=self._services.session_id)
                    )
            case m.Cancel(lane=None):
                self._cancel()
            case m.Cancel(lane=lane):
                if member := self._roster.get(lane):
                    member.session.tell(m.StopLane())
            case m.Retract(submission=submission):
                for candidate, run in self._prompts:
                    if candidate is submission:
                        run.stop()
            case m.Close():
                self._closing = True
                self._cancel()
                if not self._prompts:
                    self._me.stop()
            case m.SetMode(mode=mode):
                self._gate.mode = mode
            case m.Authorize():
                self._authorize(message)
            case m.Answer(request_id=request_id, option=option):
                self._settle(request_id, option)
            case m.Release(call_id=call_id):
                self._gate.release(call_id)
            case Value():
                if self._prompts:
                    self._receive_for(self._prompts[0][1], message)
            case _:
                logger.warning("A session takes anvil.Prompt, Cancel and Answer, not %.80r.", message)
        return None

    def crashed(self, cause: str) -> None:
        if self._prompts:
            self._prompts[0][1].stop(cause)

    def stopped(self) -> None:
        """With prompts left, the host stopped this actor by force. Nobody may wait on them for ever."""
        self._cancel()
        while self._prompts:
            self._emit(events.PromptFinished(events.Result("", "cancelled")))
            self._prompts.popleft()

    def _receive_for(self, run: Run, message: object) -> None:
        match message:
            case m.StartLane():
                self._roster.start(message, run.token)
            case m.LaneReported(lane=lane, event=event):
                self._emit(event, lane)
            case m.LaneEnded(result=result):
                run.loop.usage += result.usage
                self._roster.end(message)
            case _:
                run.receive(message)

    # Prompts

    def _submit(self, submission: m.Submit) -> AnvilError | None:
        if self._closing:
            return ClosedError("The session is closed.")
        if self._prompts and not self._prompts[-1][1].token.cancelled:
            return BusyError("A prompt is already running in this session. Wait for it, or cancel it.")
        source = CancelSource()
        loop = AgentLoop(self._transcript, self._compaction, source.token, "call-")
        seat = Seat(self._me, self._me, source.token)
        self._prompts.append(
            (submission, Run(self._services, seat, source, loop, self._emit, self._finished))
        )
        if len(self._prompts) == 1:
            self._start()
        return None

    def _start(self) -> None:
        (submission, run), transcript = self._prompts[0], self._transcript
        prompt, tally = submission.prompt, Tally(transcript.usage, transcript.tokens())
        self._services.trace("prompt_start", None)
        run.start(
            run.loop.prompt(UserMessage(m.parts_of(prompt)), lambda: self._brief(prompt, tally, run.token))
        )

    def _cancel(self) -> None:
        for _, run in self._prompts:
            run.stop()

    def _finished(self, result: events.Result) -> None:
        self._services.trace(
            "prompt_end", None, stop=result.stop_reason, usage=result.usage, error=result.error
        )
        self._emit(events.PromptFinished(result))
        self._prompts.popleft()
        if self._prompts:
            self._start()
        elif self._closing:
            self._me.stop()

    # The gate

    def _authorize(self, request: m.Authorize) -> None:
        decision = Verdict("Cancelled.") if request.token.cancelled else self._gate.judge(request.petition)
        if isinstance(decision, Question):
            self._ask_user(decision, request)
        else:
            request.worker.tell(m.Decided(decision))

    def _ask_user(self, question: Question, request: m.Authorize) -> None:
        self._asking[question.id] = request
        request.token.on_cancel(functools.partial(self._me.tell, m.Answer(question.id, "reject")))
        if member := self._roster.get(request.lane):
            member.deadline.pause()
        options: dict[events.Option, str] = {
            "allow": "Allow",
            "allow_always": f"Always allow {question.always}",
            "reject": "Reject",
        }
        diffs, agent = request.petition.intent.diffs, member.agent if member else None
        self._emit(events.PermissionRequested(question.id, request.call, options, diffs, agent), request.lane)

    def _settle(self, request_id: str, option: str) -> None:
        if verdict := self._gate.answer(request_id, option):
            request = self._asking.pop(request_id)
            request.worker.tell(m.Decided(verdict))
            if member := self._roster.get(request.lane):
                member.deadline.resume()

    # Events

    def _emit(self, event: events.Event, lane: str | None = None) -> None:
        event = msgspec.structs.replace(event, session_id=self._services.session_id, lane=lane)
        self._deliver(self._sink, event)
        self._deliver(self._prompts[0][0].listener, event)

    def _deliver(self, listener: Callable[[events.Event], object] | None, event: events.Event) -> None:
        try:
            if listener:
                listener(event)
        except BaseException as error:
            logger.warning("An event could not be delivered: %s", explain(error))
