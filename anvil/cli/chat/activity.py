"""What is going on now: a row for each open call and lane, and the end of a running command's output."""

from __future__ import annotations

import time
from collections.abc import Iterator

import anvil
from anvil.cli.terminal import inert, one_line, spinner
from anvil.open_calls import OpenCalls

OUTPUT_LINES = 5

Row = tuple[str, str]  # A style of prompt_toolkit's, and one line.

FAINT = "ansibrightblack"


class Activity:
    """The rows that show the running prompt."""

    def __init__(self, open_calls: OpenCalls) -> None:
        self._open = open_calls
        self.steering: list[str] = []  # Typed, and not yet with the model.
        self._since = time.monotonic()
        self._thought = self._notice = self._step = ""

    def show(self, event: anvil.Event) -> None:
        match event:
            case anvil.ThoughtDelta(text=text, lane=None):
                self._thought = (self._thought + text)[-60:]
            case anvil.TextDelta() | anvil.UsageUpdated(lane=None):
                self._thought = self._notice = ""
            case anvil.Notice(level="progress", text=text):
                self._notice = text
            case anvil.PlanUpdated(steps=steps, lane=None):
                self._step = next((step.step for step in steps if step.status == "in_progress"), "")
            case anvil.PromptSteered() if self.steering:
                del self.steering[0]

    def rows(self, asked_about: str | None = None) -> Iterator[Row]:
        """The call ``asked_about`` has no row, since its question stands just above."""
        now = time.monotonic()
        yield from (("bold", f"↳ {one_line(text[:200])}") for text in self.steering)
        calls = [call for call in self._open.calls.values() if call.queued.lane is None]
        for call in sorted(calls, key=lambda call: call.since is None):
            title = one_line(self._open.title(call.queued, None))
            if call.since is None and call.queued.call_id == asked_about:
                continue
            if call.since is None:
                yield FAINT, f"  queued {title}"
                continue
            clock = f"{spinner(now)} {now - call.since:3.0f}s"
            lanes = [lane for lane in call.lanes if lane.is_running]
            for lane in lanes:
                counts = f"calls: {lane.calls}, tokens: {lane.tokens:,}"
                short = one_line(self._open.title(call.queued, None, 50))
                doing = (
                    lane.current.queued.title if lane.current else "repairing" if call.repairs else "thinking"
                )
                yield "ansicyan", f"{clock} {short} · {counts} · {one_line(doing[:200])}"
                yield from _output(lane.current.output if lane.current else "", 1)
            if not lanes:
                yield "ansicyan", f"{clock} {title}"
                yield from _output(call.output, OUTPUT_LINES)
        if not calls:
            doing = self._notice or self._thought or self._step or "Working (Esc cancels)"
            yield FAINT, f"{spinner(now)} {now - self._since:3.0f}s {one_line(doing)}"


def _output(text: str, most: int) -> Iterator[Row]:
    lines = text.rstrip().split("\n")[-most:] if text else ()
    return ((FAINT, f"       {inert(line[:500]).expandtabs(4)}") for line in lines)
