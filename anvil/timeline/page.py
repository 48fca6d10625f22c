"""Charts as one HTML page that needs nothing else. Its policy forbids scripts and every request."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterator, Sequence

from anvil.timeline.chart import LEGEND, NOTHING, Chart, Row, Span, duration
from anvil.timeline.style import STYLE

HEAD = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Anvil trace</title>
<style>{STYLE}</style>"""
TICKS = 10

Escape = Callable[[str], str]


def page(charts: Sequence[Chart], inert: Callable[[str], str]) -> Iterator[str]:
    """Yields its lines. ``inert`` makes one line of any text, with no control character in it."""
    yield HEAD
    legend = "".join(f'<li><i class="{kind}"></i>{name}</li>' for kind, name in LEGEND.items())
    yield f"<header><h1>Anvil trace</h1><ul>{legend}</ul></header>"
    for chart in charts:
        yield from _chart(chart, lambda text: html.escape(inert(text)))
    if not charts:
        yield f"<p>{NOTHING}</p>"


def _chart(chart: Chart, escape: Escape) -> Iterator[str]:
    ticks = chart.ticks(TICKS)
    axis = "".join(f'<span style="left:{place:.3%}">{label}</span>' for place, label in ticks)
    interval = ticks[1][0] if len(ticks) > 1 else 1
    yield f'<section style="--tick:{interval:.3%}">'
    yield f"<h2>{chart.began} <small>{chart.totals}</small> <code>{escape(chart.session)}</code></h2>"
    yield f'<table><thead><tr><td><th class="axis">{axis}<th>time<th>tokens in<th>out</thead>'
    for row in chart.rows:
        yield from _row(chart, row, escape)
    yield "</table></section>"


def _row(chart: Chart, row: Row, escape: Escape) -> Iterator[str]:
    name, about = escape(row.name), escape(row.description)
    yield '<tr class="troubled">' if row.problem else "<tr>"
    yield f'<th scope="row" title="{name} {about}">{name} <small>{about}</small><td class="tracks">'
    for track in row.tracks():
        track.sort(key=lambda span: span.start - span.end)  # A short bar is widened, and must lie on top.
        if bars := [_bar(chart, span, escape) for span in track if _is_visible(chart, span)]:
            yield f"<div>{''.join(bars)}</div>"
    if row.problem:
        yield f"<p>{escape(row.problem)}</p>"
    yield f"<td>{duration(row.length)}<td>{row.usage.input_tokens:,}<td>{row.usage.output_tokens:,}"


def _is_visible(chart: Chart, span: Span) -> bool:
    """Every call is queued for an instant. All else shows, however short."""
    return span.kind != "queued" or span.end - span.start > chart.length / 200


def _bar(chart: Chart, span: Span, escape: Escape) -> str:
    left, right = chart.place(span.start), chart.place(span.end)
    timing = f"{LEGEND[span.kind]}, {duration(span.end - span.start)}"
    tip = "&#10;".join(escape(line) for line in (timing, span.name, span.detail) if line)
    name = escape(span.name) if right - left > len(span.name) / 110 else ""
    return f'<i class="{span.kind}" style="left:{left:.3%};width:{right - left:.3%}" title="{tip}">{name}</i>'
