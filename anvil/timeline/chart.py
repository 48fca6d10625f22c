"""What both views draw: a chart for each prompt, with a row for the root and for each lane.

Each chart has an axis of its own, so the idle time between prompts takes no room.
"""

from __future__ import annotations

import heapq
import math
from datetime import datetime
from typing import Literal, get_args

import msgspec

from anvil.core.values import Usage

Kind = Literal["model", "tool", "check", "lanes", "queued", "retry", "failed", "unfinished"]

LEGEND: dict[Kind, str] = {kind: kind for kind in get_args(Kind)} | {"retry": "wait to retry"}
NOTHING = "The trace holds no records."
STEPS = sorted(n * unit for unit in (0.001, 0.01, 0.1, 1, 60, 3600) for n in (1, 2, 5, 10, 20))
SLACK = 1e-4  # Spans that overlap by fewer seconds only seem to, through rounding.


class Span(msgspec.Struct):
    """One bar, timed in seconds since 1970. ``name`` is short enough to stand inside it."""

    kind: Kind
    start: float
    end: float
    name: str = ""
    detail: str = ""


class Row(msgspec.Struct):
    name: str
    description: str
    start: float
    end: float
    spans: list[Span] = []
    usage: Usage = Usage()
    problem: str | None = None  # Why it did not end well.

    @property
    def length(self) -> float:
        return max(self.end - self.start, 0)

    def tracks(self) -> list[list[Span]]:
        """Spread the spans over as few tracks as keep overlapping ones apart. The queue of calls is last."""
        tracks: list[list[Span]] = []
        busy: list[tuple[float, int]] = []
        free: list[int] = []
        queue: list[Span] = []
        for span in sorted(self.spans, key=lambda span: span.start):
            if span.kind == "queued" and span.end > self.start:  # Not a lane's wait to start.
                queue.append(span)
                continue
            while busy and busy[0][0] <= span.start + SLACK:
                heapq.heappush(free, heapq.heappop(busy)[1])
            if not free:
                free.append(len(tracks))
                tracks.append([])
            number = heapq.heappop(free)
            tracks[number].append(span)
            heapq.heappush(busy, (span.end, number))
        return [*tracks, queue]


class Chart:
    """One prompt. The first row is the root's."""

    def __init__(self, session: str, rows: list[Row]) -> None:
        self.session = session
        self.rows = rows
        spans = [span for row in rows for span in row.spans]
        self.start = min([rows[0].start, *(span.start for span in spans)])
        self.length = max(max([rows[0].end, *(span.end for span in spans)]) - self.start, 0.001)

    @property
    def began(self) -> str:
        return f"{datetime.fromtimestamp(self.start):%Y-%m-%d %H:%M:%S}"

    @property
    def totals(self) -> str:
        usage = sum((row.usage for row in self.rows), Usage())
        return f"{duration(self.length)}, {tokens(usage)}"

    def place(self, time: float) -> float:
        """Return where a time lies, from 0 at the left edge to 1 at the right."""
        return (time - self.start) / self.length

    def ticks(self, most: int) -> list[tuple[float, str]]:
        """Return places and labels at a round interval, all clear of the right edge."""
        least = self.length / most
        step = next((step for step in STEPS if step >= least), least)
        times = (number * step for number in range(math.ceil((self.length - least * 0.7) / step)))
        return [(time / self.length, duration(time) if time else "0") for time in times]


def duration(seconds: float) -> str:
    size, unit = next(pair for pair in ((3600, "h"), (60, "min"), (1, "s"), (0, "ms")) if seconds >= pair[0])
    return f"{round(seconds / size, 2) if size else round(seconds * 1000, 1):g} {unit}"


def tokens(usage: Usage) -> str:
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    return f"{usage.input_tokens:,} tokens in{cached}, {usage.output_tokens:,} out"
