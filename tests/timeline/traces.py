"""Shorthand for writing traces, with times in seconds from an arbitrary start."""

import json

from anvil.timeline.folding import Reader, fold

EPOCH = 1_800_000_000


def line(kind, at, lane=None, session="s", **fields):
    record = {"type": kind, "timestamp": EPOCH + at, "session_id": session, "lane": lane, **fields}
    return json.dumps(record, ensure_ascii=False) + "\n"


def turn(start, end, calls=0, **where):
    usage = {"input_tokens": 1000, "output_tokens": 10}
    return [line("llm_request", start, **where), line("llm_response", end, calls=calls, usage=usage, **where)]


def call(start, end, queued=0, **fields):
    return line("tool_timing", end, duration_ms=(end - start) * 1000, queued_ms=queued * 1000, **fields)


def prompt(start, end, **where):
    return [
        line("prompt_start", start, **where),
        *turn(start, end, **where),
        line("prompt_end", end, **where),
    ]


def eventful(text="text"):
    """Ten seconds with every kind of span, and ``text`` wherever a model or a file can put some."""
    root, lane = {"session": text}, {"session": text, "lane": "a"}
    return [
        line("prompt_start", 0, **root),
        *turn(0, 1, calls=2, model=text, **root),
        call(1, 3, tool=text, title=text, **root),
        line("check", 3, duration_ms=0.01, command=text, **root),
        line("lane_start", 3, call_id="c", agent=text, description=text, **lane),
        line("llm_request", 3, purpose=text, **lane),
        line("llm_retry", 4, delay_ms=1000, error=text, **lane),
        line("llm_error", 7, error=text, **lane),
        line("lane_end", 7, stop="error", error=text, **lane),
        call(3, 7, queued=2, call_id="c", failed=True, **root),
        line("step", 7, **root),
        line("llm_request", 7, **root),
        line("llm_retry", 10, **root),
    ]


def charts(lines):
    return fold(Reader(lines))


def spans(track):
    """Those that last, each as its kind, start and end."""
    lasting = (span for span in track if span.end - span.start > 0.001)
    return [(span.kind, round(span.start - EPOCH, 3), round(span.end - EPOCH, 3)) for span in lasting]
