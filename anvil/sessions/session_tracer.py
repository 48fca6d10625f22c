"""Hands what happens in a session to the trace file, and to OpenTelemetry if the process has set that up."""

from __future__ import annotations

import logging
import sys
from typing import TYPE_CHECKING

from anvil.actors.context import Caller
from anvil.actors.messages import CallTimed, RaceEnded, StepTimed, Traced
from anvil.core import events
from anvil.core.errors import explain
from anvil.core.model import Retrying
from anvil.core.prompt import Prompt
from anvil.core.records import Resumed
from anvil.engine.conversation import Ask, Exchange
from anvil.sessions.runtime_services import RuntimeServices

if TYPE_CHECKING:
    from anvil.telemetry.spans import PromptSpans

logger = logging.getLogger("anvil")


class SessionTracer:
    """Takes each event of a session, and the timings that no front end shows. Any thread may call it."""

    def __init__(self, runtime: RuntimeServices, session_id: str, caller: Caller) -> None:
        self._runtime, self._session_id, self._caller = runtime, session_id, caller
        self._spans: PromptSpans | None = None

    def __call__(self, lane: str | None, fact: Traced) -> None:
        if self._runtime.trace and (line := _line(fact)):
            self._runtime.trace.add(self._session_id, line[0], lane, **line[1])
        try:
            if isinstance(fact, Prompt | Resumed):
                self._spans = self._caller.context.copy().run(self._new_spans)
            if spans := self._spans:
                spans.add(lane, fact)
        except Exception as error:  # The host's sampler or processor must not fail the prompt.
            logger.warning("A span could not be recorded: %s", explain(error))
        if isinstance(fact, events.PromptFinished):
            self._spans = None

    def _new_spans(self) -> PromptSpans | None:
        if "opentelemetry.trace" not in sys.modules:  # Then nobody can have set a provider.
            return None
        from anvil.telemetry.spans import PromptSpans, has_provider

        return PromptSpans(self._session_id, self._runtime.providers.redact) if has_provider() else None


def _line(fact: Traced) -> tuple[str, dict[str, object]] | None:
    """Return the type and the fields of a fact's line in the trace file, if it has one."""

    def fields(source: object, *names: str) -> dict[str, object]:
        return {name: getattr(source, name) for name in names}

    match fact:
        case Prompt() | Resumed():
            return "prompt_start", {}
        case Ask(model=model, purpose=purpose, request=request):
            return "llm_request", {"model": model.name, "purpose": purpose, "entries": len(request.entries)}
        case Retrying(attempt=attempt, delay=delay, cause=cause):
            return "llm_retry", {"attempt": attempt, "delay_ms": round(delay * 1000), "error": cause}
        case Exchange(complete=True, reply=reply, duration_ms=spent):
            return "llm_response", {
                "duration_ms": spent,
                "calls": len(reply.calls),
                **fields(reply, "stop", "usage"),
            }
        case Exchange():
            return "llm_error", fields(fact, "duration_ms", "error")
        case CallTimed(call=call, outcome=outcome):
            card = {"call_id": call.card.id, **fields(call.card, "tool", "title")}
            failed = {"failed": outcome is not None and outcome.failed}
            return "tool_timing", card | failed | fields(fact, "index", "queued_ms", "duration_ms")
        case StepTimed():
            return "step", fields(fact, "serial", "safe", "duration_ms")
        case events.LaneStarted():
            return "lane_start", fields(fact, "call_id", "agent", "description", "attempt")
        case events.LaneFinished():
            return "lane_end", {"stop": fact.stop_reason, **fields(fact, "usage", "error")}
        case events.CheckFinished(check=check):
            of_call = fields(fact, "call_id") if fact.call_id else {}
            return "check", fields(check, "command", "status") | fields(fact, "duration_ms") | of_call
        case events.ChangeSentBack():
            return "returned", fields(fact, "call_id", "repair", "reason")
        case RaceEnded():
            return "attempts", fields(fact, "call_id", "winner")
        case events.PromptFinished(result=result):
            return "prompt_end", {"stop": result.stop_reason, **fields(result, "usage", "error")}
    return None
