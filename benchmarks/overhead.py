"""What Anvil adds to a model's time, through ACP with the store on. Each figure is a median of runs."""

from __future__ import annotations

import argparse
import asyncio
import math
import statistics
import sys
import time
from collections.abc import Sequence

from benchmarks.rig import command
from benchmarks.rig.bench import Bench, Command
from benchmarks.rig.gauges import held
from benchmarks.rig.report import Report
from benchmarks.rig.work import Agent, Flood, Lanes, Reads, Work

REQUEST_SIZE = "first request, bytes"
CHUNK_RATE = "one stream, chunks a second"

Figures = dict[str, float]


async def one_run(bench: Bench, agent: Agent, program: Command, options: argparse.Namespace) -> Figures:
    """In a fresh process, and each piece of work in a fresh session."""

    async def delegating_session() -> str:
        session = await client.open()
        if agent == "fast-agent":  # Its flag --subagents has no effect on an ACP session.
            await client.prompt(session, "/subagents on")
        return session

    async with bench.spawn(program) as client:
        session = await client.open()
        opened = time.monotonic() - client.spawned_at
        await client.run(session, Work())
        answered = time.monotonic() - client.spawned_at
        memory, size = held(client.pid).memory_mib, bench.log().turns[0].size
        reads = math.nan  # goose has no tool that reads a file.
        if agent != "goose":
            reads = await client.run(await client.open(), Reads(steps=options.steps, agent=agent))
        six_lanes = Lanes(6, Work(latency=1), steps=1, agent=agent)
        lanes = await client.run(await delegating_session(), six_lanes)
        flood = await client.run(await client.open(), Flood(options.chunks))
        # This comes last, because goose may not answer after it.
        [cancel] = await bench.cancel_times(client, [await delegating_session()], 6, 0.02, agent=agent)
    return {
        "spawn to session/new response, ms": opened * 1000,
        "spawn to first answer, ms": answered * 1000,
        f"one-read step (mean of {options.steps}), ms": reads / options.steps * 1000,
        "six 1 s lanes, ms over 1 s": (lanes - 1) * 1000,
        "cancel with six lanes streaming, ms": cancel * 1000,
        "memory after one prompt, MiB": memory,
        REQUEST_SIZE: size,
        CHUNK_RATE: options.chunks / flood,
    }


async def finished_run(bench: Bench, agent: Agent, program: Command, options: argparse.Namespace) -> Figures:
    """goose sometimes stops answering. Such a run is reported and repeated, within the overall time limit."""
    while True:
        try:
            async with asyncio.timeout(options.goose_secs if agent == "goose" else None):
                return await one_run(bench, agent, program, options)
        except TimeoutError:
            print(f"{agent} did not finish a run, which is repeated.", file=sys.stderr)


def floors(bench: Bench, request_size: int) -> Figures:
    return {
        "Python starts": bench.bare_start("") * 1000,
        "with pykka and msgspec": bench.bare_start("import pykka, msgspec") * 1000,
        "with asyncio too": bench.bare_start("import pykka, msgspec, asyncio") * 1000,
        "one httpx request": bench.bare_request(request_size) * 1000,
    }


def medians(runs: Sequence[Figures]) -> Figures:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


async def measure(bench: Bench, options: argparse.Namespace, report: Report) -> None:
    agents: dict[str, tuple[Agent, Command]] = {"anvil": ("anvil", bench.anvil)}
    if options.against:
        agents["other"] = "anvil", bench.other_install(options.against)
    if options.peer:
        agents["fast-agent"] = "fast-agent", bench.fast_agent(options.peer)
    if options.goose:
        agents["goose"] = "goose", bench.goose(options.goose)
    for other in list(agents.values())[1:]:  # Its bytecode and its database are then made, as Anvil's are.
        await finished_run(bench, *other, options)
    runs: dict[str, list[Figures]] = {name: [] for name in agents}
    bare = []
    for _ in range(options.runs):  # By turns, so that a busy moment hits all.
        for name, agent in agents.items():
            runs[name].append(await finished_run(bench, *agent, options))
        bare.append(floors(bench, int(runs["anvil"][0][REQUEST_SIZE])))
    ours = runs.pop("anvil")
    for figure, value in medians(ours).items():
        spread = [run[figure] for run in ours]
        theirs = {name: medians(each)[figure] for name, each in runs.items()}
        beside = {name: "" if math.isnan(each) else each for name, each in theirs.items()}
        report.add("Overhead", figure=figure, anvil=value, least=min(spread), most=max(spread), **beside)
    for name, value in medians(bare).items():
        report.add("Floors", figure=name, ms=value)


def main() -> None:
    parser = command.new_parser(__doc__)
    add = parser.add_argument
    add("--runs", type=command.positive, default=7, help="fresh processes of each agent")
    add("--steps", type=command.positive, default=50, help="one-read steps")
    add("--chunks", type=command.positive, default=20_000, help="chunks in the one stream")
    add("--against", type=command.executable, metavar="PATH", help="another anvil to run side by side")
    add("--peer", type=command.executable, metavar="PATH", help="a fast-agent-acp to run side by side")
    add("--goose", type=command.executable, metavar="PATH", help="a goose to run side by side")
    add("--goose-secs", type=command.positive, default=30, help="repeat a run of goose that takes longer")
    command.run(measure, parser.parse_args())


if __name__ == "__main__":
    main()
