"""Runs the command that the flags name, and turns how it ended into an exit code."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import anvil
from anvil.cli import flags, start_up
from anvil.cli.exits import exit_now
from anvil.cli.start_up import prepare_streams
from anvil.cli.terminal import complain, show_diagnostics
from anvil.core.errors import shortage


def run_and_exit() -> NoReturn:
    prepare_streams()
    show_diagnostics()
    try:
        code = _run(flags.parse(sys.argv[1:]))
    except (anvil.UsageError, anvil.ConfigError) as error:
        complain(str(error))
        code = 2
    except anvil.AnvilError as error:
        complain(str(error))
        code = 1
    except (OSError, RuntimeError) as error:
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
        complain(shortage(error) or f"{type(error).__name__}: {error}")
    return 1


def _run(given: Mapping[str, Any]) -> int:
    """Each command is imported only when it is run."""
    module, _, function = given["handler"].partition(":")
    handler = getattr(importlib.import_module(module), function)
    start_up.end()
    with start_up.exporting_spans():
        code: int = handler(given)
    return code
