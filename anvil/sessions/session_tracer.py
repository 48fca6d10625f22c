"""Hands a session's trace records to the trace file, and to OpenTelemetry if the process has set that up."""

from __future__ import annotations

import logging
import sys
from typing import TYPE_CHECKING

from anvil.actors.context import Caller
from anvil.core.errors import explain
from anvil.sessions.runtime_services import RuntimeServices

if TYPE_CHECKING:
    from anvil.telemetry.spans import PromptSpans

logger = logging.getLogger("anvil")

_ONLY_FOR_SPANS = ("call_start", "landing")


class SessionTracer:
    """Implements ``Tracer``."""

    def __init__(self, runtime: RuntimeServices, session_id: str, caller: Caller) -> None:
        self._runtime = runtime
        self._session_id = session_id
        self._caller = caller
        self._spans: PromptSpans | None = None

    def __call__(self, kind: str, lane: str | None, /, content: object = None, **fields: object) -> None:
        if self._runtime.trace and kind not in _ONLY_FOR_SPANS:
            self._runtime.trace.add(self._session_id, kind, lane, **fields)
        try:
            if kind == "prompt_start":
                self._spans = self._caller.context.copy().run(self._new_spans)
            if spans := self._spans:
                spans.add(kind, lane, content, fields)
        except Exception as error:  # The host's sampler or processor must not fail the prompt.
            logger.warning("A span could not be recorded: %s", explain(error))
        if kind == "prompt_end":
            self._spans = None

    def _new_spans(self) -> PromptSpans | None:
        if "opentelemetry.trace" not in sys.modules:  # Then nobody can have set a provider.
            return None
        from anvil.telemetry.spans import PromptSpans, has_provider

        return PromptSpans(self._session_id, self._runtime.providers.redact) if has_provider() else None
