"""``anvil report``: the jobs of a batch as a table, or as a page that allows no scripts or requests.

It reads only the results and the patches, so it works while the batch runs.
"""

from __future__ import annotations

import bisect
import codecs
import html
import itertools
import math
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

import anvil
from anvil.batch.folders import OutFolder
from anvil.batch.job_file import JobId
from anvil.batch.messages import Span
from anvil.cli.terminal import cost, inert, one_line, save_page
from anvil.locks import is_locked
from anvil.timeline.chart import STEPS, duration
from anvil.timeline.page import HEAD

HEADINGS = ("job", "status", "files", "lines", "check", "repairs", "cost", "time")
_ALIGNMENTS = "<<>><>>>"
STATES = ("done", "failed", "skipped", "running", "landing", "pending")
CAUSE_LENGTH = 200
ID_LENGTH = 60


class Row(msgspec.Struct):
    """A line of ``results.jsonl``. Those of 0.1 lack most of the keys."""

    id: JobId
    status: str
    result: str = ""
    session_id: str | None = None
    usage: anvil.Usage = anvil.Usage()
    check: anvil.CheckResult | None = None
    denied: list[anvil.DeniedCall] = []
    error: str | None = None
    patch: str | None = None
    repo: str | None = None
    branch: str | None = None
    base: str | None = None
    commit: str | None = None
    files: list[str] = []
    lines_added: int = 0
    lines_removed: int = 0
    repairs: int = 0
    merged: list[str] = []
    duration_secs: float | None = None
    worker: str | None = None
    stage: str | None = None
    sent_at: float | None = None
    spans: list[Span] = []

    @property
    def state(self) -> str:
        return self.stage or self.status

    @property
    def cause(self) -> str:
        """Say why the job failed, or else what it was not allowed to do, which may be why it did little."""
        if self.error or not self.denied:
            return cause_of(self.error)
        return cause_of(f"Denied: {'; '.join(dict.fromkeys(call.title for call in self.denied))}")

    def cells(self) -> tuple[str, ...]:
        """Return a text for each of the headings, with nothing in it that could act on a terminal."""
        name, has_patch = one_line(str(self.id)), bool(self.patch and self.base)
        verdict = self.check.status if self.check else "-"
        return (
            name if len(name) <= ID_LENGTH else f"{name[: ID_LENGTH - 1]}…",
            one_line(self.state),
            f"{len(self.files):,}" if has_patch else "-",
            changed_lines([self]) if has_patch else "-",
            "flaky" if self.check and self.check.flaky else verdict,
            str(self.repairs or "-"),
            dollars([self]),
            "-" if self.duration_secs is None else duration(round(self.duration_secs, 1) or 0.1),
        )


def dollars(rows: Sequence[Row]) -> str:
    """Add up the costs that are known."""
    known = [row.usage.cost_usd for row in rows if row.usage.cost_usd is not None]
    return cost(anvil.Usage(cost_usd=sum(known))) if known else "-"


def cause_of(error: str | None, length: int = CAUSE_LENGTH) -> str:
    """Shorten an error to one line: its first words, and its end, where tools give the cause."""
    first, *rest = [re.sub(r"([=_*-])\1{3,}", "", line).strip() for line in (error or "").split("\n")]
    rest = [line for line in rest if line]
    if len(whole := one_line(" ".join([first, *rest]))) <= length:
        return whole
    start = one_line(first)[: length // 3]
    end, room = "", length - len(start) - 3
    for line in reversed(rest):
        if len(longer := one_line(f"{line} {end}")) > room:
            break
        end = longer
    return f"{start} … {end or whole[-room:]}"


def read_rows(out: OutFolder) -> list[Row]:
    try:
        with open(out.results, "rb") as file:
            lines = filter(bytes.strip, file)
            rows = [msgspec.json.decode(line.removeprefix(codecs.BOM_UTF8), type=Row) for line in lines]
        is_running = is_locked(out.running_lock)
    except (OSError, msgspec.DecodeError) as error:
        raise anvil.UsageError(f"{out.path} holds no results of a batch that can be read: {error}") from None
    return rows if is_running else [msgspec.structs.replace(row, stage=None) for row in rows]


def counted(rows: Sequence[Row]) -> dict[str, int]:
    counts = Counter(row.state for row in rows)
    return {state: counts[state] for state in STATES if counts[state]}


def changed_lines(rows: Sequence[Row]) -> str:
    return f"+{sum(row.lines_added for row in rows):,} -{sum(row.lines_removed for row in rows):,}"


def print_table(out: OutFolder) -> None:
    rows = read_rows(out)
    files, repairs = f"{sum(len(row.files) for row in rows):,}", str(sum(row.repairs for row in rows) or "-")
    states = ", ".join(f"{count:,} {state}" for state, count in counted(rows).items())
    total = ("total", "", files, changed_lines(rows), "", repairs, dollars(rows), "", states)
    lines = [(*HEADINGS, "cause"), *((*row.cells(), row.cause) for row in rows), total]
    widths = [max(len(line[column]) for line in lines) for column in range(len(HEADINGS))]
    for *cells, cause in lines:
        aligned = map("{:{}{}}".format, cells, _ALIGNMENTS, widths)
        print("  ".join([*aligned, cause]).rstrip())
    sys.stdout.flush()


MAX_TEXT = 200_000
MAX_DIFFS = 50_000_000  # All together, so that a browser can still open the page.
PAUSE_SECS = 30  # A longer time in which no job ran, as between two runs, is left out of the axis.

_LEGEND = {"model": "session", "lanes": "repair", "queued": "waits to land", "check": "check of its commit"}
_BARS = {"work": "model", "repair": "lanes", "check": "check"}
_DIFF_LINES = {"+": "ins", "-": "del", "@": "var", "d": "b"}
_STYLE = """
.totals { gap: 10px; margin-top: 14px; }
.totals li { padding: 8px 16px; background: var(--card); border: 1px solid var(--line); border-radius: 10px; }
.totals b { display: block; font-size: 20px; color: var(--ink); }
section { content-visibility: visible; }
.head, summary {
  display: grid; grid-template-columns: minmax(120px, 16%) 58px 36px 96px 46px 48px 64px 62px 1fr;
  gap: 0 10px; align-items: center; min-width: 900px; padding: 5px 0;
}
.head { color: var(--faint); font-size: 12px; }
.head > *, summary > span { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
:is(.head, summary) > :is(:nth-child(3), :nth-child(4), :nth-child(6), :nth-child(7), :nth-child(8)) {
  text-align: right;
}
.head .axis { height: 22px; margin-bottom: -5px; }
details { min-width: 900px; border-top: 1px solid var(--line); }
summary { cursor: pointer; }
summary:hover { background: var(--page); }
summary > :first-child { font-weight: 600; }
summary > :first-child::before { content: "\\25b8  "; color: var(--faint); }
[open] summary > :first-child::before { content: "\\25be  "; }
summary p { grid-column: 2 / -1; font-size: 12px; color: var(--faint); overflow-wrap: anywhere; }
.is-done, .is-passed, ins, .totals .is-done { color: var(--tool); }
.is-failed, del, summary p.is-failed, .totals .is-failed { color: var(--failed); }
.is-skipped, .is-flaky { color: var(--retry); }
.is-running, .is-landing, var { color: var(--model); font-style: normal; }
h3 { margin: 10px 0 4px; font-size: 12px; color: var(--faint); }
pre {
  max-height: 480px; margin-bottom: 10px; padding: 8px 10px; overflow: auto; background: var(--page);
  border-radius: 6px; font-size: 12px; white-space: pre-wrap; overflow-wrap: anywhere;
}
ins, del { text-decoration: none; }
"""


def show_report(flags: Mapping[str, Any]) -> int:
    out = OutFolder(Path(flags["dir"]).expanduser().resolve())
    if "html" not in flags:
        print_table(out)
        return 0
    rows, target = read_rows(out), Path(flags["html"]).resolve()
    if target == out.results or any(map(target.is_relative_to, (out.state, out.patches, out.branches))):
        raise anvil.UsageError(f"{flags['html']} is among the batch's own files. Give --html another file.")
    save_page(page(rows, out), flags["html"])
    return 0


class _Axis:
    """Places moments between 0 and 1, with the long pauses cut out."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._starts: list[float] = []  # Of each busy stretch.
        self._before: list[float] = []  # The length of the axis up to it.
        length, end = 0.0, -math.inf
        for span in sorted(spans, key=lambda span: span.start):
            if span.start > end + PAUSE_SECS:
                self._starts.append(end := span.start)
                self._before.append(length)
            length, end = length + max(span.end - end, 0), max(end, span.end)
        self.length = max(length, 0.001)
        self.step = next((step for step in STEPS if step >= self.length / 8), self.length / 8)

    def place(self, moment: float) -> float:
        stretch = max(bisect.bisect_right(self._starts, moment) - 1, 0)
        return (self._before[stretch] + moment - self._starts[stretch]) / self.length

    def bar(self, kind: str, start: float, end: float) -> str:
        left, width = self.place(start), self.place(end) - self.place(start)
        tip = f"{_LEGEND.get(kind, 'session')}, {duration(max(width * self.length, 0))}"
        return f'<i class="{kind}" style="left:{left:.3%};width:{width:.3%}" title="{tip}"></i>'

    def labels(self) -> str:
        times = (number * self.step for number in range(math.ceil(self.length * 0.92 / self.step)))
        return "".join(
            f'<span style="left:{at / self.length:.3%}">{duration(at) if at else 0}</span>' for at in times
        )


def page(rows: Sequence[Row], out: OutFolder) -> Iterator[str]:
    now = time.time()
    for row in rows:
        if row.stage == "running" and row.sent_at:
            row.spans = [*row.spans, Span("repair" if row.repairs else "work", min(row.sent_at, now), now)]
    axis = _Axis([span for row in rows for span in row.spans])
    yield HEAD.replace("Anvil trace", "Anvil batch") + f"<style>{_STYLE}</style>"
    legend = "".join(f'<li><i class="{kind}"></i>{name}</li>' for kind, name in _LEGEND.items())
    yield f"<header><h1>Anvil batch <small>{_text(out.path.name)}</small></h1><ul>{legend}</ul></header>"
    yield f'<ul class="totals">{"".join(_totals(rows, axis))}</ul>'
    headings = "".join(f"<span>{heading}</span>" for heading in HEADINGS)
    yield f'<section style="--tick:{axis.step / axis.length:.3%}">'
    yield f'<div class="head">{headings}<div class="axis">{axis.labels()}</div></div>'
    room = MAX_DIFFS
    for row in rows:
        diff = _diff(out, row.patch, min(MAX_TEXT, max(room, 0))) if row.patch else ""
        room -= len(diff)
        yield f"<details>{_summary(row, axis)}{''.join(_details(row))}{diff}</details>"
    yield "</section>"


def _totals(rows: Sequence[Row], axis: _Axis) -> Iterator[str]:
    totals = {
        "jobs": f"{len(rows):,}",
        **{state: f"{count:,}" for state, count in counted(rows).items()},
        "commits": f"{sum(bool(row.commit) for row in rows):,}",
        "repairs": f"{sum(row.repairs for row in rows):,}",
        "lines": changed_lines(rows),
        "cost": dollars(rows),
        "time": duration(round(axis.length, 1)),
    }
    return (f'<li><b class="is-{name}">{value}</b>{name}</li>' for name, value in totals.items())


def _summary(row: Row, axis: _Axis) -> str:
    name, *others = map(_text, row.cells())
    cells = "".join(f'<span class="is-{cell}">{cell}</span>' for cell in others)
    gaps = ((one.end, two.start) for one, two in itertools.pairwise(row.spans))
    bars = [axis.bar("queued", start, end) for start, end in gaps if end > start]
    for span in row.spans:
        has_failed = row.status == "failed" and span is row.spans[-1]
        bars.append(axis.bar("failed" if has_failed else _BARS[span.kind], span.start, span.end))
    cause = f'<p class="is-{_text(row.status)}">{_text(row.cause)}</p>' if row.cause else ""
    tracks = f'<div class="tracks"><div>{"".join(bars)}</div></div>'
    return f'<summary><span title="{_text(str(row.id))}">{name}</span>{cells}{tracks}{cause}</summary>'


def _details(row: Row) -> Iterator[str]:
    names = ("repo", "branch", "base", "commit", "patch", "worker", "session_id")
    check = row.check.report if row.check else ""
    parts = {
        "Job": "\n".join(f"{name:<12}{value}" for name in names if (value := getattr(row, name))),
        "Error": "" if row.error == check else row.error,
        "Answer": row.result,
        "Check": check,
        "Merged lines, which only the check has judged": "\n".join(row.merged),
    }
    return (f"<h3>{heading}</h3><pre>{_text(text)}</pre>" for heading, text in parts.items() if text)


def _diff(out: OutFolder, name: str, limit: int) -> str:
    try:
        if (path := (out.path / name).resolve()).parent != out.patches.resolve():
            raise PermissionError("it is not in patches/")
        with open(path, "rb") as file:
            text, is_cut = file.read(limit).decode(errors="replace"), bool(file.read(1))
    except (OSError, ValueError) as error:
        return f"<h3>Diff</h3><pre>{_text(f'{name} cannot be read: {error}')}</pre>"
    text = re.sub(r"(?s)(?<=\nGIT binary patch\n).*?(?=diff --git |\Z)", "", text)
    lines = [
        f"<{tag}>{line}</{tag}>" if (tag := _DIFF_LINES.get(line[:1])) else line
        for line in _text(text).split("\n")
    ]
    if is_cut:
        lines.append(f"<b>The rest is in {_text(name)}.</b>")
    return "<h3>Diff</h3><pre>" + ("\n".join(lines).rstrip() or "Nothing changed.") + "</pre>"


def _text(text: str) -> str:
    return html.escape(inert(text if len(text) <= MAX_TEXT else f"{text[:MAX_TEXT]}…"))
