"""Charts as lines for a terminal. Each kind of span has a character of its own, so colour is only a help."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from rich.cells import cell_len
from rich.text import Text

from anvil.timeline.chart import LEGEND, NOTHING, Chart, Kind, Row, Span, duration

# Where spans share a cell, the later kind shows.
LOOKS: dict[Kind, tuple[str, str]] = {
    "queued": (".", "dim"),
    "lanes": ("-", "magenta"),
    "model": ("=", "blue"),
    "tool": ("#", "green"),
    "check": ("+", "cyan"),
    "retry": ("~", "yellow"),
    "unfinished": ("?", "yellow"),
    "failed": ("X", "bold red"),
}
FIGURES = "{:>10} {:>9} {:>7}"
FIGURES_FROM = 72  # In a narrower terminal, the figures go under each row.


def lines(charts: Sequence[Chart], width: int, inert: Callable[[str], str]) -> Iterator[Text]:
    """Yield the lines. Only prose is longer than ``width``. ``inert`` makes one harmless line of any text."""
    for chart in charts:
        yield from _chart(chart, width, inert)
        yield Text()
    legend = (
        Text.assemble((LOOKS[kind][0] * 2, LOOKS[kind][1]), f" {name}") for kind, name in LEGEND.items()
    )
    yield Text("  ").join(legend) if charts else Text(NOTHING)


def _chart(chart: Chart, width: int, inert: Callable[[str], str]) -> Iterator[Text]:
    heading = FIGURES.format("time", "tokens in", "out") if width >= FIGURES_FROM else ""
    names = [(inert(row.name), inert(row.description)) for row in chart.rows]
    margin = min(max(cell_len(f"{name} {about}") for name, about in names), width // 3) + 1
    cells = max(width - margin - len(heading), 1)
    yield Text.assemble((chart.began, "bold"), f"  session {inert(chart.session)}")
    yield Text(chart.totals)
    yield Text.assemble((" " * margin + _axis(chart, cells) + heading, "dim"))
    for row, (name, about) in zip(chart.rows, names, strict=True):
        label = Text.assemble((name, "bold"), f" {about}")
        label.truncate(margin - 1, overflow="ellipsis", pad=True)
        figures = _figures(row)
        bars = [_bar(chart, track, cells) for track in row.tracks()]
        first, *others = [bar for bar in bars if bar.plain.strip()] or bars[:1]
        yield Text.assemble(label, " ", first, FIGURES.format(*figures) if heading else "")
        yield from (Text(" " * margin) + bar[: len(bar.plain.rstrip())] for bar in others)
        if not heading:
            yield Text("  {}, {} in, {} out".format(*figures))
    for row, (name, about) in zip(chart.rows, names, strict=True):
        if row.problem:
            yield Text.assemble((f"{name} ({about})" if about else name, "red"), f": {inert(row.problem)}")


def _figures(row: Row) -> tuple[str, str, str]:
    return duration(row.length), f"{row.usage.input_tokens:,}", f"{row.usage.output_tokens:,}"


def _axis(chart: Chart, cells: int) -> str:
    axis = ""
    for place, label in chart.ticks(max(cells // 8, 1)):
        axis = f"{axis:<{round(place * cells)}}|{label}"
    return f"{axis:<{cells}.{cells}}"


def _bar(chart: Chart, track: list[Span], cells: int) -> Text:
    painted = [(" ", "")] * cells
    for kind, (mark, style) in LOOKS.items():
        for span in (span for span in track if span.kind == kind):
            first, last = round(chart.place(span.start) * cells), round(chart.place(span.end) * cells)
            if kind != "queued":  # Every call is queued for an instant. All else shows, however short.
                first = min(first, cells - 1)
                last = max(last, first + 1)
            named = span.name.isascii() and span.name.isidentifier() and len(span.name) + 4 <= last - first
            marks = (f"{mark * 2}{span.name}" if named else "").ljust(last - first, mark)
            painted[first:last] = [(character, style) for character in marks]
    runs = groupby(painted, key=lambda cell: cell[1])
    return Text.assemble(*(("".join(character for character, _ in run), style) for style, run in runs))
