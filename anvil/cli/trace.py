"""``anvil trace``."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, TextIO

import anvil
from anvil.cli.terminal import complain, one_line, save_page
from anvil.timeline.folding import Reader, fold
from anvil.timeline.page import page

LONGEST_TEXT = 500
LONGEST_LINE = 64 << 20


def show_trace(flags: Mapping[str, Any]) -> int:
    file, html = flags["file"], flags.get("html")
    try:
        with open(file, encoding="utf-8-sig", errors="replace") as opened:
            charts = fold(reader := Reader(_lines(opened)))
    except OSError as error:
        raise anvil.UsageError(f"The trace cannot be read: {error}") from None
    if reader.skipped:
        complain(f"{file}: lines skipped as torn, unknown or malformed: {reader.skipped:,}")
    if html is None:
        from rich.console import Console

        from anvil.timeline.text import lines

        console = Console()
        for line in lines(charts, console.width, _shown):
            console.print(line)
    elif os.path.exists(html) and os.path.samefile(file, html):
        raise anvil.UsageError(f"{html} is the trace itself. Give --html another file.")
    else:
        save_page(page(charts, _shown), html)
    return 0


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(LONGEST_LINE + 1):
        if len(line) > LONGEST_LINE:
            raise anvil.UsageError(
                f"{file.name} is no trace: it has a line of over {LONGEST_LINE >> 20} MiB."
            )
        yield line


def _shown(text: str) -> str:
    return one_line(text[:LONGEST_TEXT] + ("…" if len(text) > LONGEST_TEXT else ""))
