"""Charts as one HTML page that needs nothing else. Its policy forbids scripts and every request."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterator, Sequence

from anvil.timeline.chart import LEGEND, NOTHING, Chart, Row, Span, duration

# Waits are hatched or hollow, so that colour is not all that tells them apart.
STYLE = """
:root {
  color-scheme: light dark;
  --page: #f4f5f7; --card: #fff; --ink: #1c2330; --faint: #667085; --line: #e7e9ee; --on-bar: #fff;
  --model: #5b8def; --tool: #12876a; --lanes: #7b5cd6; --queued: #a9b1c0; --retry: #e09b1a;
  --failed: #d63c45; --check: #0b7f9e;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #0f1218; --card: #181c25; --ink: #e4e8f0; --faint: #939db0; --line: #272d3a; --on-bar: #0f1218;
    --model: #5585e0; --tool: #3fcfa3; --lanes: #ab94f5; --queued: #5c667a; --retry: #eab04a;
    --failed: #ff737b; --check: #56c8e8;
  }
}
* { box-sizing: border-box; margin: 0; padding: 0; }
body {
  max-width: 1500px; margin: 0 auto; padding: 20px 24px; background: var(--page); color: var(--ink);
  font: 13px/1.4 system-ui, sans-serif; font-variant-numeric: tabular-nums;
}
header, ul, h2 { display: flex; flex-wrap: wrap; align-items: baseline; gap: 4px 16px; }
h1 { margin: 0 auto 0 0; font-size: 18px; }
h2 { margin-bottom: 10px; font-size: 14px; }
h2 code { margin-left: auto; font-size: 11px; overflow-wrap: anywhere; }
small, code, li, thead th { color: var(--faint); font-size: 12px; font-weight: 400; }
li { list-style: none; }
li i { display: inline-block; width: 18px; height: 10px; margin-right: 6px; }

section {
  margin-top: 14px; padding: 14px 18px 8px; overflow-x: auto; background: var(--card);
  border: 1px solid var(--line); border-radius: 10px;
  content-visibility: auto; contain-intrinsic-size: auto 400px;
}
table { width: 100%; min-width: 860px; table-layout: fixed; border-collapse: collapse; }
th, td { padding: 6px 0; vertical-align: top; text-align: right; }
thead td { width: 22%; }
thead th { width: 72px; }
tbody tr { border-top: 1px solid var(--line); }
tbody th {
  padding-right: 12px; overflow: hidden; text-align: left; text-overflow: ellipsis; white-space: nowrap;
  font-weight: 600;
}
.troubled th, .tracks p { color: var(--failed); }
.axis { position: relative; width: auto; }
.axis span { position: absolute; bottom: 0; padding: 0 0 6px 4px; border-left: 1px solid var(--line); }
.tracks { background: linear-gradient(90deg, var(--line) 1px, transparent 1px) 0 / var(--tick); }
.tracks div { position: relative; height: 18px; }
.tracks div + div { height: 14px; margin-top: 2px; }
.tracks p { margin: 4px 0 0; font-size: 12px; text-align: left; overflow-wrap: anywhere; }
.tracks i {
  position: absolute; display: flex; align-items: center; height: 100%; min-width: 4px; overflow: hidden;
  color: var(--on-bar); font-size: 11px; font-style: normal; text-indent: 5px; white-space: nowrap;
  box-shadow: 0 0 0 0.5px var(--card);
}
.tracks i:hover { z-index: 2; outline: 2px solid var(--ink); }

i { border-radius: 3px; }
.model { background: var(--model); }
.tool { z-index: 1; background: var(--tool); }
.check { z-index: 1; background: var(--check); }
.failed { z-index: 1; background: var(--failed); }
.queued { background: repeating-linear-gradient(135deg, var(--queued) 0 1.5px, transparent 1.5px 5px); }
.retry { background: repeating-linear-gradient(45deg, var(--retry) 0 3px, transparent 3px 5px); }
i.lanes {
  border: 1px solid; background: color-mix(in srgb, var(--lanes) 14%, var(--card)); color: var(--lanes);
}
i.unfinished { z-index: 1; border: 1.5px dashed; color: var(--failed); }
"""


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
    """Yield the page's lines. ``inert`` makes one line of any text, with no control character in it."""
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
    """Whether to draw a span. Every call is queued for an instant; all else shows, however short."""
    return span.kind != "queued" or span.end - span.start > chart.length / 200


def _bar(chart: Chart, span: Span, escape: Escape) -> str:
    left, right = chart.place(span.start), chart.place(span.end)
    timing = f"{LEGEND[span.kind]}, {duration(span.end - span.start)}"
    tip = "&#10;".join(escape(line) for line in (timing, span.name, span.detail) if line)
    name = escape(span.name) if right - left > len(span.name) / 110 else ""
    return f'<i class="{span.kind}" style="left:{left:.3%};width:{right - left:.3%}" title="{tip}">{name}</i>'
