"""What storing a session costs, and what a long one costs, through ACP."""

from __future__ import annotations

import argparse
import statistics
import time

from benchmarks.rig import command
from benchmarks.rig.bench import Bench, Command
from benchmarks.rig.client import BenchmarkError
from benchmarks.rig.report import Report
from benchmarks.rig.script import Turn
from benchmarks.rig.work import Reads, Work, Writes

NEAR = 5  # The figure for a step is the median of those this near to it.


async def step_ms(bench: Bench, agent: Command, work: Work) -> float:
    async with bench.warm(agent) as client:
        return await client.run(await client.open(), work) / work.steps * 1000


async def cost_of_storing(bench: Bench, steps: int, runs: int, report: Report) -> None:
    for name, work in (("one read", Reads(steps=steps)), ("one write", Writes(steps=steps))):
        stored, unstored = [], []
        for _ in range(runs):  # By turns, so that a busy moment hits both.
            stored.append(await step_ms(bench, bench.anvil, work))
            unstored.append(await step_ms(bench, [*bench.anvil, "--no-store"], work))
        on, off = statistics.median(stored), statistics.median(unstored)
        report.add("The store's share", step=name, stored_ms=on, unstored_ms=off, added_ms=on - off)


def cost_of_length(bench: Bench, turns: list[Turn], step: int, report: Report) -> None:
    near = turns[max(step - NEAR, 1) : step + NEAR + 1]
    report.add(
        "A step as a session grows",
        step=step,
        overhead_ms=statistics.median(turn.overhead * 1000 for turn in near if turn.overhead),
        bytes_sent=turns[step].size,
        bare_request_ms=bench.bare_request(turns[step].size) * 1000,
    )


async def load_ms(bench: Bench, session: str) -> float:
    async with bench.spawn(bench.anvil) as client:
        started = time.monotonic()
        if not (await client.load(session)).endswith("is done."):
            raise BenchmarkError("session/load did not replay the session to its end.")
        return (time.monotonic() - started) * 1000


async def measure(bench: Bench, options: argparse.Namespace, report: Report) -> None:
    await cost_of_storing(bench, options.steps, options.runs, report)
    for length in options.lengths:
        async with bench.warm(bench.anvil) as client:
            session = await client.open()
            await client.run(session, Reads(steps=length))
            turns = bench.log().turns
        if length == options.lengths[0] > 10:
            cost_of_length(bench, turns, 10, report)
        cost_of_length(bench, turns, length, report)
        loading = statistics.median([await load_ms(bench, session) for _ in range(options.runs)])
        report.add("Loading in a fresh process", steps=length, load_ms=loading, ms_per_step=loading / length)


def main() -> None:
    parser = command.new_parser(__doc__)
    add = parser.add_argument
    add("--runs", type=command.positive, default=5, help="fresh processes for each median")
    add("--steps", type=command.positive, default=100, help="steps with and without the store")
    add("--lengths", type=command.positives, default="1000,10000", help="steps of each long session")
    command.run(measure, parser.parse_args())


if __name__ == "__main__":
    main()
