"""Turns what happens in one prompt into spans, with the names and messages of the GenAI conventions."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from anvil.actors.messages import CallTimed, LandingTimed, Traced
from anvil.core import events
from anvil.core.model import Retrying
from anvil.core.prompt import Prompt, parts_of
from anvil.core.records import Resumed
from anvil.core.redaction import Redactor
from anvil.core.results import storable
from anvil.core.values import Entry, Image, ModelReply, Outcome, Part, Usage, UserMessage
from anvil.engine.conversation import Ask, Exchange
from anvil.engine.step import Call
from anvil.version import VERSION

SCOPE = "anvil"
CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

_PROVIDERS = {"gemini": "gcp.gemini", "mistral": "mistral_ai", "xai": "x_ai"}
_FINISH_REASONS = {"end_turn": "stop", "max_tokens": "length", "refusal": "content_filter"}

_Json = dict[str, object]


def has_provider() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


class PromptSpans:
    """The spans of one prompt. Make it in the caller's context; then any thread may add facts."""

    def __init__(self, session_id: str, redact: Redactor) -> None:
        self._tracer = trace.get_tracer(SCOPE, VERSION)
        self._session_id, self._redact = session_id, redact
        capture = os.environ.get(CAPTURE_CONTENT, "").lower()
        self._captures = capture in ("true", "span_only", "span_and_event")
        self._outer = context.get_current()
        if not trace.get_current_span().get_span_context().is_valid:
            carrier = {name: os.environ.get(name.upper(), "") for name in ("traceparent", "tracestate")}
            self._outer = TraceContextTextMapPropagator().extract(carrier, self._outer)
        self._lock = threading.Lock()
        self._agents: dict[str | None, Span] = {}  # By lane, as are the requests and the usage.
        self._requests: dict[str | None, Span] = {}
        self._usage: dict[str | None, Usage] = {}
        self._calls: dict[str, Span] = {}  # An ended one stays, since its last check may be reported later.
        self._open: list[Span] = []

    def add(self, lane: str | None, fact: Traced) -> None:
        with self._lock:
            match fact:
                case Prompt() | Resumed():
                    span = self._start_agent(None, "anvil", None)
                    if self._captures and isinstance(fact, Prompt):
                        self._set_content(span, {"gen_ai.input.messages": [_from_user(parts_of(fact))]})
                case events.LaneStarted():
                    span = self._start_agent(lane, fact.agent, self._calls.get(fact.call_id))
                    self._set(span, {"anvil.lane.id": lane, "anvil.lane.attempt": fact.attempt})
                    self._set_content(span, {"anvil.lane.description": fact.description})
                case events.LaneFinished():
                    self._end_agent(lane, fact.stop_reason, fact.error)
                case events.PromptFinished(result=result):
                    self._end_agent(lane, result.stop_reason, result.error, result.text)
                case Ask():
                    self._start_request(lane, fact)
                case Retrying(attempt=attempt, delay=delay):
                    facts = {"anvil.retry.attempt": attempt, "anvil.retry.delay_ms": round(delay * 1000)}
                    self._requests[lane].add_event("retry", facts)
                case Exchange():
                    self._end_request(lane, fact)
                case Call():  # It comes in the context that the call runs in, and that ends with it.
                    context.attach(trace.set_span_in_context(self._start_call(lane, fact)))
                case CallTimed(call=call, outcome=Outcome() as outcome):
                    self._end_call(lane, call, outcome)
                case events.ChangeSentBack():
                    self._calls[fact.call_id].add_event("returned", {"anvil.repair": fact.repair})
                case events.CheckFinished(check=check):
                    self._add_finished("check", lane, fact, check.status, check.command)
                case LandingTimed():
                    self._add_finished("landing", lane, fact, fact.status, None)

    def _start_agent(self, lane: str | None, name: str, parent: Span | None) -> Span:
        span = self._agents[lane] = self._start(f"invoke_agent {name}", parent, "invoke_agent")
        self._usage[lane] = Usage()
        self._set(span, {"gen_ai.agent.name": name})
        return span

    def _end_agent(self, lane: str | None, stop: str, error: str | None, answer: str = "") -> None:
        span = self._agents[lane]
        self._set(span, {"gen_ai.response.finish_reasons": [stop], **_of_usage(self._usage[lane])})
        if self._captures and answer:
            self._set_content(span, _output(ModelReply(answer), _FINISH_REASONS.get(stop, stop)))
        if lane is None:  # A cancel can leave a change in the merge queue, and so its call open.
            for unfinished in self._open[:0:-1]:
                self._end(unfinished, "cancelled")
        self._end(span, stop if stop != "end_turn" else "failed" if error else None, error)

    def _start_request(self, lane: str | None, ask: Ask) -> None:
        provider, _, name = ask.model.name.partition("::")
        span = self._requests[lane] = self._start(f"chat {name}", self._agents[lane], "chat")
        facts = {"gen_ai.provider.name": _PROVIDERS.get(provider, provider), "gen_ai.request.model": name}
        self._set(span, {**facts, "anvil.request.purpose": ask.purpose})
        self._set(self._agents[lane], facts)
        if self._captures:
            system = [{"type": "text", "content": ask.request.system}]
            history = list(_history(ask.request.entries))
            self._set_content(span, {"gen_ai.system_instructions": system, "gen_ai.input.messages": history})

    def _end_request(self, lane: str | None, exchange: Exchange) -> None:
        span, reply, error = self._requests.pop(lane), exchange.reply, exchange.error
        for owner in {None, lane}:
            self._usage[owner] += exchange.usage
        self._set(span, _of_usage(exchange.usage))
        if error is None:
            reason = "tool_call" if reply.calls and reply.stop == "end_turn" else _FINISH_REASONS[reply.stop]
            self._set(span, {"gen_ai.response.finish_reasons": [reason]})
            if self._captures:
                self._set_content(span, _output(reply, reason))
        self._end(span, error and ("model_error" if exchange.failure else "cancelled"), error)

    def _start_call(self, lane: str | None, call: Call) -> Span:
        card = call.card
        name = card.tool if call.tool else "unknown"  # A name that the model made up is content.
        span = self._calls[card.id] = self._start(f"execute_tool {name}", self._agents[lane], "execute_tool")
        self._set(span, {"gen_ai.tool.name": name, "gen_ai.tool.call.id": card.id})
        self._set_content(span, {"gen_ai.tool.call.arguments": call.arguments})
        return span

    def _end_call(self, lane: str | None, call: Call, outcome: Outcome) -> None:
        started = self._calls.get(call.card.id)
        span = started or self._start_call(lane, call)
        self._set(span, {"anvil.change.status": outcome.change.status if outcome.change else None})
        self._set_content(span, {"gen_ai.tool.call.result": outcome.text})
        cause = "denied" if outcome.denied and not started else "tool_error"
        self._end(span, cause if outcome.failed else None)

    def _add_finished(
        self,
        kind: str,
        lane: str | None,
        fact: events.CheckFinished | LandingTimed,
        status: str,
        command: str | None,
    ) -> None:
        parent = self._calls.get(fact.call_id or "") or self._agents[lane]
        span = self._start(kind, parent, None, time.time_ns() - round(fact.duration_ms * 1e6))
        self._set(span, {f"anvil.{kind}.status": status})
        self._set_content(span, {"anvil.check.command": command})
        self._end(span, None if status in ("passed", "landed") else status)

    def _start(self, name: str, parent: Span | None, operation: str | None, at: int | None = None) -> Span:
        within = trace.set_span_in_context(parent, self._outer) if parent else self._outer
        kind = SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL
        facts = {"gen_ai.conversation.id": self._session_id}  # A sampler sees only what a span starts with.
        facts |= {"gen_ai.operation.name": operation} if operation else {}
        span = self._tracer.start_span(self._redact(storable(name)), within, kind, facts, start_time=at)
        self._open.append(span)
        return span

    def _end(self, span: Span, error_type: str | None, error: str | None = None) -> None:
        """End a span. The text of an error may quote a prompt or a file, so it counts as content."""
        if error_type:
            span.set_attribute("error.type", error_type)
            span.set_status(StatusCode.ERROR, self._redact(error) if error and self._captures else None)
        self._open.remove(span)
        span.end()

    def _set(self, span: Span, facts: Mapping[str, Any]) -> None:
        span.set_attributes(self._clean(facts))

    def _set_content(self, span: Span, content: Mapping[str, object]) -> None:
        if self._captures:
            span.set_attributes({key: _as_text(each) for key, each in self._clean(content).items()})

    def _clean(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self._redact.value(each) for key, each in facts.items() if each is not None}


def _of_usage(usage: Usage) -> dict[str, object]:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "anvil.usage.cost_usd": usage.cost_usd,
    }


def _output(reply: ModelReply, finish_reason: str) -> _Json:
    return {"gen_ai.output.messages": [{**_from_model(reply), "finish_reason": finish_reason}]}


def _as_text(value: object) -> str:
    """Return text as it is and anything else as JSON, since not every backend takes nested attributes."""
    return storable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _history(entries: Sequence[Entry]) -> Iterator[_Json]:
    for entry in entries:
        if isinstance(entry, UserMessage):
            yield _from_user(entry.parts)
            continue
        yield _from_model(entry.reply)
        for result in entry.results:
            part = {"type": "tool_call_response", "id": result.provider_call_id, "response": result.text}
            yield {"role": "tool", "parts": [part]}


def _from_user(parts: Sequence[Part]) -> _Json:
    texts = (f"[{part.media_type}]" if isinstance(part, Image) else part.text for part in parts)
    return {"role": "user", "parts": [{"type": "text", "content": text} for text in texts]}


def _from_model(reply: ModelReply) -> _Json:
    said = {"reasoning": reply.reasoning, "text": reply.text}
    parts = [{"type": kind, "content": text} for kind, text in said.items() if text]
    for call in reply.calls:
        parts.append({"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments})
    return {"role": "assistant", "parts": parts}
