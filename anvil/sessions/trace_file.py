"""Writes the trace: one JSON object a line, from a thread of its own."""

from __future__ import annotations

import logging
import os
import queue
import threading
import time

import msgspec

from anvil.core.errors import ConfigError
from anvil.core.redaction import Redactor

logger = logging.getLogger("anvil")


class TraceFile:
    def __init__(self, path: str, redact: Redactor) -> None:
        try:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
            if os.path.isfile(path):
                os.fchmod(self._descriptor, 0o600)
        except OSError as error:
            raise ConfigError(
                f"The trace (--trace-jsonl, ANVIL_TRACE_JSONL) cannot be written: {error}"
            ) from None
        self._path = path
        self._redact = redact
        self._records: queue.SimpleQueue[dict[str, object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._write_all, name="anvil-trace", daemon=True)
        self._thread.start()

    def add(self, session_id: str, kind: str, lane: str | None, /, **fields: object) -> None:
        self._records.put(
            {"type": kind, "timestamp": time.time(), "session_id": session_id, "lane": lane, **fields}
        )

    def close(self) -> None:
        self._records.put(None)
        self._thread.join()
        os.close(self._descriptor)

    def _write_all(self) -> None:
        warned = False
        for record in iter(self._records.get, None):
            clean = self._redact.value(record)
            try:
                # One write for each line keeps lines whole when several processes share the file.
                os.write(self._descriptor, msgspec.json.encode(clean) + b"\n")
            except (OSError, UnicodeError) as error:
                if not warned:
                    logger.warning("%s: the trace is incomplete: %s", self._path, error)
                warned = True
