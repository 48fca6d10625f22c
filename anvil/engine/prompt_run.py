"""One prompt, or one lane, from its start to its result.

It is a state machine written as a generator: effects come out, answers go in, and it does no I/O. Only one
effect is ever outstanding, and a cancel merely makes that one answer early. So there is a single path out,
through ``_end``, whatever the cause.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import cast

from msgspec.structs import replace

from anvil.core import events
from anvil.core.errors import AnvilError, CancelledError, StopError, explain
from anvil.core.prompt import Prompt, may_be_a_command, parts_of, schema_of
from anvil.core.records import CalledFirst, CallEnded, PromptEnded, Record, Resumed
from anvil.core.results import not_run, storable
from anvil.core.values import (
    DeniedCall,
    Outcome,
    StopReason,
    Text,
    UserMessage,
)
from anvil.engine import hints
from anvil.engine.agent_loop import WHY_NOT_RUN, AgentLoop
from anvil.engine.compaction import Compaction
from anvil.engine.conversation import BlockingJobDone, Conversation, Dispatch, Flow, Offload
from anvil.engine.history import events_of
from anvil.engine.model_requests import ModelRequests
from anvil.engine.prompt_config import (
    CallFirst,
    CompactNow,
    DirectAnswer,
    Prepared,
    PromptConfig,
    UndoNow,
    UndoResult,
)
from anvil.engine.step import single_call


class PromptRun:
    """Prepares a prompt, carries out its slash command or gives it to the agent loop, and ends it."""

    def __init__(self, conversation: Conversation, compaction: Compaction, card_prefix: str) -> None:
        self.failure: str | None = None  # Set before signalling the token, it makes the cancel an error.
        self._conversation = conversation
        self.meter, self._transcript = conversation.meter, conversation.transcript
        self._requests = ModelRequests(conversation, compaction)
        self._loop = AgentLoop(conversation, self._requests, card_prefix)
        self._direct_answer = ""
        self._denied_first: tuple[DeniedCall, ...] = ()  # Of a command file's own calls.

    @property
    def has_begun(self) -> bool:
        """Whether the prompt has become part of the conversation."""
        return self._loop.progress is not None

    def conclude(self, answer: str) -> None:
        """Give this answer in the model's place, once the running step has ended."""
        self._loop.conclusion = answer

    def steer(self, text: str) -> bool:
        """Take a message for the next request. False if the prompt is past making one."""
        if is_taken := self._loop.takes_steering and not self._conversation.token.cancelled:
            self._loop.steering.append(UserMessage((Text(text),), steers=True))
        return is_taken

    def prompt(
        self, prompt: Prompt, prepare: Callable[[], Prepared], is_screened: Callable[[], bool]
    ) -> Flow[events.Result]:
        return self._end(self._prompt(prompt, prepare, is_screened))

    def lane(self, config: PromptConfig) -> Flow[events.Result]:
        return self._end(self._loop.converse(config, is_lane=True))

    def resume(self, prepare: Callable[[], PromptConfig]) -> Flow[events.Result]:
        """Go on with the latest prompt or, if it had finished, give its result again."""
        progress = self._transcript.progress
        if progress and progress.ending and progress.is_finished:
            return progress.result(progress.ending)
        return (yield from self._end(self._resume(prepare)))

    def _end(self, work: Flow[StopReason]) -> Flow[events.Result]:
        """Every prompt ends here, and every call has a result when it does."""
        loop, error = self._loop, None
        try:
            stop = yield from work
        except CancelledError:
            stop, error = ("error", self.failure) if self.failure else ("cancelled", None)
        except StopError as stopped:
            stop, error = stopped.stop, storable(str(stopped))
        except Exception as raised:
            stop, error = "error", storable(explain(raised))
        repairs = self._transcript.repair(WHY_NOT_RUN.get(stop, "the prompt failed"))
        ending = PromptEnded(stop, self.meter.usage, error, loop.answer.output, loop.answer.check)
        loop.takes_steering = False
        for message in loop.steering:  # No request came after them, so the next prompt's takes them.
            self._transcript.add(message)
        late: list[Record] = [*repairs, *loop.steering]
        if loop.progress:
            self._conversation.defer(ending, after=late)
        unsaved = yield self._conversation.save(() if loop.progress else late)
        for record in late:
            yield from events_of(record)
        if unsaved and stop not in ("error", "cancelled"):
            ending = replace(ending, stop_reason="error", error=unsaved)
        if loop.progress:
            return loop.progress.result(ending)
        text, denied = self._direct_answer, self._denied_first
        return events.Result(text, ending.stop_reason, ending.usage, error=ending.error, denied=denied)

    def _prompt(
        self, prompt: Prompt, prepare: Callable[[], Prepared], is_screened: Callable[[], bool]
    ) -> Flow[StopReason]:
        try:
            prepared = yield from self._conversation.offload(prepare)
        except CancelledError:
            # The user sees it in the thread, so the model should too, unless a hook might have refused it.
            if not may_be_a_command(parts := parts_of(prompt)) and not is_screened():
                schemas = list(filter(None, [schema_of(prompt)]))
                request = UserMessage((*parts, *map(hints.schema_wanted, schemas)))
                yield from self._loop.open(request, *schemas)
            raise
        while isinstance(prepared, CallFirst):
            outcome = yield from self._call_first(prepared)
            prepared = yield from self._conversation.offload(functools.partial(prepared.then, outcome))
        match prepared:
            case PromptConfig():
                return (yield from self._loop.converse(prepared, is_lane=False))
            case DirectAnswer():
                self._direct_answer = prepared.text
            case CompactNow():
                self._direct_answer = yield from self._requests.compact_now(prepared)
            case UndoNow():
                self._direct_answer = yield from self._undo(prepared)
        yield events.TextDelta(self._direct_answer)
        if isinstance(prepared, DirectAnswer) and prepared.stop != "end_turn":
            raise StopError(prepared.stop, prepared.text)
        return "end_turn"

    def _call_first(self, first: CallFirst) -> Flow[Outcome]:
        call = single_call(first)
        yield from self._conversation.record(CalledFirst(call.card, call.arguments))
        (outcome,) = yield Dispatch([call])
        if outcome is None:
            yield from self._conversation.record(CallEnded(call.card.id, not_run(WHY_NOT_RUN["cancelled"])))
            raise CancelledError
        self._denied_first += outcome.denied
        return cast(Outcome, outcome)

    def _undo(self, order: UndoNow) -> Flow[str]:
        done: BlockingJobDone = yield Offload(order.run, mutates=True)
        if not isinstance(undone := done.value, UndoResult):
            self._conversation.token.raise_if_cancelled()
            raise AnvilError(done.error)
        if undone.record and undone.transcript:
            self._transcript.become(undone.transcript)
            yield from self._conversation.record(undone.record)
        else:
            yield events.UndoRefused(undone.text, undone.conflicts)
        return undone.text

    def _resume(self, prepare: Callable[[], PromptConfig]) -> Flow[StopReason]:
        yield from self._loop.open(Resumed())
        config = yield from self._conversation.offload(prepare)
        return (yield from self._loop.converse(config, is_lane=False))
