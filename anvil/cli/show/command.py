"""``anvil show``, and its lines for the terminal."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import anvil
from anvil.cli.launch import launch, whole_id
from anvil.cli.result_json import fate
from anvil.cli.show.outline import Call, Check, Exchange, Outline, Plan, Said, outline
from anvil.cli.show.page import page
from anvil.cli.terminal import PLAN_MARKS, Lines, attached, diff_lines, inert, json_line, one_line, save_page

MAX_RESULT_LINES = 30

_STATUS_STYLES = {"open": "cyan", "completed": "green", "passed": "green", "failed": "red"}


def show_session(flags: Mapping[str, Any]) -> int:
    if "json" in flags and "html" in flags:
        raise anvil.UsageError("Give --json or --html, not both.")
    runtime, _ = launch(flags)
    with runtime:
        session = outline(runtime.read_session(whole_id(runtime, flags["id"]), lanes="lanes" in flags))
    if "html" in flags:
        save_page(page(session), flags["html"])
    elif "json" in flags:
        sys.stdout.buffer.write(json_line(session).encode() + b"\n")
    else:
        _print(lines(session))
    sys.stdout.flush()
    return 0


def _print(styled: Iterable[tuple[str, str]]) -> None:
    if not sys.stdout.isatty():
        sys.stdout.writelines(f"{line}\n" for line, _ in styled)
        return
    from rich.console import Console
    from rich.text import Text

    console = Console()
    for line, style in styled:
        console.print(Text(line, style), soft_wrap=True)


def lines(session: Outline) -> Lines:
    yield from ((f"{name + ':':<11}{one_line(value)}", "") for name, value in session.facts())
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
    if words := exchange.ending():
        yield from (("", ""), (f"({one_line(words)})", "dim"))


def _call(call: Call) -> Lines:
    if isinstance(command := call.arguments.get("command"), str) and command not in call.title:
        yield from _block(command, "", "$ ")
    for lane in call.lanes:
        yield from ((f"| {line}", style) for line, style in _exchange(lane))
    yield from ((f"sent back: {one_line(reason)}", "yellow") for reason in call.repairs)
    if call.change:
        yield f"change {one_line(fate(call.change))}", "green" if call.change.status == "landed" else "yellow"
    if not call.repeats_its_lane:
        result = list(_block(call.result, "dim"))
        yield from result[:MAX_RESULT_LINES]
        if (more := len(result) - MAX_RESULT_LINES) > 0:
            yield f"... {more:,} more lines, which --json and --html have", "dim"
    for diff in call.diffs:
        yield from diff_lines(diff)


def _block(text: str, style: str, mark: str = "") -> Lines:
    return ((mark + line, style) for line in inert(text).strip("\n").split("\n") if text)
