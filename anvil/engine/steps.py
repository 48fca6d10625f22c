"""Records a model's replies and has their calls run, for the agent loop.

It yields effects, and does no I/O.
"""

from __future__ import annotations

import contextlib
import functools
import itertools

import msgspec

from anvil.core import events
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import AnvilError, CancelledError
from anvil.core.records import CallEnded
from anvil.core.tool import Tool
from anvil.core.values import CheckResult, ModelReply, StopReason, StructuredOutput, ToolCall
from anvil.engine import hints
from anvil.engine.effects import Dispatch, Flow, offload
from anvil.engine.hints import Cycles
from anvil.engine.model_requests import ModelRequests
from anvil.engine.progress import PromptProgress
from anvil.engine.prompt_config import CallHooks, OutputCheck, PromptConfig
from anvil.engine.recorder import Recorder
from anvil.engine.step import Call, build_step, reads_that_ask
from anvil.engine.transcript import Transcript
from anvil.engine.usage import UsageMeter


class Steps:
    def __init__(
        self,
        transcript: Transcript,
        recorder: Recorder,
        requests: ModelRequests,
        meter: UsageMeter,
        token: CancelToken,
        card_prefix: str,
    ) -> None:
        self._transcript = transcript
        self._recorder = recorder
        self._requests = requests
        self._meter = meter
        self._token = token
        self._card_prefix = card_prefix
        self._cycles = Cycles()
        self._uncounted = 0  # An estimate of the tokens of turns for which the provider gave no usage.

    def take(self, reply: ModelReply, config: PromptConfig) -> Flow[list[Call]]:
        """Make a reply part of the conversation."""
        asking: list[int] = []
        if reply.calls and config.rules.ask.reads:
            with contextlib.suppress(CancelledError):  # The reply is still kept, and its calls do not run.
                asking = yield from offload(self._token, lambda: reads_that_ask(reply, config, self._token))
        card_ids = (f"{self._card_prefix}{number}" for number in itertools.count(self._transcript.cards + 1))
        replied, calls = build_step(reply, config, self._transcript, card_ids, asking)
        yield from self._recorder.record(replied)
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
            yield from self._recorder.record(hints.hint(advice))

    def take_notes(self, hooks: CallHooks) -> Flow[StopReason | None]:
        """A hint is given once, and again only after a summary has replaced it."""
        notes = hooks.end_step()
        if news := [hint for hint in map(hints.hint, notes.hints) if hint not in self._transcript.entries]:
            yield from self._recorder.record(*news)
        return notes.stop

    def check_budget(self, budget: int) -> None:
        spent = self._meter.usage.input_tokens + self._meter.usage.output_tokens + self._uncounted
        if 0 < budget <= spent:
            raise AnvilError(f"It used {spent:,} tokens of its token budget of {budget:,}.")


class FinalAnswer:
    """Judges the reply that a model means to end with: by the check, the hooks and the response schema."""

    def __init__(
        self, steps: Steps, recorder: Recorder, requests: ModelRequests, meter: UsageMeter, token: CancelToken
    ) -> None:
        self.output: StructuredOutput | None = None
        self.check: CheckResult | None = None
        self._steps = steps
        self._recorder = recorder
        self._requests = requests
        self._meter = meter
        self._token = token

    def withdraw(self) -> None:
        """Forget a check that passed, because more calls are about to run."""
        if self.check and self.check.status == "passed":
            self.check = None

    def is_sent_back(self, reply: ModelReply, config: PromptConfig) -> Flow[bool]:
        for reviewer in config.reviewers:
            review = yield from offload(
                self._token, functools.partial(reviewer.review, reply.text, self._token)
            )
            if check := review.check:
                self.check = check
                is_final = check.status == "failed" and review.send_back is None
                verdict = f"{check.status}{', but only when it was run again (flaky)' * check.flaky}"
                yield events.Notice(
                    "warning" if is_final else "info", f"The check {verdict}: {check.command}"
                )
            if review.send_back is not None:
                self._steps.check_budget(config.token_budget)
                yield from self._recorder.record(*review.records, hints.hint(review.send_back))
                return True
            if review.records:
                yield from self._recorder.record(*review.records)
        return False

    def validate(self, answer: str, config: PromptConfig, output: OutputCheck) -> Flow[None]:
        verdict = yield from offload(self._token, lambda: output.check(answer, self._token))
        if verdict.status != "success":
            yield from self._recorder.record(hints.correction(verdict.errors))
            reply = yield from self._requests.next_reply(config, "correction")
            if reply.calls:  # It was told to make none.
                reply = ModelReply(reply.text, usage=reply.usage)
            yield from self._steps.take(reply, config)
            verdict = yield from offload(self._token, lambda: output.check(reply.text, self._token))
        self.output = verdict

    def from_attempts(
        self, config: PromptConfig, attempts: Tool, progress: PromptProgress
    ) -> Flow[StopReason]:
        """The attempts do the whole prompt, as one call, and the winner's answer becomes this one's."""
        outcome = progress.last_outcome
        if not (outcome and outcome.check and not outcome.failed):  # Or a winner landed before a kill.
            call = ModelReply(calls=(ToolCall("", "task", "{}"),))
            alone = msgspec.structs.replace(config, tools={"task": attempts}, hooks=None)
            yield from self._steps.run((yield from self._steps.take(call, alone)), max_repeats=0)
            outcome = progress.last_outcome
        assert outcome is not None
        self.check = outcome.check
        if outcome.failed and not (outcome.check and outcome.check.status == "failed"):
            self._meter.stop_if_spent(outcome.text)  # It says where their work is kept.
            raise AnvilError(outcome.cause or outcome.text)
        yield events.TextDelta(outcome.text)
        yield from self._steps.take(ModelReply(outcome.text), config)
        if config.output and not outcome.failed:
            yield from self.validate(outcome.text, config, config.output)
        return "end_turn"
