"""What is printed for good, above the input: messages, finished calls, diffs, plans and notices."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.text import Text

import anvil
from anvil.cli.chat.markdown import MarkdownStream
from anvil.cli.result_json import error_of, kept_changes
from anvil.cli.terminal import PLAN_MARKS, attached, diff_lines, inert, one_line, was_logged
from anvil.open_calls import OpenCalls

MAX_DIFF_LINES = 60
MAX_OUTPUT_LINES = 8
MAX_ECHOED_LINES = 20
MAX_LINE = 1000

_PLAN_STYLES = {"pending": "", "in_progress": "bold", "completed": "dim"}


class Scrollback:
    """Turns events into text with escape codes, which waits here until the screen takes it."""

    def __init__(self) -> None:
        self._out = io.StringIO()
        self.console = Console(
            file=self._out,
            force_terminal=True,
            color_system="standard",
            markup=False,
            emoji=False,
            highlight=False,
        )
        self._markdown = MarkdownStream(self.console, self._write)
        self.open_calls = OpenCalls()
        self._reviewed: set[str] = set()  # Calls whose whole change was shown with a question.
        self._block = ""  # The kind of what was printed last. A blank line parts two kinds.

    def take(self) -> str:
        text = self._out.getvalue()
        self._out.seek(0)
        self._out.truncate()
        return text

    def unfinished(self) -> str:
        """The end of the row that the model is writing."""
        row = self._markdown.unfinished
        with self.console.capture() as captured:
            self.console.print(row[max(len(row) - self.console.width + 1, 0) :], end="", soft_wrap=True)
        return captured.get()

    def show(self, event: anvil.Event) -> None:
        call = self.open_calls.fold(event)
        match event:
            case anvil.TextDelta(text=text, lane=None):
                self._begin("message")
                self._markdown.add(text)
            case anvil.UsageUpdated(lane=None):  # The reply is over.
                self.end_message()
            case anvil.PromptSteered(text=text):
                self.echo([text])
            case anvil.CallFinished() if call:
                self._finished(call.queued, event)
            case anvil.ChangeSentBack() if call:
                self.note(one_line(f"{self.open_calls.title(call.queued, None)}: {call.repair}"), "yellow")
            case anvil.PlanUpdated(steps=steps, lane=None):
                marked = (
                    (f"{PLAN_MARKS[s.status]} {one_line(s.step)}", _PLAN_STYLES[s.status]) for s in steps
                )
                self.lines("plan", itertools.starmap(Text, marked))
            case anvil.Notice(level=level, text=text) if level != "progress" and not was_logged(text):
                self.note(text, "yellow" if level == "warning" else "dim")
            case anvil.PromptFinished(result=result):
                self.end_message()
                for line in kept_changes(result):
                    self.note(line, "yellow")
                if error := error_of(result):
                    self.note(error, "dim" if result.stop_reason == "cancelled" else "red")

    def end_message(self) -> None:
        if self._block == "message":
            self._begin("")

    def echo(self, content: Iterable[str | anvil.Image | anvil.Resource]) -> None:
        """What the user said."""
        text = "\n".join(part if isinstance(part, str) else attached(part) for part in content)
        lines = text.split("\n", MAX_ECHOED_LINES)
        if len(lines) > MAX_ECHOED_LINES:
            lines[-1] = f"... {lines[-1].count(chr(10)) + 1:,} more lines"
        marks = itertools.chain(["> "], itertools.repeat("  "))
        self._begin("")
        self.lines(
            "user", (Text(mark + _clipped(line), "bold") for line, mark in zip(lines, marks, strict=False))
        )

    def note(self, text: str, style: str = "dim") -> None:
        self.lines("note", [Text(inert(text), style)])

    def question(self, request: anvil.PermissionRequested, details: Iterable[Text]) -> None:
        self._reviewed.add(request.call.call_id)
        self._begin("")
        self.lines("call", details)

    def lines(self, kind: str, lines: Iterable[Text]) -> None:
        self._begin(kind)
        for line in lines:
            self._write(line)

    def _finished(self, call: anvil.CallQueued, event: anvil.CallFinished) -> None:
        was_reviewed = call.call_id in self._reviewed
        self._reviewed.discard(call.call_id)
        is_quiet = call.tool == "update_plan" or (event.lane and call.kind in ("read", "search", "fetch"))
        if is_quiet and (event.lane or not event.failed):
            return
        mark = ("✗ ", "red") if event.failed else ("✓ ", "green")
        self.lines("call", [Text.assemble(mark, one_line(self.open_calls.title(call, event.lane)))])
        if call.kind == "execute" or event.failed:
            lines = (event.text if call.kind == "execute" else event.cause or "").strip().split("\n")
            if (earlier := len(lines) - MAX_OUTPUT_LINES) > 0:
                lines = [lines[0], f"... {earlier:,} more lines", *lines[earlier + 1 :]]
            self.lines("call", (Text(f"  {_clipped(line)}", "dim") for line in lines))
        if not was_reviewed:
            changed = itertools.chain.from_iterable(map(diff_lines, event.diffs))
            shown = itertools.islice(changed, MAX_DIFF_LINES)
            self.lines("call", (Text(f"  {_clipped(line)}", style) for line, style in shown))
            if next(changed, None):
                self.lines("call", [Text("  ... /diff shows the rest", "dim")])

    def _begin(self, kind: str) -> None:
        if kind != self._block:
            self._markdown.finish()
            if kind:
                self._out.write("\n")
            self._block = kind

    def _write(self, shown: RenderableType) -> None:
        self.console.print(shown, soft_wrap=isinstance(shown, Text))


def _clipped(line: str) -> str:
    more = len(line) - MAX_LINE
    return inert(line[:MAX_LINE].removesuffix("\r")) + (f" ... {more:,} more characters" if more > 0 else "")
