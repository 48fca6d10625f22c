"""The jobs of a batch as a table. It reads only the results, so it works while they run."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

import anvil
from anvil.batch.folders import OutFolder
from anvil.batch.job_file import JobId
from anvil.batch.messages import Span
from anvil.cli.terminal import cost, one_line
from anvil.locks import is_locked
from anvil.timeline.chart import duration

HEADINGS = ("job", "status", "files", "lines", "check", "repairs", "cost", "time")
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
        return (
            name if len(name) <= ID_LENGTH else f"{name[: ID_LENGTH - 1]}…",
            one_line(self.state),
            f"{len(self.files):,}" if has_patch else "-",
            f"+{self.lines_added:,} -{self.lines_removed:,}" if has_patch else "-",
            "-" if not self.check else "flaky" if self.check.flaky else self.check.status,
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
    start = one_line(first)
    start = start if len(start) <= length // 3 else start[: length // 3]
    end, room = "", length - len(start) - 3
    for line in reversed(rest):
        if len(longer := one_line(f"{line} {end}")) > room:
            break
        end = longer
    return f"{start} … {end or whole[-room:]}"


def read_rows(out: OutFolder) -> list[Row]:
    try:
        with open(out.results, "rb") as file:
            rows = [
                msgspec.json.decode(line.removeprefix(b"\xef\xbb\xbf"), type=Row)
                for line in file
                if line.strip()
            ]
        is_running = is_locked(out.running_lock)
    except (OSError, msgspec.DecodeError) as error:
        raise anvil.UsageError(f"{out.path} holds no results of a batch that can be read: {error}") from None
    return rows if is_running else [msgspec.structs.replace(row, stage=None) for row in rows]


def counted(rows: Sequence[Row]) -> dict[str, int]:
    counts = Counter(row.state for row in rows)
    return {state: counts[state] for state in STATES if counts[state]}


def table(rows: Sequence[Row]) -> Iterator[str]:
    added, removed = sum(row.lines_added for row in rows), sum(row.lines_removed for row in rows)
    files, repairs = sum(len(row.files) for row in rows), sum(row.repairs for row in rows)
    total = (
        "total",
        "",
        f"{files:,}",
        f"+{added:,} -{removed:,}",
        "",
        str(repairs or "-"),
        dollars(rows),
        "",
    )
    lines = [
        (*HEADINGS, "cause"),
        *((*row.cells(), row.cause) for row in rows),
        (*total, ", ".join(f"{count:,} {state}" for state, count in counted(rows).items())),
    ]
    widths = [max(len(line[column]) for line in lines) for column in range(len(HEADINGS))]
    for *cells, cause in lines:
        aligned = (
            f"{cell:{side}{width}}" for cell, side, width in zip(cells, "<<>><>>>", widths, strict=True)
        )
        yield "  ".join([*aligned, cause]).rstrip()


def print_table(out: OutFolder) -> None:
    sys.stdout.writelines(f"{line}\n" for line in table(read_rows(out)))
    sys.stdout.flush()
