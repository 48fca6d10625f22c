"""The agent loop: the turns of one prompt or lane. It yields effects, and does no I/O."""

from __future__ import annotations

import contextlib
import functools
import itertools

import msgspec

from anvil.core import events
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import AnvilError, CancelledError
from anvil.core.records import CallEnded, Checked, Record
from anvil.core.tool import Tool
from anvil.core.values import (
    CheckResult,
    ModelReply,
    StopReason,
    StructuredOutput,
    ToolCall,
)
from anvil.engine import hints
from anvil.engine.cycles import Cycles
from anvil.engine.effects import Dispatch, Flow, StopError, offload
from anvil.engine.model_requests import ModelRequests
from anvil.engine.progress import PromptProgress
from anvil.engine.prompt_config import (
    CallHooks,
    OutputCheck,
    PromptConfig,
)
from anvil.engine.recorder import Recorder
from anvil.engine.recovery import Recovery
from anvil.engine.steering import Steering
from anvil.engine.step import Call, build_step, reads_that_ask
from anvil.engine.transcript import Transcript
from anvil.engine.usage import UsageMeter

WHY_NOT_RUN = {
    "cancelled": "the prompt was cancelled",
    "max_tokens": "the reply was cut off at the model's output limit",
    "max_turn_requests": "the turn limit was reached",
    "refusal": "the model refused to go on",
}


class AgentLoop:
    """Asks the model, has its calls run, and asks again until it is done."""

    def __init__(
        self,
        transcript: Transcript,
        recorder: Recorder,
        requests: ModelRequests,
        steering: Steering,
        meter: UsageMeter,
        token: CancelToken,
        card_prefix: str,
    ) -> None:
        # None until the prompt is part of the conversation, which a slash command never is.
        self.progress: PromptProgress | None = None
        self.output: StructuredOutput | None = None
        self.check: CheckResult | None = None
        self._transcript = transcript
        self._recorder = recorder
        self._requests = requests
        self._steering = steering
        self._meter = meter
        self._token = token
        self._card_prefix = card_prefix
        self._recovery = Recovery()
        self._cycles = Cycles()
        self._uncounted = 0  # An estimate of the tokens of turns for which the provider gave no usage.

    def open(self, *records: Record) -> Flow[None]:
        """Record the start of the prompt, which is then part of the conversation."""
        try:
            yield from self._recorder.record(*records)
        finally:
            self.progress = self._transcript.progress

    def converse(self, config: PromptConfig, *, is_lane: bool) -> Flow[StopReason]:
        self._measure(config)
        self._meter.max_cost_usd = config.max_cost_usd
        opening = list(config.opening)
        if config.environment and config.environment != self._transcript.environment:
            opening.append(config.environment)
        if opening:
            yield from self.open(*opening)
        assert self.progress is not None
        if config.attempts:
            return (yield from self._attempt(config, config.attempts(tuple(self._transcript.entries))))
        turn, reply = len(self.progress.said), self.progress.last_reply  # A resumed prompt has some.
        while reply is None or (yield from self._goes_on(reply, config)):
            if 0 < config.max_turns <= turn:
                return "max_turn_requests"
            turn += 1
            is_last_of_lane = is_lane and turn == config.max_turns
            if is_last_of_lane:
                yield from self._recorder.record(hints.last_turn())
            while self._steering.waiting:
                yield from self._recorder.record(self._steering.waiting.pop(0))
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
                    config = yield from offload(
                        self._token, functools.partial(config.retooling.apply, config)
                    )
                    self._measure(config)
        self._steering.close()
        if reply.stop == "refusal" and reply.explanation:
            raise StopError("refusal", f"The model refused. {reply.explanation}")
        if reply.stop == "end_turn" and config.output:
            yield from self._validate(reply.text, config, config.output)
        return reply.stop

    def _measure(self, config: PromptConfig) -> None:
        self._requests.overhead = len(config.system) + len(msgspec.json.encode(config.specs))

    def _attempt(self, config: PromptConfig, attempts: Tool) -> Flow[StopReason]:
        """The attempts do the whole prompt, as one call, and the winner's answer becomes this one's."""
        assert self.progress is not None
        self._steering.close()
        outcome = self.progress.last_outcome
        if not (outcome and outcome.check and not outcome.failed):  # Or a winner landed before a kill.
            call = ModelReply(calls=(ToolCall("", "task", "{}"),))
            alone = msgspec.structs.replace(config, tools={"task": attempts}, hooks=None)
            yield from self._step((yield from self._take(call, alone)), max_repeats=0)
            outcome = self.progress.last_outcome
        assert outcome is not None
        self.check = outcome.check
        if outcome.failed and not (outcome.check and outcome.check.status == "failed"):
            self._meter.stop_if_spent(outcome.text)  # It says where their work is kept.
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
            unrun = self._transcript.repair(WHY_NOT_RUN["max_tokens"])
            yield from self._recorder.record(hints.hint(fault.advice), after=unrun)
            yield events.Notice("info", f"The model {fault.cause}. Asking it again.")
            return True
        if reply.stop != "end_turn" or reply.calls:
            return reply.stop == "end_turn"
        if self._steering.waiting or (self.progress and self.progress.is_steered):
            return True
        for reviewer in config.reviewers:
            review = yield from offload(
                self._token, functools.partial(reviewer.review, reply.text, self._token)
            )
            if check := review.check:
                self.check = check
                yield from self._recorder.record(Checked(check))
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
        return bool(self._steering.waiting)

    def _check_budget(self, budget: int) -> None:
        spent = self._meter.usage.input_tokens + self._meter.usage.output_tokens + self._uncounted
        if 0 < budget <= spent:
            raise AnvilError(f"It used {spent:,} tokens of its token budget of {budget:,}.")

    def _take(self, reply: ModelReply, config: PromptConfig) -> Flow[list[Call]]:
        """Make a reply part of the conversation."""
        asking: list[int] = []
        if reply.calls and config.rules.ask.reads:
            with contextlib.suppress(CancelledError):  # The reply is still kept, and its calls do not run.
                asking = yield from offload(self._token, lambda: reads_that_ask(reply, config, self._token))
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
        if self.check and self.check.status == "passed":  # That says nothing of what comes now.
            self.check = None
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
        verdict = yield from offload(self._token, lambda: output.check(answer, self._token))
        if verdict.status != "success":
            yield from self._recorder.record(hints.correction(verdict.errors))
            reply = yield from self._requests.next_reply(config, "correction")
            if reply.calls:  # It was told to make none.
                reply = ModelReply(reply.text, usage=reply.usage)
            yield from self._take(reply, config)
            verdict = yield from offload(self._token, lambda: output.check(reply.text, self._token))
        self.output = verdict
