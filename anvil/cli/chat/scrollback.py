"""What is printed for good, above the input: messages, finished calls, diffs, plans and notices."""

from __future__ import annotations

import io
import itertools
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.console import Console, RenderableType
from rich.text import Text

import anvil
from anvil.cli.chat.markdown import MarkdownStream
from anvil.cli.question import details
from anvil.cli.result_json import error_of, kept_changes
from anvil.cli.terminal import PLAN_MARKS, attached, inert, numbered_diff, one_line, was_logged
from anvil.open_calls import OpenCalls

USER_TOOL = "!"  # The tool in the events of the user's own command.
MAX_DIFF_LINES = 60
MAX_OUTPUT_LINES = 8
MAX_OWN_OUTPUT_LINES = 200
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
        self._cwd: Path | None = None
        self._reviewed: set[str] = set()  # Calls whose whole change was shown with a question.
        self._block = ""  # The kind of what was printed last. A blank line parts two kinds.

    def take(self) -> str:
        text = self._out.getvalue()
        self._out.seek(0)
        self._out.truncate()
        return text

    def greet(self, facts: str, advice: str) -> None:
        first, *rest = self._wrapped(facts)
        first.stylize("bold", 0, len("Anvil"))
        for line in (first, *rest, *self._wrapped(advice, "dim")):
            self._write(line)

    def begin(self, session: anvil.Session, earlier: Sequence[anvil.Event], most: int) -> None:
        """Turn to a session, and show the last ``most`` prompts of its ``earlier`` events."""
        self._cwd, self.open_calls = session.cwd, OpenCalls()
        starts = [number for number, event in enumerate(earlier) if isinstance(event, anvil.PromptStarted)]
        if (more := len(starts) - most) > 0:
            self.note(f"`anvil show {session.id}` also has the {more:,} earlier prompts.")
        for event in earlier[starts[-most:][0] :] if starts else ():
            if isinstance(event, anvil.PromptStarted):
                self.echo(event.content)
            elif isinstance(event, anvil.PromptUndone):
                self.note("The last prompt was undone.")
            elif isinstance(event, anvil.PromptRedone):
                self.note("That undo was taken back.")
            else:
                self.show(event)
        self.end_message()

    def unfinished(self) -> str:
        """Return the end of the row that the model is writing."""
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
                self.note(one_line(f"{self.open_calls.title(call.queued)}: {call.last_repair}"), "yellow")
            case anvil.PlanUpdated(steps=steps, lane=None):
                for each in steps:
                    mark, style = f"{PLAN_MARKS[each.status]} ", _PLAN_STYLES[each.status]
                    self.lines("plan", self._wrapped(one_line(each.step), style, mark))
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
        """Print what the user said."""
        text = "\n".join(part if isinstance(part, str) else attached(part) for part in content)
        lines = text.split("\n", MAX_ECHOED_LINES)
        if len(lines) > MAX_ECHOED_LINES:
            lines[-1] = f"... {lines[-1].count(chr(10)) + 1:,} more lines"
        self._begin("")
        for number, line in enumerate(lines):
            self.lines("user", self._wrapped(_clipped(line), "bold", "  " if number else "> "))

    def note(self, text: str, style: str = "dim") -> None:
        for line in inert(text).split("\n"):
            self.lines("note", self._wrapped(line, style))

    def heading(self, text: str) -> None:
        """Print a rule and a title, to set a session off from the one before it."""
        self._begin("")
        self.lines("note", [Text("─" * self.console.width, "dim"), *self._wrapped(text, "bold")])

    def define(self, term: str, meaning: str) -> None:
        """Print a key or a command and its meaning, side by side if there is room."""
        name = Text(term, "cyan")
        if self.console.width < 60 or len(name) > 20:
            self.lines("note", [name, *self._wrapped(meaning, "", "  ")])
        else:
            first, *rest = self._wrapped(meaning, "", " " * 22)
            self.lines("note", [Text.assemble(name, first[len(name) :]), *rest])

    def question(self, request: anvil.PermissionRequested) -> None:
        """Print all that is being approved, and ring the bell."""
        self._reviewed.add(request.call.call_id)
        self._begin("")
        if request.call.tool == "propose_plan":
            self.lines("call", [Text("The model proposes this plan:", "bold yellow")])
            self._begin("message")
            self._markdown.add(str(request.call.arguments["plan"]))
            self._markdown.finish()
            self._block = "plan"
        else:
            title = one_line(self.open_calls.title(request.call, request.lane))
            title = f"Run: {title}" if request.call.kind == "execute" else title
            shown = details(request, title, lambda diff: numbered_diff(diff, self._cwd))
            self.lines("call", itertools.starmap(Text, shown))
        self._out.write("\a")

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
        first, *rest = self._wrapped(one_line(self.open_calls.title(call, event.lane)), "", "  ")
        self.lines("call", [Text.assemble(mark, first[2:]), *rest])
        if call.kind == "execute" or event.failed:
            lines = (event.text if call.kind == "execute" else event.cause or "").strip().split("\n")
            is_own = call.tool == USER_TOOL
            if (earlier := len(lines) - (MAX_OWN_OUTPUT_LINES if is_own else MAX_OUTPUT_LINES)) > 0:
                lines = [lines[0], f"... {earlier:,} more lines", *lines[earlier + 1 :]]
            for line in map(_clipped, lines):
                self.lines("call", self._wrapped(line, "" if is_own else "dim", "  "))
        if not was_reviewed:
            changed = itertools.chain.from_iterable(numbered_diff(each, self._cwd) for each in event.diffs)
            if len(event.diffs) == 1 and call.tool in ("edit", "write_file"):
                next(changed)  # The title names the file.
            shown = itertools.islice(changed, MAX_DIFF_LINES)
            self.lines("call", (Text(f"  {_clipped(line)}", style) for line, style in shown))
            if next(changed, None):
                self.lines("call", [Text("  ... /diff shows the rest", "dim")])

    def _wrapped(self, line: str, style: str = "", mark: str = "") -> list[Text]:
        """Break a line between words. The terminal wraps a longer word, so that a path can be copied."""
        width = max(self.console.width - len(mark), 1)
        rows = [line]
        if len(line) > width:
            rows = textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False) or [""]
        return [Text((" " * len(mark) if n else mark) + row, style) for n, row in enumerate(rows)]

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
