"""Sets up Anvil's own process, runs the command that the flags name, and exits with its code.

A program that embeds Anvil does none of this.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TextIO

import anvil
from anvil.acp.rpc import write_some
from anvil.cli import flags
from anvil.cli.exits import exit_now
from anvil.cli.terminal import complain, show_diagnostics
from anvil.core.errors import explain


def run_and_exit() -> NoReturn:
    _prepare_streams()
    show_diagnostics()
    try:
        code = _run(flags.parse(sys.argv[1:]))
    except (anvil.AnvilError, OSError, RuntimeError) as error:
        code = _report(error)
    except KeyboardInterrupt:
        code = 130
    except SystemExit as leaving:  # From --help, or a mistake in the flags.
        code = int(leaving.code or 0)
    try:
        sys.stdout.flush()
    except OSError as error:
        code = code or _report(error)
    exit_now(code)  # All is closed by now. A thread stuck in a DNS look-up must not hold up the exit.


def _report(error: Exception) -> int:
    if not isinstance(error, BrokenPipeError):  # The reader has had enough.
        complain(explain(error))
    return 2 if isinstance(error, anvil.UsageError | anvil.ConfigError) else 1


def _run(given: Mapping[str, Any]) -> int:
    module, _, function = given["handler"].partition(":")
    handler: Callable[[Mapping[str, Any]], int] = getattr(importlib.import_module(module), function)
    gc.freeze()  # What has been imported by now stays for good, so the collector need never look at it.
    gc.set_threshold(10_000)
    gc.enable()
    with exporting_spans():
        return handler(given)


def exporting_spans() -> contextlib.AbstractContextManager[None]:
    """Send spans to a collector while the block runs. Without an ``OTEL_*`` variable, load nothing."""
    if not any(name.startswith("OTEL_") for name in os.environ):
        return contextlib.nullcontext()
    from anvil.telemetry.export import exporting

    return exporting()


def _prepare_streams() -> None:
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:  # It was closed, and the next file to be opened would take its place.
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode, closefd=False))
    sys.stdout = _reopened(sys.stdout, "replace", by_line=sys.stdout.isatty())
    sys.stderr = _reopened(sys.stderr, "backslashreplace", by_line=True)


def _reopened(stream: TextIO, errors: str, *, by_line: bool) -> TextIO:
    """Reopen with a buffer. Under PYTHONUNBUFFERED, the rest of a write that a signal cuts short is lost."""
    raw = _PatientFile(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, errors, line_buffering=by_line)


class _PatientFile(io.FileIO):
    def write(self, data: Any, /) -> int:
        return write_some(self.fileno(), data)
