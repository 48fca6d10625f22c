"""An outline as lines for the terminal, each with the name of its style."""

from __future__ import annotations

from collections.abc import Iterator

from anvil.cli.diff_lines import diff_lines
from anvil.cli.show.outline import Call, Check, Exchange, Outline, Plan, Said, ending, facts
from anvil.cli.terminal import inert, one_line
from anvil.cli.wording import PLAN_MARKS, attached

MAX_RESULT_LINES = 30

Lines = Iterator[tuple[str, str]]

_STATUS_STYLES = {"open": "cyan", "completed": "green", "passed": "green", "failed": "red"}


def lines(session: Outline) -> Lines:
    yield from ((f"{name + ':':<11}{one_line(value)}", "") for name, value in facts(session))
    for number, prompt in enumerate(session.prompts, 1):
        yield "", ""
        yield f"Prompt {number}" + (" (undone)" if prompt.undone else ""), "bold underline"
        yield from _exchange(prompt)


def _exchange(exchange: Exchange) -> Lines:
    yield from _block(exchange.text, "bold", "> ")
    yield from ((f"> {one_line(attached(part))}", "bold") for part in exchange.attachments)
    for entry in exchange.entries:
        yield "", ""
        match entry:
            case Said(type="steering"):
                yield from _block(entry.text, "bold", "> (steering) ")
            case Said(type="thought"):
                yield from _block(entry.text, "dim", "~ ")
            case Said():
                yield from _block(entry.text, "")
            case Plan():
                yield from ((f"{PLAN_MARKS[s['status']]} {one_line(s['step'])}", "cyan") for s in entry.steps)
            case Check():
                yield f"check {entry.status}: {one_line(entry.command)}", _STATUS_STYLES[entry.status]
                yield from _block(entry.output, "dim", "    ")
            case Call():
                yield f"{entry.status}: {one_line(entry.title)}", _STATUS_STYLES[entry.status]
                yield from ((f"    {line}", style) for line, style in _call(entry))
    if words := ending(exchange):
        yield from (("", ""), (f"({one_line(words)})", "dim"))


def _call(call: Call) -> Lines:
    if isinstance(command := call.arguments.get("command"), str) and command not in call.title:
        yield from _block(command, "", "$ ")
    for lane in call.lanes:
        yield from ((f"| {line}", style) for line, style in _exchange(lane))
    if not call.repeats_its_lane:
        result = list(_block(call.result, "dim"))
        yield from result[:MAX_RESULT_LINES]
        if (more := len(result) - MAX_RESULT_LINES) > 0:
            yield f"... {more:,} more lines, which --json and --html have", "dim"
    for diff in call.diffs:
        yield from diff_lines(diff)


def _block(text: str, style: str, mark: str = "") -> Lines:
    return ((mark + line, style) for line in inert(text).strip("\n").split("\n") if text)
