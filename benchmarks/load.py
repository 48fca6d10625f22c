"""A load test: many sessions at once in one process, with the order and content of every result checked.

Each session runs one prompt. Each of its steps holds two reads, the lanes, and a write that the calls listed
ahead of it must see. A turn's overhead is the time to a request from the end of all that it waited for. Then
the lanes of every session stream, and all are cancelled at once. A wrong result exits with 1.
Each way in has its own default: ACP stores its sessions, and the library does not.
"""

from __future__ import annotations

import argparse
import asyncio
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from benchmarks.rig import command
from benchmarks.rig.bench import Bench
from benchmarks.rig.client import Client
from benchmarks.rig.gauges import peak
from benchmarks.rig.report import Report, Row
from benchmarks.rig.script import Log
from benchmarks.rig.work import Mixed

Advance = Callable[[float], None]  # By a number of turns.


def percentile_ms(seconds: Sequence[float], percent: int) -> float:
    return sorted(seconds)[math.ceil(len(seconds) * percent / 100) - 1] * 1000


async def run_all(bench: Bench, client: Client, sessions: list[str], work: Mixed, advance: Advance) -> Log:
    """The model's log is read as the prompts run, so that a wrong result stops the test at once."""
    whole = Log()
    async with asyncio.TaskGroup() as group:
        running = {group.create_task(client.run(session, work)) for session in sessions}
        while running:
            _, running = await asyncio.wait(running, timeout=0.2)
            log = bench.log()
            whole.turns += log.turns
            whole.faults += log.faults
            advance(len(log.turns))
    return whole


async def one_load(bench: Bench, client: Client, count: int, work: Mixed, advance: Advance) -> Row:
    with peak(client.pid, 0.05) as most:
        sessions = [await client.open() for _ in range(count)]
        started = time.monotonic()
        log = await run_all(bench, client, sessions, work, advance)
        seconds = time.monotonic() - started
        cancels = await bench.cancel_times(client, sessions, work.lanes, 0.25)
    overheads = [turn.overhead for turn in log.turns if turn.overhead]
    return {
        "sessions": count,
        "turns": len(log.turns),
        "faults": log.faults,
        "seconds": seconds,
        "turns_per_s": len(log.turns) / seconds,
        "overhead_p50_ms": percentile_ms(overheads, 50),
        "overhead_p99_ms": percentile_ms(overheads, 99),
        "cancel_p50_ms": percentile_ms(cancels, 50),
        "cancel_p99_ms": percentile_ms(cancels, 99),
        "peak_threads": most.threads,
        "peak_mib": most.memory_mib,
    }


async def measure(bench: Bench, options: argparse.Namespace, report: Report) -> None:
    work = Mixed(
        options.lanes, steps=options.steps, latency=options.latency_ms / 1000, fault_rate=options.fault_rate
    )
    title = (
        f"Load: lanes {work.lanes}, steps {work.steps}, "
        f"model latency {options.latency_ms:g} ms, fault rate {work.fault_rate:g}"
    )
    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=4) as progress:
        for via in command.ways(options.via):
            for count in options.sessions:
                bar = progress.add_task(f"{via}, {count} at once", total=count * work.turns)
                async with bench.warm(bench.ways[via]) as client:
                    row = await one_load(bench, client, count, work, partial(progress.advance, bar))
                progress.update(bar, completed=count * work.turns)  # A refused lane takes fewer turns.
                report.add(title, via=via, **row)
    if options.plot:
        from benchmarks.rig.plot import draw

        draw(title, report.tables[title], options.plot)


def main() -> None:
    parser = command.new_parser(__doc__)
    command.add_via(parser, "both")
    add = parser.add_argument
    add("--sessions", type=command.positives, default="1,10,100", help="sessions at once, for each load")
    add("--lanes", type=command.between(int, 0, 100), default=6, help="lanes in each step")
    add("--steps", type=command.positive, default=3, help="steps in each session")
    add("--latency-ms", type=command.between(float, 0, 60_000), default=200, help="the model's time to reply")
    add(
        "--fault-rate",
        type=command.between(float, 0, 1),
        default=0,
        help="the share of requests that get a 503, a cut stream or (in a lane) a 400, and of failing reads",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the figures against load, as .png, .svg or .pdf")
    command.run(measure, parser.parse_args())


if __name__ == "__main__":
    main()
