"""Sets up Anvil's own process and its standard streams. A program that embeds Anvil does none of this."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import sys
from typing import Any, TextIO

from anvil.acp.rpc import write_some


def begin() -> None:
    gc.disable()


def end() -> None:
    """What has been imported by now stays for good, so the garbage collector need never look at it."""
    gc.freeze()
    gc.set_threshold(10_000)
    gc.enable()


def exporting_spans() -> contextlib.AbstractContextManager[None]:
    """Send spans to a collector while the block runs. Without an ``OTEL_*`` variable, load nothing."""
    if not any(name.startswith("OTEL_") for name in os.environ):
        return contextlib.nullcontext()
    from anvil.telemetry.export import exporting

    return exporting()


def prepare_streams() -> None:
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # It was closed, and the next file to be opened would take its place.
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode, closefd=False))
    sys.stdout = _reopened(sys.stdout, "replace", by_line=sys.stdout.isatty())
    sys.stderr = _reopened(sys.stderr, "backslashreplace", by_line=True)


def _reopened(stream: TextIO, errors: str, *, by_line: bool) -> TextIO:
    """Always with a buffer: under PYTHONUNBUFFERED, the rest of a write that a signal cuts short is lost."""
    raw = _PatientFile(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, errors, line_buffering=by_line)


class _PatientFile(io.FileIO):
    def write(self, data: Any, /) -> int:
        return write_some(self.fileno(), data)
