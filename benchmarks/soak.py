"""What a process holds for idle sessions, and whether that grows as prompts come and go."""

from __future__ import annotations

import argparse
import asyncio
import time
from dataclasses import asdict

from benchmarks.rig import command
from benchmarks.rig.bench import Bench
from benchmarks.rig.client import Client
from benchmarks.rig.gauges import Held, held
from benchmarks.rig.report import Report
from benchmarks.rig.work import Mixed, Reads

SAMPLES = 10
AT_ONCE = 4
SESSION = (Mixed(2, steps=1), *[Reads(steps=1)] * 9)  # The prompts of one session that comes and goes.


async def at_rest(client: Client) -> Held:
    await asyncio.sleep(0.2)  # Threads that were told to stop need a moment.
    return held(client.pid)


async def idle(bench: Bench, via: str, count: int, report: Report) -> None:
    async def record(state: str, seconds: float) -> None:
        now = await at_rest(client)
        added = now.memory_mib - before.memory_mib
        report.add(
            "Idle sessions",
            via=via,
            sessions=count,
            state=state,
            seconds=seconds,
            added_mib=added,
            **asdict(now),
        )

    async with bench.warm(bench.ways[via]) as client:
        before, started = await at_rest(client), time.monotonic()
        sessions = [await client.open() for _ in range(count)]
        await record("opened", time.monotonic() - started)
        await record("each prompted", sum([await client.run(each, Reads(steps=1)) for each in sessions]))
        started = time.monotonic()
        for session in sessions:
            await client.close(session)
        await record("closed", time.monotonic() - started)


async def churn(bench: Bench, via: str, prompts: int, report: Report) -> None:
    async def one_session() -> None:
        async with places:
            session = await client.open()
            for work in SESSION:
                await client.run(session, work)
            await client.close(session)

    places, total, done = asyncio.Semaphore(AT_ONCE), max(prompts // len(SESSION), 1), 0
    async with bench.warm(bench.ways[via]) as client:
        for goal in marks(total):
            started = time.monotonic()
            async with asyncio.TaskGroup() as group:
                for _ in range(goal - done):
                    group.create_task(one_session())
            rate, done = (goal - done) * len(SESSION) / (time.monotonic() - started), goal
            bench.log()
            row = {"prompts": done * len(SESSION), "prompts_per_s": rate}
            report.add("Sessions opened and closed", via=via, **row, **asdict(await at_rest(client)))


async def one_long_session(bench: Bench, via: str, prompts: int, report: Report) -> None:
    async with bench.warm(bench.ways[via]) as client:
        session, done = await client.open(), 0
        before = await at_rest(client)
        for goal in marks(prompts):
            for _ in range(goal - done):
                await client.run(session, Reads(steps=1))
            now, done = await at_rest(client), goal
            report.add(
                "One session",
                via=via,
                prompts=done,
                request_kib=bench.log().turns[-1].size / 1024,
                added_kib_per_prompt=(now.memory_mib - before.memory_mib) * 1024 / done,
                **asdict(now),
            )


def marks(total: int) -> list[int]:
    """The counts at which to sample, evenly spread and ending at the total."""
    return sorted({total * number // SAMPLES for number in range(1, SAMPLES + 1)} - {0})


async def measure(bench: Bench, options: argparse.Namespace, report: Report) -> None:
    for via in command.ways(options.via):
        for count in options.idle:
            await idle(bench, via, count, report)
        await churn(bench, via, options.prompts, report)
        await one_long_session(bench, via, options.long_session, report)


def main() -> None:
    parser = command.new_parser(__doc__)
    command.add_via(parser, "acp")
    add = parser.add_argument
    add("--idle", type=command.positives, default="100,1000", help="idle sessions, for each fresh process")
    add("--prompts", type=command.positive, default=10_000, help="over sessions of ten prompts each")
    add("--long-session", type=command.positive, default=1000, help="prompts in the one long session")
    command.run(measure, parser.parse_args())


if __name__ == "__main__":
    main()
