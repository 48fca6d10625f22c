"""The load test's figures against the number of sessions."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.rig.report import Row, machine

WAYS = {"acp": ("ACP", "#0072b2", "o"), "library": ("library", "#d55e00", "s")}
PANELS = {
    "Throughput, model turns a second": ["turns_per_s"],
    "Overhead of a turn, ms": ["overhead_p50_ms", "overhead_p99_ms"],
    "Cancelling all at once, ms": ["cancel_p50_ms", "cancel_p99_ms"],
    "Time to finish, s": ["seconds"],
    "Peak threads": ["peak_threads"],
    "Peak memory, MiB": ["peak_mib"],
}


def draw(title: str, rows: Sequence[Row], path: Path) -> None:
    figure = Figure(figsize=(12, 7), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    figure.supxlabel(machine(), fontsize="small", color="dimgray")
    for number, (heading, keys) in enumerate(PANELS.items(), 1):
        axes = figure.add_subplot(2, 3, number, title=heading, xlabel="sessions at once", xscale="log")
        _lines(axes, rows, keys)
        _scales(axes, sorted(set(_column(rows, "sessions"))), is_log=len(keys) > 1)
    figure.savefig(path, dpi=110)


def _lines(axes: Axes, rows: Sequence[Row], keys: Sequence[str]) -> None:
    for via, (name, color, marker) in WAYS.items():
        if own := [row for row in rows if row["via"] == via]:
            for key, style in zip(keys, ("-", "--"), strict=False):
                label = f"{name}, {key.split('_')[1]}" if len(keys) > 1 else name
                axes.plot(
                    _column(own, "sessions"),
                    _column(own, key),
                    style,
                    color=color,
                    marker=marker,
                    label=label,
                )
    axes.legend(frameon=False, handlelength=3.5)


def _scales(axes: Axes, sessions: Sequence[float], *, is_log: bool) -> None:
    if is_log:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, axes.dataLim.ymax * 1.1)
    axes.set_xticks(sessions, [f"{count:,g}" for count in sessions])
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _column(rows: Sequence[Row], key: str) -> list[float]:
    return [float(row[key]) for row in rows]
