"""Sends the spans of one of Anvil's own commands to a collector. A program that embeds Anvil does not."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from anvil.version import VERSION

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

logger = logging.getLogger("anvil")

FLUSH_SECS = 3


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Export while the block runs, if the ``OTEL_*`` variables say where. A fault is only a warning."""
    provider = None
    try:
        provider = _start() if _is_wanted() else None
    except ImportError:
        logger.warning("No spans are sent, because Anvil was installed without its extra `otel`.")
    except Exception as error:
        logger.warning("No spans are sent: %s", error)
    try:
        yield
    finally:
        if provider:
            _flush(provider)


def _otlp(name: str) -> str:
    """Return an option of the exporter. The variable for traces wins over the one for all signals."""
    values = (os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}{name}", "").strip() for signal in ("TRACES_", ""))
    return next(filter(None, values), "")


def _is_wanted() -> bool:
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").replace(",", " ").lower().split() or ["otlp"]
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    return bool(_otlp("ENDPOINT")) and "otlp" in exporters and not is_disabled


def _start() -> TracerProvider:
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    from anvil.telemetry.spans import SCOPE

    class OwnSpansOnly(TracerProvider):
        """Libraries such as ``mcp`` trace too, and put the text of errors in their spans."""

        def get_tracer(self, instrumenting_module_name: str, *args: Any, **kwargs: Any) -> trace.Tracer:
            if instrumenting_module_name != SCOPE:
                return trace.NoOpTracer()
            return super().get_tracer(instrumenting_module_name, *args, **kwargs)

    if (protocol := _otlp("PROTOCOL")) not in ("", "http/protobuf"):
        raise ValueError(f"the OTLP protocol is set to {protocol!r:.40}, but Anvil sends only http/protobuf.")
    if not _otlp("ENDPOINT").lower().startswith(("http://", "https://")):
        raise ValueError("the OTLP endpoint must start with http:// or https://.")
    logging.getLogger("opentelemetry").addHandler(_Relay(logging.ERROR))
    resource = Resource.create({"service.name": "anvil", "service.version": VERSION})
    provider = OwnSpansOnly(resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    return provider


def _flush(provider: TracerProvider) -> None:
    """The exporter retries for longer than a command should wait, so it does that on another thread."""
    flushing = threading.Thread(target=provider.shutdown, name="anvil-spans", daemon=True)
    with contextlib.suppress(RuntimeError):  # The process can have no more threads.
        flushing.start()
        flushing.join(FLUSH_SECS)
    if flushing.is_alive():
        logger.warning(
            "Some spans were not sent, because the collector did not take them in %d s.", FLUSH_SECS
        )


class _Relay(logging.Handler):
    """Shows the SDK's errors as Anvil's diagnostics, which are redacted and have no traceback."""

    def emit(self, record: logging.LogRecord) -> None:
        logger.warning("OpenTelemetry: %s", record.getMessage())
