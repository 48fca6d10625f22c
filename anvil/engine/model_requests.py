"""Gets a reply from the model for the agent loop, summarizing the history when it would not fit."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from anvil.core import events
from anvil.core.errors import AnvilError, CancelledError, StopError
from anvil.core.model import Model, ModelFailure, ModelRequest
from anvil.core.records import ModelRequested, Replied, Stopped, Summarized, Withheld
from anvil.core.values import Entry, Hint, ModelReply, Purpose, Turn
from anvil.engine import hints
from anvil.engine.compaction import Compaction, Cut, carried, summary_requests
from anvil.engine.conversation import Ask, Conversation, Exchange, Flow
from anvil.engine.hints import Recovery
from anvil.engine.prompt_config import BriefingChange, CompactNow, PromptConfig
from anvil.engine.tool_index import all_found
from anvil.engine.transcript import images_of, ways_to_drop, without_images, without_leftovers

OVERFLOW_TRIES = 8
_STOPPED = (
    "The provider stopped this conversation for review, so it is never sent again. Start a new session."
)


class ModelError(AnvilError):
    def __init__(self, failure: ModelFailure) -> None:
        super().__init__(failure.message)
        self.failure, self.kind = failure, failure.kind


class ModelRequests:
    """The requests of one prompt or lane. Each is counted and recorded here, however it ends."""

    def __init__(self, conversation: Conversation, compaction: Compaction) -> None:
        self.compaction = compaction
        self.overhead = 0  # The bytes of the system prompt and the tools.
        self._conversation, self._transcript = conversation, conversation.transcript

    def next_reply(self, config: PromptConfig, purpose: Purpose) -> Flow[ModelReply]:
        """Get the next reply, making room for it first and again if the provider says there is none."""
        model, transcript = config.model, self._transcript
        yield from self._make_room(config)
        if config.on_request:
            config.on_request(config, transcript)
        schema = config.output.schema if config.output and purpose == "correction" else None
        overflows = 0
        while True:
            yield from self._tell_changes(config)
            request = self._request(config, transcript.entries)
            request = replace(request, allow_calls=purpose == "turn", schema=schema)
            try:
                reply = yield from self._ask(model, request, purpose)
            except ModelError as error:
                if error.kind == "rejected" and schema:
                    schema = None  # Providers take only some schemas. The answer is checked here anyway.
                    continue
                is_too_large = error.kind == "too_large"
                if is_too_large and (rescued := (yield from self._drop_images(model, request, error))):
                    return rescued
                if (yield from self._shrink(config, error, overflows)):
                    overflows += 1
                    continue
                if not is_too_large and (rescued := (yield from self._drop_images(model, request, error))):
                    return rescued
                if rescued := (yield from self._ask_without_leftovers(model, request, error)):
                    return rescued
                if error.kind == "filtered":
                    yield from self._withhold_latest(error)
                if error.kind == "rejected":
                    transcript.images_taken_by = None  # If the next is rejected too, they are suspect again.
                raise
            transcript.images_taken_by = model.name
            return reply

    def _request(self, config: PromptConfig, entries: Sequence[Entry]) -> ModelRequest:
        found = all_found(entries, config.on_demand)
        return ModelRequest(
            config.system,
            tuple(entries),
            [*config.specs, *(config.on_demand[name] for name in found)],
            found=found,
            cache_key=config.cache_key,
            rewritten=min(self._transcript.rewritten, len(entries)),
        )

    def _tell_changes(self, config: PromptConfig) -> Flow[None]:
        """Tell of each change once, and again if a summary or an undo has taken that message away."""
        for change in (*config.changes, *config.news()):
            if isinstance(change, Hint):
                yield from self._conversation.record(hints.hint(change.text))
            elif isinstance(change, BriefingChange):
                told = self._transcript.latest_hint(change.heading)
                if told != (text := f"{change.heading}\n{change.text}") and (told or not change.is_in_prefix):
                    yield from self._conversation.record(hints.hint(text))
            else:
                yield change

    def _drop_images(self, model: Model, request: ModelRequest, error: ModelError) -> Flow[ModelReply | None]:
        """Ask again with ever fewer images. Only a reply proves that they were to blame."""
        if not self._images_may_be_the_cause(error, model):
            return None
        for dropped in ways_to_drop(request.entries, error.failure):
            fewer = replace(request, entries=tuple(without_images(request.entries, dropped)))
            if reply := (yield from self._try(model, fewer, "turn" if request.allow_calls else "correction")):
                yield from self._conversation.record(dropped)
                count = len(dropped.places) or len(list(images_of(request.entries)))
                yield events.Notice("warning", f"{count} of the images will not be sent again. {error}")
                self._transcript.images_taken_by = model.name
                return reply
        return None

    def _ask_without_leftovers(
        self, model: Model, request: ModelRequest, error: ModelError
    ) -> Flow[ModelReply | None]:
        """Ask again without the end of the previous prompt. Only a reply proves that it was to blame."""
        transcript, at = self._transcript, self._transcript.request_index
        if error.kind not in ("filtered", "rejected") or self._has_replied or not at:
            return None
        before = transcript.entries[at - 1]
        if error.kind == "rejected" and isinstance(before, Turn) and not before.results:
            return None  # An answer is too unlikely a cause of an error that names none.
        shorter = replace(request, entries=tuple(without_leftovers(transcript.entries, at)))
        if reply := (yield from self._try(model, shorter, "turn")):
            yield from self._conversation.record(Withheld("leftovers"))
            yield events.Notice("warning", f"The end of the previous prompt will not be sent again. {error}")
        return reply

    def _withhold_latest(self, error: ModelError) -> Flow[None]:
        """Stop sending the latest results. If there are none, the prompt itself was refused."""
        if not self._has_replied:
            raise StopError("refusal", str(error))
        yield from self._conversation.record(Withheld("latest"))
        yield events.Notice("warning", "The results that the provider refused will not be sent again.")

    @property
    def _has_replied(self) -> bool:
        return bool(self._transcript.progress and self._transcript.progress.said)

    def _images_may_be_the_cause(self, error: ModelError, model: Model) -> bool:
        if error.kind in ("other", "filtered") or not self._transcript.has_images:
            return False
        were_taken = self._transcript.images_taken_by == model.name
        return error.kind != "rejected" or not were_taken or "image" in str(error).lower()

    def _make_room(self, config: PromptConfig) -> Flow[None]:
        model = config.model
        if cut := self.compaction.summary_due(self._transcript, model, self.overhead):
            try:
                yield from self._summarize(model, cut, config, even_if_cut=self.compaction.cuts_summaries)
            except ModelError as error:  # The window is not yet full, so the request may still succeed.
                yield events.Notice("warning", f"The history could not be summarized: {error}")
        if shortening := self.compaction.shortening_due(self._transcript, model, self.overhead):
            yield from self._conversation.record(shortening)

    def _shrink(self, config: PromptConfig, error: ModelError, earlier_overflows: int) -> Flow[bool]:
        """Make the history smaller if the error was for its size, and return whether that was done."""
        model = config.model
        if error.kind not in ("overflow", "too_large") or earlier_overflows == OVERFLOW_TRIES:
            return False
        if not earlier_overflows and error.kind == "overflow":
            self.compaction.note_overflow(self._transcript, model, self.overhead)
        remedy = self.compaction.after_overflow(self._transcript, model, self.overhead)
        if isinstance(remedy, Cut) and not remedy.keep and self._transcript.has_images:
            return False  # Fewer images cost less than a summary of results that the model has not seen.
        if isinstance(remedy, Cut):
            may_fit = remedy.keep and not earlier_overflows  # It did, before the entries that are kept.
            yield from self._summarize(model, remedy, config if may_fit else None, even_if_cut=True)
        elif remedy:
            yield from self._conversation.record(remedy)
        return remedy is not None

    def compact_now(self, order: CompactNow) -> Flow[str]:
        model, before = order.model, self._transcript.size
        cut = self.compaction.on_demand(self._transcript, model)
        if cut is None:
            return "There is nothing to compact."
        yield from self._summarize(model, cut, order.config, order.focus, keep_request=False)
        return f"Compacted the history from {before:,} to {self._transcript.size:,} bytes."

    def _summarize(
        self,
        model: Model,
        cut: Cut,
        config: PromptConfig | None,
        focus: str = "",
        *,
        keep_request: bool = True,
        even_if_cut: bool = False,
    ) -> Flow[None]:
        yield events.Notice("info", "Summarizing older history, to make room in the context window.")
        yield events.CompactionUpdated("in_progress")
        try:
            summary = (yield from self._summary_in_place(config, cut, focus)) if config else ""
            summary = summary or (yield from self._summary(model, summary_requests(cut, focus), even_if_cut))
        except CancelledError:
            yield events.CompactionUpdated("cancelled")
            raise
        except AnvilError as error:
            yield events.CompactionUpdated("failed", str(error))
            raise
        in_force = carried(self._transcript, cut, keep_request=keep_request)
        yield from self._conversation.record(Summarized(summary, cut.keep, keep_request, in_force))

    def _summary_in_place(self, config: PromptConfig, cut: Cut, focus: str) -> Flow[str]:
        """Ask for the summary as the conversation's next message, which reads its cache. It may be empty."""
        entries = self.compaction.extension(self._transcript, config.model, self.overhead, cut, focus)
        if entries is None:
            return ""
        request = replace(self._request(config, entries), shown=False)
        if (reply := (yield from self._try(config.model, request, "summary"))) is None:
            return ""
        fault = Recovery().judge(replace(reply, may_be_unfinished=False), replace(config, output=None))
        return "" if fault or reply.calls or reply.stop != "end_turn" else reply.text

    def _summary(self, model: Model, requests: Iterator[ModelRequest], even_if_cut: bool) -> Flow[str]:
        reply = yield from self._first_that_fits(model, requests)
        if not reply.text.strip():
            raise ModelError(ModelFailure("The model wrote an empty summary."))
        if reply.stop == "refusal":
            raise ModelError(ModelFailure("The model refused to write a summary."))
        if reply.stop == "max_tokens":
            cut_off = "The summary was cut off at the model's limit of output tokens."
            self.compaction.cuts_summaries = True
            if not even_if_cut:
                raise ModelError(ModelFailure(cut_off))
            yield events.Notice("warning", cut_off)
        return reply.text

    def _first_that_fits(self, model: Model, requests: Iterator[ModelRequest]) -> Flow[ModelReply]:
        request = next(requests)
        while True:
            try:
                return (yield from self._ask(model, request, "summary"))
            except ModelError as error:
                if error.kind not in ("overflow", "too_large") or (shorter := next(requests, None)) is None:
                    raise
                request = shorter

    def _try(self, model: Model, request: ModelRequest, purpose: Purpose) -> Flow[ModelReply | None]:
        """Ask, and return None if the provider refuses the request for what it holds."""
        try:
            return (yield from self._ask(model, request, purpose))
        except ModelError as error:
            if error.kind == "other":
                raise
            return None

    def _ask(self, model: Model, request: ModelRequest, purpose: Purpose) -> Flow[ModelReply]:
        meter = self._conversation.meter
        self._conversation.token.raise_if_cancelled()
        if stopped := self._transcript.stopped:
            raise AnvilError(f"{_STOPPED} {stopped.cause}")
        meter.admit(model)
        if meter.dollars_left() < math.inf:
            request = replace(request, dollars_left=meter.dollars_left)
        exchange: Exchange = yield Ask(model, request, purpose)
        meter.add(exchange.usage)
        self._conversation.defer(ModelRequested(model.name, exchange.usage, purpose, exchange.duration_ms))
        if exchange.complete:
            return exchange.reply
        if exchange.reply.text and purpose != "summary":
            self._conversation.defer(Replied(exchange.reply))
        if exchange.failure and exchange.failure.kind == "stopped":
            yield from self._conversation.record(Stopped(exchange.failure.message))
            raise AnvilError(f"{_STOPPED} {exchange.failure.message}")
        if exchange.failure:
            meter.stop_if_spent()  # As that kept it from being tried again.
            raise ModelError(exchange.failure)
        raise CancelledError
