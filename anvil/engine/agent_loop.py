"""The agent loop: one prompt, or one lane, from its first request to its end.

It is a state machine written as a generator: effects come out, answers go in, and it does no I/O. Only one
effect is ever outstanding, and a cancel merely makes that one answer early. So there is a single path out,
through ``_end``, whatever the cause.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import TypeVar, cast

import msgspec

from anvil.core import events
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import AnvilError, CancelledError, explain
from anvil.core.prompt import Prompt, may_be_a_command, parts_of, schema_of
from anvil.core.records import CalledFirst, CallEnded, PromptEnded, Record, Resumed
from anvil.core.results import not_run, storable
from anvil.core.tool import Tool
from anvil.core.values import (
    CheckResult,
    DeniedCall,
    ModelReply,
    Outcome,
    StopReason,
    StructuredOutput,
    Text,
    ToolCall,
    UserMessage,
)
from anvil.engine import hints
from anvil.engine.compaction import Compaction
from anvil.engine.cycles import Cycles
from anvil.engine.effects import BlockingJobDone, Dispatch, Flow, Offload, StopError
from anvil.engine.model_requests import ModelRequests
from anvil.engine.progress import PromptProgress
from anvil.engine.prompt_config import (
    CallFirst,
    CallHooks,
    CompactNow,
    DirectAnswer,
    OutputCheck,
    Prepared,
    PromptConfig,
    UndoNow,
    UndoResult,
)
from anvil.engine.recorder import Recorder
from anvil.engine.recovery import Recovery
from anvil.engine.replay import events_of
from anvil.engine.step import Call, build_step, reads_that_ask, single_call
from anvil.engine.transcript import Transcript
from anvil.engine.usage import UsageMeter

T = TypeVar("T")

_WHY_NOT_RUN = {
    "cancelled": "the prompt was cancelled",
    "max_tokens": "the reply was cut off at the model's output limit",
    "max_turn_requests": "the turn limit was reached",
    "refusal": "the model refused to go on",
}


class AgentLoop:
    """Runs one prompt or one lane: asks the model, has its calls run, and asks again until it is done."""

    def __init__(
        self,
        transcript: Transcript,
        compaction: Compaction,
        meter: UsageMeter,
        token: CancelToken,
        card_prefix: str,
    ) -> None:
        self.meter = meter
        self.failure: str | None = None  # Set before signalling the token, it makes the cancel an error.
        self._transcript = transcript
        self._token = token
        self._card_prefix = card_prefix
        self._recorder = Recorder(transcript)
        self._requests = ModelRequests(transcript, compaction, self._recorder, meter, token)
        self._recovery = Recovery()
        self._cycles = Cycles()
        # None until the prompt is part of the conversation, which a slash command never is.
        self._progress: PromptProgress | None = None
        self._direct_answer = ""
        self._denied_first: tuple[DeniedCall, ...] = ()  # Of a command file's own calls.
        self._output: StructuredOutput | None = None
        self._check: CheckResult | None = None
        self._uncounted = 0  # An estimate of the tokens of turns for which the provider gave no usage.
        self._steering: list[UserMessage] = []  # Taken, but not yet recorded.
        self._takes_steering = True

    def steer(self, text: str) -> bool:
        """Take a message for the next request. False if the prompt is past making one."""
        if taken := self._takes_steering and not self._token.cancelled:
            self._steering.append(UserMessage((Text(text),), steers=True))
        return taken

    def prompt(self, prompt: Prompt, prepare: Callable[[], Prepared]) -> Flow[events.Result]:
        return self._end(self._prompt(prompt, prepare))

    def lane(self, config: PromptConfig) -> Flow[events.Result]:
        return self._end(self._converse(config, is_lane=True))

    def resume(self, prepare: Callable[[], PromptConfig]) -> Flow[events.Result]:
        """Go on with the latest prompt or, if it had finished, give its result again."""
        progress = self._transcript.progress
        if progress and progress.ending and progress.is_finished:
            return progress.result(progress.ending)
        return (yield from self._end(self._resume(prepare)))

    def _end(self, work: Flow[StopReason]) -> Flow[events.Result]:
        """Every prompt ends here, and every call has a result when it does."""
        error = None
        try:
            stop = yield from work
        except CancelledError:
            stop, error = ("error", self.failure) if self.failure else ("cancelled", None)
        except StopError as stopped:
            stop, error = stopped.stop, storable(str(stopped))
        except Exception as raised:
            stop, error = "error", storable(explain(raised))
        repairs = self._transcript.repair(_WHY_NOT_RUN.get(stop, "the prompt failed"))
        ending = PromptEnded(stop, self.meter.usage, error, self._output, check=self._check)
        self._takes_steering = False
        for message in self._steering:  # No request came after them, so they wait for the next prompt's.
            self._transcript.add(message)
        late: list[Record] = [*repairs, *self._steering]
        if self._progress:
            self._recorder.defer(ending, after=late)
        unsaved = yield self._recorder.save(() if self._progress else late)
        for record in late:
            yield from events_of(record)
        if unsaved and stop not in ("error", "cancelled"):
            ending = msgspec.structs.replace(ending, stop_reason="error", error=unsaved)
        if self._progress:
            return self._progress.result(ending)
        text, denied = self._direct_answer, self._denied_first
        return events.Result(text, ending.stop_reason, ending.usage, error=ending.error, denied=denied)

    def _prompt(self, prompt: Prompt, prepare: Callable[[], Prepared]) -> Flow[StopReason]:
        try:
            prepared = yield from self._offload(prepare)
        except CancelledError:
            if not may_be_a_command(parts := parts_of(prompt)):
                # The user sees it in the thread, so the model should too.
                schemas = list(filter(None, [schema_of(prompt)]))
                yield from self._open(UserMessage((*parts, *map(hints.schema_wanted, schemas))), *schemas)
            raise
        while isinstance(prepared, CallFirst):
            outcome = yield from self._call_first(prepared)
            prepared = yield from self._offload(functools.partial(prepared.then, outcome))
        match prepared:
            case PromptConfig():
                return (yield from self._converse(prepared, is_lane=False))
            case DirectAnswer():
                self._direct_answer = prepared.text
            case CompactNow():
                self._direct_answer = yield from self._requests.compact_now(prepared.model, prepared.focus)
            case UndoNow():
                self._direct_answer = yield from self._undo(prepared)
        yield events.TextDelta(self._direct_answer)
        if isinstance(prepared, DirectAnswer) and prepared.stop != "end_turn":
            raise StopError(prepared.stop, prepared.text)
        return "end_turn"

    def _call_first(self, first: CallFirst) -> Flow[Outcome]:
        call = single_call(first)
        yield from self._recorder.record(CalledFirst(call.card, call.arguments))
        (outcome,) = yield Dispatch([call])
        if outcome is None:
            yield from self._recorder.record(CallEnded(call.card.id, not_run(_WHY_NOT_RUN["cancelled"])))
            raise CancelledError
        self._denied_first += outcome.denied
        return cast(Outcome, outcome)

    def _undo(self, order: UndoNow) -> Flow[str]:
        done: BlockingJobDone = yield Offload(order.run, mutates=True)
        if not isinstance(undone := done.value, UndoResult):
            self._token.raise_if_cancelled()
            raise AnvilError(done.error)
        if undone.record and undone.transcript:
            self._transcript.become(undone.transcript)
            yield from self._recorder.record(undone.record)
        else:
            yield events.UndoRefused(undone.text, undone.conflicts)
        return undone.text

    def _resume(self, prepare: Callable[[], PromptConfig]) -> Flow[StopReason]:
        yield from self._open(Resumed())
        return (yield from self._converse((yield from self._offload(prepare)), is_lane=False))

    def _open(self, *records: Record) -> Flow[None]:
        try:
            yield from self._recorder.record(*records)
        finally:
            self._progress = self._transcript.progress

    def _converse(self, config: PromptConfig, *, is_lane: bool) -> Flow[StopReason]:
        self._measure(config)
        self.meter.max_cost_usd = config.max_cost_usd
        opening = list(config.opening)
        if config.environment and config.environment != self._transcript.environment:
            opening.append(config.environment)
        if opening:
            yield from self._open(*opening)
        assert self._progress is not None
        if config.attempts:
            return (yield from self._attempt(config, config.attempts(tuple(self._transcript.entries))))
        turn, reply = len(self._progress.said), self._progress.last_reply  # A resumed prompt has some.
        while reply is None or (yield from self._goes_on(reply, config)):
            if 0 < config.max_turns <= turn:
                return "max_turn_requests"
            turn += 1
            is_last_of_lane = is_lane and turn == config.max_turns
            if is_last_of_lane:
                yield from self._recorder.record(hints.last_turn())
            while self._steering:
                yield from self._recorder.record(self._steering.pop(0))
            reply = yield from self._requests.next_reply(config, "turn")
            if config.revise:
                reply = config.revise(reply, self._transcript.entries)
            calls = yield from self._take(reply, config)
            if calls and reply.stop == "end_turn" and not is_last_of_lane:
                self._check_budget(config.token_budget)
                yield from self._step(calls, config.max_repeats)
                if config.hooks and (stop := (yield from self._take_notes(config.hooks))):
                    return stop
                if config.retooling and config.retooling.is_due():
                    config = yield from self._offload(functools.partial(config.retooling.apply, config))
                    self._measure(config)
        self._takes_steering = False
        if reply.stop == "refusal" and reply.explanation:
            raise StopError("refusal", f"The model refused. {reply.explanation}")
        if reply.stop == "end_turn" and config.output:
            yield from self._validate(reply.text, config, config.output)
        return reply.stop

    def _measure(self, config: PromptConfig) -> None:
        self._requests.overhead = len(config.system) + len(msgspec.json.encode(config.specs))

    def _attempt(self, config: PromptConfig, attempts: Tool) -> Flow[StopReason]:
        """The attempts do the whole prompt, as one call, and the winner's answer becomes this one's."""
        assert self._progress is not None
        self._takes_steering = False
        outcome = self._progress.last_outcome
        if not (outcome and outcome.check and not outcome.failed):  # Or a winner landed before a kill.
            call = ModelReply(calls=(ToolCall("", "task", "{}"),))
            alone = msgspec.structs.replace(config, tools={"task": attempts}, hooks=None)
            yield from self._step((yield from self._take(call, alone)), max_repeats=0)
            outcome = self._progress.last_outcome
        assert outcome is not None
        self._check = outcome.check
        if outcome.failed and not (outcome.check and outcome.check.status == "failed"):
            self.meter.stop_if_spent(outcome.text)  # It says where their work is kept.
            raise AnvilError(outcome.cause or outcome.text)
        yield events.TextDelta(outcome.text)
        yield from self._take(ModelReply(outcome.text), config)
        if config.output and not outcome.failed:
            yield from self._validate(outcome.text, config, config.output)
        return "end_turn"

    def _goes_on(self, reply: ModelReply, config: PromptConfig) -> Flow[bool]:
        """Whether the model is to be asked again after this reply."""
        if fault := self._recovery.judge(reply, config):
            self._check_budget(config.token_budget)
            unrun = self._transcript.repair(_WHY_NOT_RUN["max_tokens"])
            yield from self._recorder.record(hints.hint(fault.advice), after=unrun)
            yield events.Notice("info", f"The model {fault.cause}. Asking it again.")
            return True
        if reply.stop != "end_turn" or reply.calls:
            return reply.stop == "end_turn"
        if self._steering or (self._progress and self._progress.is_steered):
            return True
        for reviewer in config.reviewers:
            review = yield from self._offload(functools.partial(reviewer.review, reply.text, self._token))
            if check := review.check:
                self._check = check
                is_final = check.status == "failed" and review.send_back is None
                yield events.Notice(
                    "warning" if is_final else "info", f"The check {check.status}: {check.command}"
                )
            if review.send_back is not None:
                self._check_budget(config.token_budget)
                yield from self._recorder.record(*review.records, hints.hint(review.send_back))
                return True
            if review.records:
                yield from self._recorder.record(*review.records)
        return bool(self._steering)

    def _check_budget(self, budget: int) -> None:
        spent = self.meter.usage.input_tokens + self.meter.usage.output_tokens + self._uncounted
        if 0 < budget <= spent:
            raise AnvilError(f"It used {spent:,} tokens of its token budget of {budget:,}.")

    def _take(self, reply: ModelReply, config: PromptConfig) -> Flow[list[Call]]:
        """Make a reply part of the conversation."""
        asking: list[int] = []
        if reply.calls and config.rules.ask.reads:
            with contextlib.suppress(CancelledError):  # The reply is still kept, and its calls do not run.
                asking = yield from self._offload(lambda: reads_that_ask(reply, config, self._token))
        card_ids = (f"{self._card_prefix}{number}" for number in itertools.count(self._transcript.cards + 1))
        replied, calls = build_step(reply, config, self._transcript.provider_call_ids, card_ids, asking)
        yield from self._recorder.record(replied)
        if not (used := reply.usage.input_tokens + reply.usage.output_tokens):
            used = self._transcript.tokens(self._requests.overhead)
            self._uncounted += used
        yield events.UsageUpdated(used, self._requests.compaction.context_window(config.model))
        return calls

    def _step(self, calls: list[Call], max_repeats: int) -> Flow[None]:
        self._token.raise_if_cancelled()
        if self._check and self._check.status == "passed":  # That says nothing of what comes now.
            self._check = None
        outcomes = yield Dispatch(calls)
        for call, outcome in zip(calls, outcomes, strict=True):
            if outcome is not None:  # The dispatcher has saved and shown it.
                self._transcript.add(CallEnded(call.card.id, outcome))
        self._token.raise_if_cancelled()
        if advice := self._cycles.advice(calls, outcomes, max_repeats):
            yield from self._recorder.record(hints.hint(advice))

    def _take_notes(self, hooks: CallHooks) -> Flow[StopReason | None]:
        """A hint is given once, and again only after a summary has replaced it."""
        notes = hooks.end_step()
        if news := [hint for hint in map(hints.hint, notes.hints) if hint not in self._transcript.entries]:
            yield from self._recorder.record(*news)
        return notes.stop

    def _validate(self, answer: str, config: PromptConfig, output: OutputCheck) -> Flow[None]:
        verdict = yield from self._offload(lambda: output.check(answer, self._token))
        if verdict.status != "success":
            yield from self._recorder.record(hints.correction(verdict.errors))
            reply = yield from self._requests.next_reply(config, "correction")
            if reply.calls:  # It was told to make none.
                reply = ModelReply(reply.text, usage=reply.usage)
            yield from self._take(reply, config)
            verdict = yield from self._offload(lambda: output.check(reply.text, self._token))
        self._output = verdict

    def _offload(self, work: Callable[[], T]) -> Flow[T]:
        self._token.raise_if_cancelled()
        done: BlockingJobDone | None = yield Offload(work)
        if done is None or self._token.cancelled:
            raise CancelledError
        if done.error is not None:
            raise AnvilError(done.error)
        return cast(T, done.value)
