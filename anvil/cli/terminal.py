"""The output that several commands share: text made safe to show, diagnostics, diffs and saved pages."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import msgspec

import anvil

Lines = Iterator[tuple[str, str]]  # Each line of text, with its style for rich.

PLAN_MARKS = {"pending": "[ ]", "in_progress": "[>]", "completed": "[x]"}

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
# Control characters other than newline and tab, the marks that reverse text, and lone surrogates.
_ACTIVE = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
_logged_early: deque[str] = deque(maxlen=100)
_STYLES = {"+": "green", "-": "red", "@": "cyan", "\\": "dim"}


def inert(text: str) -> str:
    """Replace each character that would act on a terminal with its escape, such as ``\\x1b``."""
    return re.sub(_ACTIVE, lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return inert(" ".join(text.split()))


def json_line(value: object) -> str:
    """Encode JSON, and also escape the characters at which readers split lines or that act on a terminal."""
    bare = "[\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
    return re.sub(bare, lambda found: f"\\u{ord(found[0]):04x}", msgspec.json.encode(value).decode())


def complain(text: str) -> None:
    to_stderr(f"anvil: {one_line(text)}")


def to_stderr(line: str) -> None:
    with contextlib.suppress(OSError):  # The work goes on, even with its log on a full disk.
        print(line, file=sys.stderr, flush=True)


def was_logged(notice: str) -> bool:
    """Whether a notice has been shown already, as an MCP server's trouble is when it arises."""
    return notice in _logged_early


class _Diagnostics(logging.Handler):
    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__()
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != "anvil":  # The libraries' own logs hold tracebacks and say nothing new.
            return
        text = record.getMessage()
        if hasattr(record, "precedes_notice"):
            _logged_early.append(text)
        elif was_logged(text):
            return
        self._write(text)


def show_diagnostics(write: Callable[[str], object] = complain) -> None:
    logging.basicConfig(handlers=[_Diagnostics(write)], force=True)


def cost(usage: anvil.Usage) -> str:
    if usage.cost_usd is None and usage != anvil.Usage():
        return "cost unknown"
    dollars = usage.cost_usd or 0
    return f"${dollars:,.4f}" if 0 < dollars < 1 else f"${dollars:,.2f}"


def attached(part: anvil.Image | anvil.Resource) -> str:
    return f"[attached: {part.media_type if isinstance(part, anvil.Image) else part.name or part.uri}]"


def spinner(now: float) -> str:
    return _SPINNER[int(now * 10) % len(_SPINNER)]


def diff_lines(diff: anvil.Diff) -> Lines:
    """Yield a unified diff, made inert. Hunks are numbered as in the file."""
    from anvil.workspace.diffs import hunks

    ends_differ = diff.old is not None and ("\r\n" in diff.old) != ("\r\n" in diff.new)
    yield f"--- {'/dev/null' if diff.old is None else inert(diff.path)}", "bold"
    yield f"+++ {inert(diff.path)}", "bold"
    for line in hunks(diff):
        text = inert(line.removesuffix("\n")) if ends_differ else inert(line).removesuffix("\n")
        yield text, _STYLES.get(line[0], "")


def numbered_diff(diff: anvil.Diff, cwd: Path | None) -> Lines:
    """As ``diff_lines``, under one relative path and with each line's number in place of the headers."""
    yield inert(diff.path.removeprefix(f"{cwd}/")) + (" (new file)" if diff.old is None else ""), "bold"
    ends = (diff.old_line + (diff.old or "").count("\n"), diff.new_line + diff.new.count("\n"))
    width, old, new = len(str(max(ends))), 0, 0
    for index, (line, style) in enumerate(list(diff_lines(diff))[2:]):
        if line.startswith("@"):
            old, new = map(int, re.findall(r"[-+](\d+)", line))
            yield from [(f"{'⋮':>{width}}", "dim")] if index else ()
        elif line.startswith("\\"):
            yield f"{'':>{width}} {line}", style
        else:
            yield f"{old if line.startswith('-') else new:>{width}} {line}", style
            old, new = old + (line[0] != "+"), new + (line[0] != "-")


def save_page(lines: Iterable[str], path: str) -> None:
    """Write the page of ``--html``. It holds what a session or a trace does, so it starts as private."""
    try:
        with open(path, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as out:
            out.writelines(f"{line}\n" for line in lines)
    except OSError as error:
        raise anvil.UsageError(f"The page cannot be written: {error}") from None
