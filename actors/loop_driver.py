"""Carries out the effects of one agent loop, for the session actor that holds it. It never waits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from anvil.actors.context import CallContext
from anvil.actors.dispatcher_actor import Dispatcher
from anvil.actors.messages import Crashed, Interrupted, ModelSpoke, Report, RunStep, Saved, StepFinished
from anvil.actors.system import Address, BlockingJob
from anvil.core import events, model
from anvil.core.cancel_token import CancelSource, CancelToken, Flag
from anvil.core.redaction import RedactedStream
from anvil.core.values import Entry, ModelReply, Usage
from anvil.engine.conversation import Ask, BlockingJobDone, Dispatch, Effect, Exchange, Flow, Offload, Save
from anvil.engine.prompt_run import PromptRun


class LoopDriver:
    """Steps a ``PromptRun``: turns each of its effects into messages, and their answers into its input."""

    def __init__(
        self,
        context: CallContext,
        source: CancelSource,
        run: PromptRun,
        emit: Callable[[events.Event], object],
        finished: Callable[[events.Result], object],
        holds_text: bool = False,
    ) -> None:
        self.run, self.context, self.token = run, context, context.token
        self._services, self._source, self._emit, self._finished = context.services, source, emit, finished
        self._holds_text = holds_text  # Until its request is over, so that a cut stream can be retried.
        self._flow: Flow[events.Result]
        self._waiting: Effect | None = None
        self._dispatcher: Address | None = None
        self._model: model.Model | None = None
        # After a cancel, a lane's connection is closed only once the user has had the answer.
        self._closed = Flag()
        self._teardown = self.token if context.lane is None else CancelToken(self._closed, self.token)
        self._asked_at = 0.0
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._streams: dict[type[events.TextDelta | events.ThoughtDelta], RedactedStream] = {}
        self._sent: tuple[Sequence[Entry], list[Entry]] = ((), [])  # The last request's, and as redacted.
        self._tries = [Usage()]  # What each try of the current request has used.

    def start(self, flow: Flow[events.Result]) -> None:
        session = self.context.session
        self._flow = flow
        self.token.on_cancel(lambda: session.tell(Interrupted()))
        self._resume(None)

    def stop(self, failure: str | None = None) -> None:
        """Cancel. With a ``failure``, the prompt then ends as an error."""
        if not self.token.cancelled:
            self.run.failure = failure
            self._source.cancel()

    def close(self) -> None:
        """Give up the model's connection, once the loop has finished."""
        if self.token.cancelled:
            self._closed.set()
        if self._model:
            self._model.release()
            self._model = None

    def receive(self, message: object) -> None:
        match message:
            case ModelSpoke(ticket=ticket, event=event) if ticket is self._waiting:
                self._hear(event)
            case Report(event=event):
                self._emit(event)
            case Saved(error=error):
                self._resume(error)
            case StepFinished(outcomes=outcomes):
                self._resume(outcomes)
            case BlockingJobDone(ticket=ticket) if ticket is self._waiting:
                self._resume(message)
            case Interrupted() if self.token.cancelled:
                self._stop_waiting()
            case Crashed(cause=cause):
                self.stop(cause)

    def _stop_waiting(self) -> None:
        """Answer the effect early after a cancel, unless it is a step or an undo, which may change things."""
        if isinstance(self._waiting, Ask):
            self._break_off(None)
        elif isinstance(self._waiting, Offload) and not self._waiting.mutates:
            self._resume(None)

    def _resume(self, answer: object) -> None:
        self._waiting = None
        try:
            effect = self._flow.send(answer)
            while True:
                try:
                    if not isinstance(effect, events.Event):
                        return self._perform(effect)
                    self._emit(self._services.redact.value(effect))
                except Exception as error:  # No thread could be started, say. The loop ends the prompt.
                    self._waiting = None
                    effect = self._flow.throw(error)
                else:
                    effect = self._flow.send(None)
        except StopIteration as end:
            self._finish(end.value)

    def _perform(self, effect: Effect) -> None:
        self._waiting = effect
        services, context, session = self._services, self.context, self.context.session
        match effect:
            case Save(records=records):
                services.journal.write(context.lane, records, lambda error: session.tell(Saved(error)))
            case Ask():
                self._ask(effect)
            case Dispatch(calls=calls):
                if self._dispatcher is None:
                    self._dispatcher = services.actors.spawn(lambda me: Dispatcher(me, context))
                self._dispatcher.tell(RunStep(calls))
            case Offload():
                BlockingJob(session).start(services.actors, effect)

    def _ask(self, ask: Ask) -> None:
        session, request = self.context.session, ask.request
        self._model, self._asked_at = ask.model, self._services.actors.now()
        self._text, self._thoughts, self._tries = [], [], [Usage()]
        self.context.trace(ask)
        shows_lanes = self._services.watch_lanes and self._services.lane_text
        if self._holds_text or (self.context.lane is not None and not shows_lanes):
            request = replace(request, shown=False)
        stream = model.Stream(
            lambda event: session.tell(ModelSpoke(ask, event)),
            self.token,
            self._services.unpaused,
            self._teardown,
        )
        ask.model.start(self._redacted(request), stream)

    def _redacted(self, request: model.ModelRequest) -> model.ModelRequest:
        """Take the secrets out of a request, at the one exit to a model. Each entry is looked at once."""
        redact, (before, clean) = self._services.redact.value, self._sent
        if request.entries[: len(before)] != before:
            before, clean = (), []
        clean = [*clean, *map(redact, request.entries[len(before) :])]
        self._sent = request.entries, clean
        system, tools = redact(request.system), redact(request.tools)
        return replace(request, system=system, entries=tuple(clean), tools=tools)

    def _show(self, kind: type[events.TextDelta | events.ThoughtDelta], piece: str) -> None:
        if kind not in self._streams:
            self._flush()
            self._streams[kind] = RedactedStream(self._services.redact)
        if text := self._streams[kind].feed(piece):
            self._emit(kind(text))

    def _flush(self) -> None:
        while self._streams:
            kind, stream = self._streams.popitem()
            if text := stream.flush():
                self._emit(kind(text))

    def _hear(self, event: model.ModelEvent) -> None:
        shown = isinstance(self._waiting, Ask) and self._waiting.request.shown
        match event:
            case model.TextArrived(text=text) if shown:
                self._text.append(text)
                if not self._holds_text:
                    self._show(events.TextDelta, text)
            case model.ThoughtArrived(text=text) if shown:
                self._thoughts.append(text)
                self._show(events.ThoughtDelta, text)
            case model.UsageSoFar(usage=usage):
                self._tries[-1] = usage
            case model.Retrying(delay=delay, cause=cause):
                self._text, self._thoughts, self._streams = [], [], {}
                self._tries.append(Usage())
                self.context.trace(event)
                self._emit(events.Notice("info", f"Trying again in {delay:.1f} s. {cause}"))
            case model.Remark(level=level, text=text):
                self._emit(events.Notice(level, text))
            case model.ModelFailure():
                self._break_off(None if self.token.cancelled else event)
            case ModelReply(usage=usage):
                self._tries[-1] = usage
                self._end_request(event, complete=True)

    def _break_off(self, failure: model.ModelFailure | None) -> None:
        partial = ModelReply("".join(self._text), "".join(self._thoughts))
        self._end_request(partial, complete=False, failure=failure)

    def _end_request(
        self, reply: ModelReply, complete: bool, failure: model.ModelFailure | None = None
    ) -> None:
        self._flush()
        if self._holds_text and self._text:
            self._emit(events.TextDelta(self._services.redact("".join(self._text))))
        waited = self.context.ms_since(self._asked_at)
        exchange = Exchange(reply, sum(self._tries, Usage()), waited, complete, failure)
        self.context.trace(exchange)
        self._resume(exchange)

    def _finish(self, result: events.Result) -> None:
        if self._dispatcher:
            self._dispatcher.stop()
        self._finished(result)
        if self.context.lane is None:
            self.close()
