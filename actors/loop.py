"""The agent loop: one prompt, or one lane, from its first request to its end.

It is a state machine written as a generator: effects come out, answers go in, and it does no I/O. Only one
effect is ever outstanding, and a cancel merely makes that one answer early. So there is a single path out,
through ``_end``, whatever the cause.

A record is saved before its events are shown and before anything is built on it. What the user has seen
finish therefore survives a kill.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

import msgspec

from actors import events, hints
from actors.cancel import CancelToken
from actors.compaction import Compaction, Cut, summary_requests
from actors.effects import Ask, Broken, Dispatch, Flow, Offload, Purpose, Save
from actors.errors import AnvilError, CancelledError, explain
from actors.messages import ErrandDone
from actors.model import Model, ModelFailure, ModelRequest
from actors.ports import Briefing, CompactNow, DirectAnswer, OutputCheck
from actors.records import (
    CallEnded,
    ImagesDropped,
    PromptEnded,
    Record,
    Replied,
    Reply,
    StopReason,
    Summarized,
    Usage,
    UserMessage,
)
from actors.replay import events_of
from actors.results import storable
from actors.step import Call, plan_step
from actors.transcript import Transcript

T = TypeVar("T")

OVERFLOW_ATTEMPTS = 8

_WHY_NOT_RUN = {
    "cancelled": "the prompt was cancelled",
    "max_tokens": "the reply was cut off at the model's output limit. Make smaller calls",
    "max_turn_requests": "the turn limit was reached",
    "refusal": "the model refused to go on",
}


class ModelError(AnvilError):
    def __init__(self, failure: ModelFailure) -> None:
        super().__init__(failure.message)
        self.kind = failure.kind


class AgentLoop:
    def __init__(
        self, transcript: Transcript, compaction: Compaction, token: CancelToken, card_prefix: str
    ) -> None:
        self.usage = Usage()
        self.said: list[str] = []  # Each message, even one that was cut short.
        self.failure: str | None = None  # Set before signalling the token, it makes the cancel an error.
        self._transcript = transcript
        self._compaction = compaction
        self._token = token
        self._card_prefix = card_prefix
        self._delegated: dict[str, events.LaneReport] = {}
        self._output: events.StructuredOutput | None = None
        self._deferred: list[Record] = []  # Saved with the next, which spares a cancel one commit.
        self._overhead = 0
        self._uncounted = 0  # An estimate of the tokens of turns for which the provider gave no usage.

    def prompt(
        self, message: UserMessage, brief: Callable[[], Briefing | DirectAnswer | CompactNow]
    ) -> Flow[events.Result]:
        return self._end(self._prompt(message, brief))

    def lane(self, briefing: Briefing) -> Flow[events.Result]:
        return self._end(self._converse(briefing, is_lane=True))

    def _end(self, work: Flow[StopReason]) -> Flow[events.Result]:
        """Every prompt ends here, and every call has a result when it does."""
        error = None
        try:
            stop = yield from work
        except CancelledError:
            stop, error = ("error", self.failure) if self.failure else ("cancelled", None)
        except Exception as raised:
            stop, error = "error", storable(explain(raised))
        repairs = self._transcript.repair(_WHY_NOT_RUN.get(stop, "the prompt failed"))
        ending = PromptEnded(stop, self.usage, error)
        self._transcript.add(ending)
        unsaved = yield self._save(*repairs, ending)
        for record in repairs:
            yield from events_of(record)
        if unsaved and stop not in ("error", "cancelled"):
            stop, error = "error", unsaved
        said = self.said if stop == "end_turn" else [text for text in self.said if text]
        lanes = tuple(self._delegated.values())
        return events.Result(said[-1] if said else "", stop, self.usage, lanes, self._output, error)

    def _prompt(
        self, message: UserMessage, brief: Callable[[], Briefing | DirectAnswer | CompactNow]
    ) -> Flow[StopReason]:
        try:
            plan = yield from self._offload(brief)
        except CancelledError:
            yield from self._record(message)  # The user sees it in the thread, so the model should too.
            raise
        if isinstance(plan, Briefing):
            return (yield from self._converse(plan, is_lane=False))
        answer = plan.text if isinstance(plan, DirectAnswer) else (yield from self._compact_now(plan))
        self.said.append(answer)
        yield events.TextDelta(answer)
        return "end_turn"

    def _converse(self, briefing: Briefing, *, is_lane: bool) -> Flow[StopReason]:
        self._overhead = len(briefing.system) + len(msgspec.json.encode(briefing.specs))
        yield from self._record(briefing.message)
        turn = 0
        while True:
            turn += 1
            last = turn == briefing.max_turns
            if last and is_lane:
                yield from self._record(hints.last_turn())
            reply = yield from self._request(briefing, "turn")
            calls = yield from self._take(reply, briefing)
            if reply.stop != "end_turn":
                return reply.stop
            if not calls:
                if briefing.output:
                    yield from self._validate(reply.text, briefing, briefing.output)
                return "end_turn"
            if last and is_lane:
                return "max_turn_requests"
            spent = self.usage.input_tokens + self.usage.output_tokens + self._uncounted
            if 0 < briefing.token_budget <= spent:
                raise AnvilError(
                    f"It used {spent:,} tokens of its token budget of {briefing.token_budget:,}."
                )
            yield from self._step(calls)
            if last:
                return "max_turn_requests"

    def _take(self, reply: Reply, briefing: Briefing) -> Flow[list[Call]]:
        """Make a reply part of the conversation."""
        card_ids = (f"{self._card_prefix}{number}" for number in itertools.count(self._transcript.cards + 1))
        replied, calls = plan_step(reply, briefing, self._transcript.call_ids, card_ids)
        self.said.append(reply.text)
        for call in calls:
            if call.delegator:
                agent = call.delegator.agent(call.arguments)
                self._delegated[call.card.id] = events.LaneReport(agent, "failed", "It did not finish.")
        yield from self._record(replied)
        if not (used := reply.usage.input_tokens + reply.usage.output_tokens):
            used = self._transcript.tokens(self._overhead)
            self._uncounted += used
        yield events.UsageUpdated(used, self._compaction.window(briefing.model))
        return calls

    def _step(self, calls: list[Call]) -> Flow[None]:
        self._token.raise_if_cancelled()
        outcomes = yield Dispatch(calls)
        for call, outcome in zip(calls, outcomes, strict=True):
            if outcome is None:
                continue
            self._transcript.add(CallEnded(call.card.id, outcome))  # The dispatcher has saved and shown it.
            if report := self._delegated.get(call.card.id):
                error = outcome.text.removeprefix("Error: ") if outcome.failed else None
                self._delegated[call.card.id] = events.LaneReport(
                    report.agent, "failed" if outcome.failed else "completed", error
                )
        self._token.raise_if_cancelled()
        if hint := hints.repetition(self._transcript.entries):
            yield from self._record(hint)

    def _validate(self, answer: str, briefing: Briefing, output: OutputCheck) -> Flow[None]:
        verdict = yield from self._offload(lambda: output.check(answer, self._token))
        if verdict.status != "success":
            yield from self._record(hints.correction(verdict.errors))
            reply = yield from self._request(briefing, "correction")
            if reply.calls:  # It was told to make none.
                reply = Reply(reply.text, usage=reply.usage)
            yield from self._take(reply, briefing)
            verdict = yield from self._offload(lambda: output.check(reply.text, self._token))
        self._output = verdict

    def _request(self, briefing: Briefing, purpose: Purpose) -> Flow[Reply]:
        """Get the next reply, making room for it first and again if the provider says there is none."""
        model, transcript = briefing.model, self._transcript
        yield from self._make_room(model)
        schema = briefing.output.schema if briefing.output and purpose == "correction" else None
        overflows = 0
        while True:
            entries = tuple(transcript.entries)
            request = ModelRequest(briefing.system, entries, briefing.specs, purpose == "turn", schema)
            try:
                reply = yield from self._ask(model, request, purpose)
            except ModelError as error:
                if error.kind == "rejected" and schema:
                    schema = None  # Providers take only some schemas. The answer is checked here anyway.
                    continue
                if error.kind == "overflow" and (yield from self._shrink(model, overflows)):
                    overflows += 1
                    continue
                if self._images_may_be_the_cause(error, model):
                    yield from self._record(ImagesDropped())  # Or every later prompt would fail too.
                    yield events.Notice("warning", "The images of this session will not be sent again.")
                if error.kind == "rejected":
                    transcript.images_taken_by = None  # If the next is rejected too, they are suspect again.
                raise
            transcript.images_taken_by = model.name
            return reply

    def _images_may_be_the_cause(self, error: ModelError, model: Model) -> bool:
        if error.kind == "other" or not self._transcript.has_images:
            return False
        were_taken = self._transcript.images_taken_by == model.name
        return error.kind == "overflow" or not were_taken or "image" in str(error).lower()

    def _make_room(self, model: Model) -> Flow[None]:
        if cut := self._compaction.summary_due(self._transcript, model, self._overhead):
            try:
                yield from self._summarize(model, cut, even_if_cut=self._compaction.cuts_summaries)
            except ModelError as error:  # The window is not yet full, so the request may still succeed.
                yield events.Notice("warning", f"The history could not be summarized: {error}")
        if shortening := self._compaction.shortening_due(self._transcript, model, self._overhead):
            yield from self._record(shortening)

    def _shrink(self, model: Model, earlier_overflows: int) -> Flow[bool]:
        """Returns whether the history is now smaller."""
        if earlier_overflows == OVERFLOW_ATTEMPTS:
            return False
        if not earlier_overflows:
            self._compaction.note_overflow(self._transcript, model, self._overhead)
        remedy = self._compaction.after_overflow(self._transcript, model, self._overhead)
        if isinstance(remedy, Cut):
            yield from self._summarize(model, remedy, even_if_cut=True)
        elif remedy:
            yield from self._record(remedy)
        return remedy is not None

    def _compact_now(self, order: CompactNow) -> Flow[str]:
        before = self._transcript.size
        cut = self._compaction.on_demand(self._transcript, order.model)
        if cut is None:
            return "There is nothing to compact."
        yield from self._summarize(order.model, cut, order.focus, keep_request=False)
        return f"Compacted the history from {before:,} to {self._transcript.size:,} bytes."

    def _summarize(
        self, model: Model, cut: Cut, focus: str = "", *, keep_request: bool = True, even_if_cut: bool = False
    ) -> Flow[None]:
        yield events.Notice("info", "Summarizing older history, to make room in the context window.")
        reply = yield from self._first_that_fits(model, summary_requests(cut, focus))
        if not reply.text.strip():
            raise ModelError(ModelFailure("The model wrote an empty summary."))
        if reply.stop == "refusal":
            raise ModelError(ModelFailure("The model refused to write a summary."))
        if reply.stop == "max_tokens":
            cut_off = "The summary was cut off at the model's limit of output tokens."
            self._compaction.cuts_summaries = True
            if not even_if_cut:
                raise ModelError(ModelFailure(cut_off))
            yield events.Notice("warning", cut_off)
        yield from self._record(Summarized(reply.text, cut.keep, keep_request))

    def _first_that_fits(self, model: Model, requests: Iterator[ModelRequest]) -> Flow[Reply]:
        request = next(requests)
        while True:
            try:
                return (yield from self._ask(model, request, "summary"))
            except ModelError as error:
                if error.kind != "overflow" or (shorter := next(requests, None)) is None:
                    raise
                request = shorter

    def _ask(self, model: Model, request: ModelRequest, purpose: Purpose) -> Flow[Reply]:
        self._token.raise_if_cancelled()
        answer: Reply | Broken = yield Ask(model, request, purpose)
        if isinstance(answer, Reply):
            self.usage += answer.usage
            return answer
        if answer.partial.text and purpose != "summary":
            self.said.append(answer.partial.text)
            self._transcript.add(partial := Replied(answer.partial))
            self._deferred.append(partial)
        if answer.failure:
            raise ModelError(answer.failure)
        raise CancelledError

    def _offload(self, work: Callable[[], T]) -> Flow[T]:
        self._token.raise_if_cancelled()
        done: ErrandDone | None = yield Offload(work)
        if done is None or self._token.cancelled:
            raise CancelledError
        if done.error is not None:
            raise AnvilError(done.error)
        return cast(T, done.value)

    def _record(self, record: Record) -> Flow[None]:
        self._transcript.add(record)
        unsaved = yield self._save(record)
        yield from events_of(record)
        if unsaved:
            raise AnvilError(unsaved)

    def _save(self, *records: Record) -> Save:
        deferred, self._deferred = self._deferred, []
        return Save([*deferred, *records])
