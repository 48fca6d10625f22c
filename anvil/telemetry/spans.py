"""Turns the trace records of one prompt into spans, named as the GenAI semantic conventions name them."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from anvil.core.redaction import Redactor
from anvil.core.results import storable
from anvil.core.values import Outcome, Usage
from anvil.engine.effects import Exchange
from anvil.engine.step import Call
from anvil.telemetry import messages
from anvil.version import VERSION

SCOPE = "anvil"
CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

_PROVIDERS = {"gemini": "gcp.gemini", "mistral": "mistral_ai", "xai": "x_ai"}


def has_provider() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


class PromptSpans:
    """The spans of one prompt. Make it in the caller's context; then any thread may add records."""

    def __init__(self, session_id: str, redact: Redactor) -> None:
        self._tracer = trace.get_tracer(SCOPE, VERSION)
        self._session_id = session_id
        self._redact = redact
        self._captures = os.environ.get(CAPTURE_CONTENT, "").lower() in (
            "true",
            "span_only",
            "span_and_event",
        )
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

    def add(self, kind: str, lane: str | None, content: Any, fields: Mapping[str, Any]) -> None:
        with self._lock:
            match kind:
                case "prompt_start":
                    span = self._start_agent(None, "anvil", None)
                    if self._captures and content:
                        self._set_content(span, messages.of_prompt(content))
                case "lane_start":
                    span = self._start_agent(lane, fields["agent"], self._calls.get(fields["call_id"]))
                    self._set(span, {"anvil.lane.id": lane, "anvil.lane.attempt": fields["attempt"]})
                    self._set_content(span, {"anvil.lane.description": fields["description"]})
                case "prompt_end" | "lane_end":
                    self._end_agent(lane, fields["stop"], fields["error"], content)
                case "llm_request":
                    span = self._start_request(lane, fields["model"], fields["purpose"])
                    if self._captures:
                        self._set_content(span, messages.of_request(content))
                case "llm_retry":
                    facts = {
                        "anvil.retry.attempt": fields["attempt"],
                        "anvil.retry.delay_ms": fields["delay_ms"],
                    }
                    self._requests[lane].add_event("retry", facts)
                case "llm_response" | "llm_error":
                    self._end_request(lane, content, fields.get("error"))
                case "call_start":  # It comes in the context that the call runs in, and that ends with it.
                    context.attach(trace.set_span_in_context(self._start_call(lane, content)))
                case "tool_timing":
                    self._end_call(lane, *content)
                case "returned":
                    self._calls[fields["call_id"]].add_event("returned", {"anvil.repair": fields["repair"]})
                case "check" | "landing":
                    self._add_finished(kind, lane, fields)

    def _start_agent(self, lane: str | None, name: str, parent: Span | None) -> Span:
        span = self._agents[lane] = self._start(f"invoke_agent {name}", parent, "invoke_agent")
        self._usage[lane] = Usage()
        self._set(span, {"gen_ai.agent.name": name})
        return span

    def _end_agent(self, lane: str | None, stop: str, error: str | None, answer: str | None) -> None:
        span = self._agents[lane]
        self._set(span, {"gen_ai.response.finish_reasons": [stop], **_of_usage(self._usage[lane])})
        if self._captures and answer:
            self._set_content(span, messages.of_answer(answer, stop))
        if lane is None:  # A cancel can leave a change in the merge queue, and so its call open.
            for unfinished in self._open[:0:-1]:
                self._end(unfinished, "cancelled")
        self._end(span, stop if stop != "end_turn" else "failed" if error else None, error)

    def _start_request(self, lane: str | None, model: str, purpose: str) -> Span:
        provider, _, name = model.partition("::")
        span = self._requests[lane] = self._start(f"chat {name}", self._agents[lane], "chat")
        facts = {"gen_ai.provider.name": _PROVIDERS.get(provider, provider), "gen_ai.request.model": name}
        self._set(span, {**facts, "anvil.request.purpose": purpose})
        self._set(self._agents[lane], facts)
        return span

    def _end_request(self, lane: str | None, exchange: Exchange, error: str | None) -> None:
        span, reply = self._requests.pop(lane), exchange.reply
        for owner in {None, lane}:
            self._usage[owner] += exchange.usage
        self._set(span, _of_usage(exchange.usage))
        if error is None:
            self._set(span, {"gen_ai.response.finish_reasons": [messages.finish_reason(reply)]})
            if self._captures:
                self._set_content(span, messages.of_reply(reply))
        self._end(span, error and ("model_error" if exchange.failure else "cancelled"), error)

    def _start_call(self, lane: str | None, call: Call) -> Span:
        card = call.card
        name = card.tool if call.tool else "unknown"  # A name that the model made up is content.
        span = self._calls[card.id] = self._start(f"execute_tool {name}", self._agents[lane], "execute_tool")
        self._set(span, {"gen_ai.tool.name": name, "gen_ai.tool.call.id": card.id})
        self._set_content(span, {"gen_ai.tool.call.arguments": call.arguments})
        return span

    def _end_call(self, lane: str | None, call: Call, outcome: Outcome | None) -> None:
        """End a call's span, unless it has no outcome because its change waits in the merge queue."""
        if outcome is None:
            return
        started = self._calls.get(call.card.id)
        span = started or self._start_call(lane, call)
        self._set(span, {"anvil.change.status": outcome.change.status if outcome.change else None})
        self._set_content(span, {"gen_ai.tool.call.result": outcome.text})
        cause = "denied" if outcome.denied and not started else "tool_error"
        self._end(span, cause if outcome.failed else None)

    def _add_finished(self, kind: str, lane: str | None, fields: Mapping[str, Any]) -> None:
        parent = self._calls.get(fields.get("call_id", "")) or self._agents[lane]
        span = self._start(kind, parent, None, time.time_ns() - round(fields["duration_ms"] * 1e6))
        status = fields["status"]
        self._set(span, {f"anvil.{kind}.status": status})
        self._set_content(span, {"anvil.check.command": fields.get("command")})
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
        span.set_attributes(
            {key: self._redact.value(each) for key, each in facts.items() if each is not None}
        )

    def _set_content(self, span: Span, content: Mapping[str, object]) -> None:
        if self._captures:
            clean = {key: self._redact.value(each) for key, each in content.items() if each is not None}
            span.set_attributes({key: messages.as_text(each) for key, each in clean.items()})


def _of_usage(usage: Usage) -> dict[str, object]:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "anvil.usage.cost_usd": usage.cost_usd,
    }
