"""The agent loop: the turns of one prompt or lane. It yields effects, and does no I/O."""

from __future__ import annotations

import contextlib
import itertools
from functools import partial

import msgspec
from msgspec.structs import replace

from anvil.core import events
from anvil.core.errors import AnvilError, CancelledError, StopError
from anvil.core.records import CallEnded, Record
from anvil.core.tool import Tool
from anvil.core.values import (
    CheckResult,
    ModelReply,
    StopReason,
    StructuredOutput,
    ToolCall,
    UserMessage,
)
from anvil.engine import hints
from anvil.engine.conversation import Conversation, Dispatch, Flow
from anvil.engine.hints import Cycles, Recovery
from anvil.engine.model_requests import ModelRequests
from anvil.engine.progress import PromptProgress
from anvil.engine.prompt_config import (
    CallHooks,
    OutputCheck,
    PromptConfig,
)
from anvil.engine.step import Call, build_step, reads_that_ask

WHY_NOT_RUN = {
    "cancelled": "the prompt was cancelled",
    "max_tokens": "the reply was cut off at the model's output limit",
    "max_turn_requests": "the turn limit was reached",
    "refusal": "the model refused to go on",
}


class AgentLoop:
    """Asks the model, has its calls run, and asks again until it is done."""

    def __init__(self, conversation: Conversation, requests: ModelRequests, card_prefix: str) -> None:
        # None until the prompt is part of the conversation, which a slash command never is.
        self.progress: PromptProgress | None = None
        self.steering: list[UserMessage] = []  # What the user has said meanwhile, for the next request.
        self.takes_steering = True  # Whether a request may still come that could carry more.
        self.conclusion: str | None = None  # The answer to give in the model's place, after this step.
        self._conversation, self._transcript, self._requests = conversation, conversation.transcript, requests
        self._steps = Steps(conversation, requests, card_prefix)
        self.answer = FinalAnswer(conversation, requests, self._steps)
        self._recovery = Recovery()

    def open(self, *records: Record) -> Flow[None]:
        """Record the start of the prompt, which is then part of the conversation."""
        try:
            yield from self._conversation.record(*records)
        finally:
            self.progress = self._transcript.progress

    def converse(self, config: PromptConfig, *, is_lane: bool) -> Flow[StopReason]:
        self._measure(config)
        self._conversation.meter.max_cost_usd = config.max_cost_usd
        opening = list(config.opening)
        if config.environment and config.environment != self._transcript.environment:
            opening.append(config.environment)
        if opening:
            yield from self.open(*opening)
        assert self.progress is not None
        if config.attempts:
            self.takes_steering = False
            attempts = config.attempts(tuple(self._transcript.entries))
            return (yield from self.answer.from_attempts(config, attempts, self.progress))
        turn, reply = len(self.progress.said), self.progress.last_reply  # A resumed prompt has some.
        while reply is None or (yield from self._goes_on(reply, config)):
            if 0 < config.max_turns <= turn:
                return "max_turn_requests"
            turn += 1
            is_last_of_lane = is_lane and turn == config.max_turns
            if is_last_of_lane:
                yield from self._conversation.record(hints.hint(hints.LAST_TURN))
            while self.steering:
                yield from self._conversation.record(self.steering.pop(0))
            reply = yield from self._requests.next_reply(config, "turn")
            if config.revise:
                reply = config.revise(reply, self._transcript.entries)
            calls = yield from self._steps.take(reply, config)
            if calls and reply.stop == "end_turn" and not is_last_of_lane:
                self._steps.check_budget(config.token_budget)
                self._conversation.token.raise_if_cancelled()
                self.answer.withdraw()
                yield from self._steps.run(calls, config.max_repeats)
                if config.hooks and (stop := (yield from self._steps.take_notes(config.hooks))):
                    return stop
                if answer := self.conclusion:
                    self.conclusion, reply = None, ModelReply(answer)
                    yield events.TextDelta(answer)
                    yield from self._steps.take(reply, config)
                elif config.retooling and config.retooling.is_due(config):
                    config = yield from self._conversation.offload(partial(config.retooling.apply, config))
                    self._measure(config)
        self.takes_steering = False
        if reply.stop == "refusal" and reply.explanation:
            raise StopError("refusal", f"The model refused. {reply.explanation}")
        if reply.stop == "end_turn" and config.output:
            yield from self.answer.validate(reply.text, config, config.output)
        return reply.stop

    def _measure(self, config: PromptConfig) -> None:
        self._requests.overhead = len(config.system) + len(msgspec.json.encode(config.specs))

    def _goes_on(self, reply: ModelReply, config: PromptConfig) -> Flow[bool]:
        """Whether the model is to be asked again after this reply."""
        if fault := self._recovery.judge(reply, config):
            self._steps.check_budget(config.token_budget)
            unrun = self._transcript.repair(WHY_NOT_RUN["max_tokens"])
            yield from self._conversation.record(hints.hint(fault.advice), after=unrun)
            yield events.Notice("info", f"The model {fault.cause}. Asking it again.")
            return True
        if reply.stop != "end_turn" or reply.calls:
            return reply.stop == "end_turn"
        if self.steering or (self.progress and self.progress.is_steered):
            self._steps.check_budget(config.token_budget)
            return True
        return (yield from self.answer.is_sent_back(reply, config)) or bool(self.steering)


class Steps:
    """Records a model's replies, and has their calls run."""

    def __init__(self, conversation: Conversation, requests: ModelRequests, card_prefix: str) -> None:
        self._conversation, self._requests, self._card_prefix = conversation, requests, card_prefix
        self._transcript, self._token = conversation.transcript, conversation.token
        self._cycles = Cycles()
        self._uncounted = 0  # An estimate of the tokens of turns for which the provider gave no usage.

    def take(self, reply: ModelReply, config: PromptConfig) -> Flow[list[Call]]:
        """Make a reply part of the conversation."""
        asking: list[int] = []
        if reply.calls and config.rules.ask.reads:
            with contextlib.suppress(CancelledError):  # The reply is still kept, and its calls do not run.
                asking = yield from self._conversation.offload(
                    lambda: reads_that_ask(reply, config, self._token)
                )
        card_ids = (f"{self._card_prefix}{number}" for number in itertools.count(self._transcript.cards + 1))
        replied, calls = build_step(reply, config, self._transcript, card_ids, asking)
        yield from self._conversation.record(replied)
        if not (used := reply.usage.input_tokens + reply.usage.output_tokens):
            used = self._transcript.tokens(self._requests.overhead)
            self._uncounted += used
        yield events.UsageUpdated(used, self._requests.compaction.context_window(config.model))
        return calls

    def run(self, calls: list[Call], max_repeats: int) -> Flow[None]:
        self._token.raise_if_cancelled()
        outcomes = yield Dispatch(calls)
        for call, outcome in zip(calls, outcomes, strict=True):
            if outcome is not None:  # The dispatcher has saved and shown it.
                self._transcript.add(CallEnded(call.card.id, outcome))
        self._token.raise_if_cancelled()
        if advice := self._cycles.advice(calls, outcomes, max_repeats):
            yield from self._conversation.record(hints.hint(advice))

    def take_notes(self, hooks: CallHooks) -> Flow[StopReason | None]:
        """Record what the hooks left. A hint is given again only after a summary has replaced it."""
        notes = hooks.end_step()
        if news := [hint for hint in map(hints.hint, notes.hints) if hint not in self._transcript.entries]:
            yield from self._conversation.record(*news)
        return notes.stop

    def check_budget(self, budget: int) -> None:
        usage = self._conversation.meter.usage
        spent = usage.input_tokens + usage.output_tokens + self._uncounted
        if 0 < budget <= spent:
            raise AnvilError(f"It used {spent:,} tokens of its token budget of {budget:,}.")


class FinalAnswer:
    """Judges the reply that a model means to end with: by the check, the hooks and the response schema."""

    def __init__(self, conversation: Conversation, requests: ModelRequests, steps: Steps) -> None:
        self.output: StructuredOutput | None = None
        self.check: CheckResult | None = None
        self._conversation, self._requests, self._steps = conversation, requests, steps
        self._token = conversation.token

    def withdraw(self) -> None:
        """Forget a check that passed, because more calls are about to run."""
        if self.check and self.check.status == "passed":
            self.check = None

    def is_sent_back(self, reply: ModelReply, config: PromptConfig) -> Flow[bool]:
        for reviewer in config.reviewers:
            review = yield from self._conversation.offload(partial(reviewer.review, reply.text, self._token))
            if check := review.check:
                self.check = check
                is_final = check.status == "failed" and review.send_back is None
                flaky = ", but only when it was run again (flaky)" if check.flaky else ""
                verdict = f"The check {check.status}{flaky}: {check.command}"
                yield events.Notice("warning" if is_final else "info", verdict)
            if review.send_back is not None:
                self._steps.check_budget(config.token_budget)
                yield from self._conversation.record(*review.records, hints.hint(review.send_back))
                return True
            if review.records:
                yield from self._conversation.record(*review.records)
        return False

    def validate(self, answer: str, config: PromptConfig, output: OutputCheck) -> Flow[None]:
        verdict = yield from self._conversation.offload(lambda: output.check(answer, self._token))
        if verdict.status != "success":
            yield from self._conversation.record(hints.correction(verdict.errors))
            reply = yield from self._requests.next_reply(config, "correction")
            if reply.calls:  # It was told to make none.
                reply = ModelReply(reply.text, usage=reply.usage)
            yield from self._steps.take(reply, config)
            verdict = yield from self._conversation.offload(lambda: output.check(reply.text, self._token))
        self.output = verdict

    def from_attempts(
        self, config: PromptConfig, attempts: Tool, progress: PromptProgress
    ) -> Flow[StopReason]:
        """Have attempts do the whole prompt, as one call, and take the winner's answer."""
        outcome = progress.last_outcome
        if not (outcome and outcome.check and not outcome.failed):  # Or a winner landed before a kill.
            call = ModelReply(calls=(ToolCall("", "task", "{}"),))
            alone = replace(config, tools={"task": attempts}, hooks=None)
            yield from self._steps.run((yield from self._steps.take(call, alone)), max_repeats=0)
            outcome = progress.last_outcome
        assert outcome is not None
        self.check = outcome.check
        if outcome.failed and not (outcome.check and outcome.check.status == "failed"):
            self._conversation.meter.stop_if_spent(outcome.text)  # It says where their work is kept.
            raise AnvilError(outcome.cause or outcome.text)
        yield events.TextDelta(outcome.text)
        yield from self._steps.take(ModelReply(outcome.text), config)
        if config.output and not outcome.failed:
            yield from self.validate(outcome.text, config, config.output)
        return "end_turn"
