"""Shows on stderr how far a batch has come."""

from __future__ import annotations

import datetime
import sys
import time
from collections.abc import Mapping

from anvil.batch.messages import Status
from anvil.cli.terminal import complain, one_line, show_diagnostics

LINE_SECS = 30


def summary(counts: Mapping[Status, int], spent: float, running: int = 0) -> str:
    parts = [f"{counts['done']:,} done", f"{counts['failed']:,} failed"]
    parts += [f"{counts['skipped']:,} skipped"] if counts["skipped"] else []
    parts += [f"{running:,} running"] if running else []
    parts.append(f"{counts['pending'] - running:,} pending")
    if spent:  # Zero may only mean that the model has no known price.
        parts.append(f"${spent:,.2f}" if spent >= 0.1 else f"${spent:.4f}")
    return ", ".join(parts)


class Progress:
    """A line now and then, for a log."""

    def __init__(self, total: int) -> None:
        self._started = self._shown_at = time.monotonic()
        self._total = total  # Of this run. The jobs of earlier ones say nothing of the pace.

    def show(self, text: str, left: int) -> None:
        if (ended := self._total - left) > 0:
            seconds = round((time.monotonic() - self._started) / ended * left)
            text += f", {datetime.timedelta(seconds=seconds)} left"
        self._draw(text, ended)

    def close(self) -> None:
        """Give the terminal back."""

    def _draw(self, text: str, ended: int) -> None:
        if time.monotonic() > self._shown_at + LINE_SECS:
            self._shown_at = time.monotonic()
            complain(text)


class ProgressBar(Progress):
    """A bar, with warnings printed above it."""

    def __init__(self, total: int) -> None:
        from rich import progress
        from rich.console import Console

        super().__init__(total)
        console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = progress.BarColumn(), progress.TextColumn("{task.description}", markup=False)
        self._bar = progress.Progress(*columns, console=console, transient=True, refresh_per_second=4)
        self._task = self._bar.add_task("Starting", total=self._total)
        self._bar.start()
        show_diagnostics(lambda text: console.print(f"anvil: {one_line(text)}"))

    def close(self) -> None:
        show_diagnostics()
        self._bar.stop()

    def _draw(self, text: str, ended: int) -> None:
        self._bar.update(self._task, description=text, completed=ended)


def progress_for(total: int) -> Progress:
    return ProgressBar(total) if sys.stderr.isatty() else Progress(total)
