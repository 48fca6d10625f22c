"""The agent loop: the turns of one prompt or lane. It yields effects, and does no I/O."""

from __future__ import annotations

import functools

import msgspec

from anvil.core import events
from anvil.core.cancel_token import CancelToken
from anvil.core.records import Record
from anvil.core.values import (
    ModelReply,
    StopReason,
)
from anvil.engine import hints
from anvil.engine.effects import Flow, StopError, offload
from anvil.engine.model_requests import ModelRequests
from anvil.engine.progress import PromptProgress
from anvil.engine.prompt_config import (
    PromptConfig,
)
from anvil.engine.recorder import Recorder, Steering
from anvil.engine.recovery import Recovery
from anvil.engine.steps import FinalAnswer, Steps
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
        self._steps = Steps(transcript, recorder, requests, meter, token, card_prefix)
        self.answer = FinalAnswer(self._steps, recorder, requests, meter, token)
        self._transcript = transcript
        self._recorder = recorder
        self._requests = requests
        self._steering = steering
        self._meter = meter
        self._token = token
        self._recovery = Recovery()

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
            self._steering.close()
            attempts = config.attempts(tuple(self._transcript.entries))
            return (yield from self.answer.from_attempts(config, attempts, self.progress))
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
            calls = yield from self._steps.take(reply, config)
            if calls and reply.stop == "end_turn" and not is_last_of_lane:
                self._steps.check_budget(config.token_budget)
                self._token.raise_if_cancelled()
                self.answer.withdraw()
                yield from self._steps.run(calls, config.max_repeats)
                if config.hooks and (stop := (yield from self._steps.take_notes(config.hooks))):
                    return stop
                if answer := self._steering.conclusion:
                    self._steering.conclusion, reply = None, ModelReply(answer)
                    yield events.TextDelta(answer)
                    yield from self._steps.take(reply, config)
                elif config.retooling and config.retooling.is_due(config):
                    config = yield from offload(
                        self._token, functools.partial(config.retooling.apply, config)
                    )
                    self._measure(config)
        self._steering.close()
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
            yield from self._recorder.record(hints.hint(fault.advice), after=unrun)
            yield events.Notice("info", f"The model {fault.cause}. Asking it again.")
            return True
        if reply.stop != "end_turn" or reply.calls:
            return reply.stop == "end_turn"
        if self._steering.waiting or (self.progress and self.progress.is_steered):
            self._steps.check_budget(config.token_budget)
            return True
        return (yield from self.answer.is_sent_back(reply, config)) or bool(self._steering.waiting)
