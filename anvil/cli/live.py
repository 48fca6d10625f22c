"""What ``anvil -p`` shows on a terminal: each open card and lane, live, and the questions."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

import anvil
from anvil.cli import question
from anvil.cli.progress import Progress
from anvil.cli.terminal import Lines, inert, one_line, show_diagnostics, spinner

MAX_ROWS = 20
OUTPUT_ROWS = 5


class LiveProgress(Progress):
    """Progress that only the main thread redraws. Another could erase lines that were just written."""

    tick_secs = 0.1

    def __init__(self, is_cancelled: Callable[[], bool]) -> None:
        super().__init__()
        self._is_cancelled = is_cancelled
        self._diagnostics: deque[str] = deque(maxlen=1000)
        self._waiting_since, self._drawn_at = time.monotonic(), 0.0
        self._console = Console(stderr=True)
        self._live = self._start_live()
        show_diagnostics(self._diagnostics.append)

    def show(self, event: anvil.Event) -> None:
        if isinstance(event, anvil.CallFinished):
            self._waiting_since = time.monotonic()
        super().show(event)

    def refresh(self) -> None:
        while self._diagnostics:
            self._write(f"anvil: {one_line(self._diagnostics.popleft())}", "yellow")
        if (now := time.monotonic()) - self._drawn_at >= self.tick_secs:
            self._drawn_at = now
            rows = list(self._rows(now))[: min(MAX_ROWS, max(self._console.height - 2, 1))]
            texts = (Text(text, style, no_wrap=True, overflow="ellipsis") for text, style in rows)
            self._live.update(Group(*texts), refresh=True)

    def ask(self, request: anvil.PermissionRequested) -> tuple[str, str | None]:
        if not sys.stdin.isatty():
            return super().ask(request)
        self._live.stop()
        details = question.details(request, self._title(request.call, request.lane))
        answer = question.ask(
            self._styled(Text().join(Text(line, style) + "\n" for line, style in details)),
            self._styled(Text(f"Allow? {'  '.join(question.choices(request))}: ", "bold")),
            lambda line: question.understand(request, line),
            self._is_cancelled,
        )
        self._live = self._start_live()
        return answer or ("reject", None)

    def close(self) -> None:
        show_diagnostics()
        self.refresh()
        self._live.stop()

    def _start_live(self) -> Live:
        live = Live(console=self._console, transient=True, auto_refresh=False, redirect_stdout=False)
        live.start()
        return live

    def _rows(self, now: float) -> Lines:
        calls = self._open.calls.values()
        started = sorted((call for call in calls if call.since), key=lambda call: call.since or 0)
        for call in started:
            title = self._title(call.queued, call.queued.lane)
            yield f"{spinner(now)} {now - (call.since or 0):4.0f}s {title}", "cyan"
            for line in call.output.rstrip().splitlines()[-max(OUTPUT_ROWS // len(started), 1) :]:
                yield f"        {inert(line.rstrip()[:500]).expandtabs(4)}", "dim"
        if started:  # Or else the first call is about to start, or to ask in full.
            waiting = (call.queued for call in calls if not call.since)
            yield from ((f"queued  {self._title(call, call.lane)}", "dim") for call in waiting)
        else:
            tail = one_line("".join(self._message[-50:]))[-max(self._console.width - 10, 10) :]
            doing = "Working" if calls else tail or "Waiting for the model"
            yield f"{spinner(now)} {now - self._waiting_since:4.0f}s {doing}", "dim"

    def _styled(self, text: Text) -> str:
        with self._console.capture() as captured:
            self._console.print(text, end="", soft_wrap=True)
        return captured.get()

    def _write(self, text: str, style: str) -> None:
        self._console.print(Text(text, style), soft_wrap=True)
