"""Kills `anvil batch` and its workers at random moments. Fails if a job is lost or a change is made twice."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import random
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from benchmarks.rig import command
from benchmarks.rig.batches import Batch, commit_workspace
from benchmarks.rig.bench import Bench
from benchmarks.rig.client import BenchmarkError
from benchmarks.rig.model import Model
from benchmarks.rig.report import Report
from benchmarks.rig.script import Conversation, Script
from benchmarks.rig.work import ERROR, Call, Work

VICTIMS = ("everything", "a worker", "the batch alone")
STEPS = 4
FOLDERS = 8


class Appends(Work, frozen=True):
    """Each step adds a line to a file in the workspace, and to ``diary``, which no fresh checkout resets."""

    diary: str
    succeeded: tuple[int, ...] = ()

    def calls(self, step: int) -> list[Call]:
        adding = f"echo {self.name}/{step} | tee -a log >> {shlex.quote(self.diary)}"
        return [Call("run_shell_command", {"command": adding}, "")]

    def answer(self) -> list[str]:
        return [json.dumps([f"{self.name}/{step}" for step in self.succeeded])]


class Forgetful(Script):
    """It goes by each request alone, since a kill may have lost its last reply."""

    kind: type[Work] = Appends

    def __init__(self) -> None:
        super().__init__()
        self.heard = asyncio.Event()

    def hear(self, body: bytes) -> tuple[Conversation, None]:
        self.heard.set()
        messages = json.loads(body)["messages"]
        asked = next(message["content"] for message in messages if message["role"] == "user")
        asked = asked if isinstance(asked, str) else asked[0]["text"]
        work = msgspec.convert(json.JSONDecoder().raw_decode(asked)[0], self.kind)
        results = [message["content"] for message in messages if message["role"] == "tool"]
        succeeded = tuple(step for step, text in enumerate(results) if not text.startswith(ERROR))
        return Conversation(msgspec.structs.replace(work, succeeded=succeeded), 0, len(results)), None

    def end(self, talk: Conversation) -> None:
        pass


@dataclass
class Killer:
    script: Forgetful
    chance: random.Random
    left: int
    kills: Counter[str]
    longest_wait: float = 0.3  # From a request of the model to a kill.

    async def harass(self, batch: Batch, flags: Sequence[str], env: Mapping[str, str]) -> None:
        """Run the batch again and again, until it ends by itself."""
        while True:
            async with batch.running(*flags, **env) as process:
                exited = asyncio.create_task(process.wait())
                while self.left and not exited.done():
                    await self._a_random_moment(exited)
                    with contextlib.suppress(psutil.NoSuchProcess):
                        if self._kill(batch.processes(process)) in ("everything", "the batch alone"):
                            break
                if await exited >= 0:
                    return

    async def _a_random_moment(self, exited: asyncio.Task[int]) -> None:
        """Mostly while jobs run, and sometimes while processes start."""
        is_early = self.chance.random() < 0.2
        if not is_early:
            self.script.heard.clear()
            heard = asyncio.create_task(self.script.heard.wait())
            await asyncio.wait([heard, exited], return_when=asyncio.FIRST_COMPLETED)
            heard.cancel()
        await asyncio.wait([exited], timeout=self.chance.uniform(0, 1.5 if is_early else self.longest_wait))

    def _kill(self, processes: list[psutil.Process]) -> str:
        victim = self.chance.choice(VICTIMS) if processes[1:] else VICTIMS[0]
        chosen = processes if victim == "everything" else processes[:1]
        for process in [self.chance.choice(processes[1:])] if victim == "a worker" else reversed(chosen):
            process.kill()
        self.left -= 1
        self.kills[victim] += 1
        return victim


def judge(batch: Batch, diary: Path) -> Counter[str]:
    """A job's answer lists the lines that it was told it had added."""
    made = Counter(diary.read_text().split())
    found = Counter(line for log in batch.folder.glob("*/log") for line in log.read_text().split())
    told = []
    for result in (results := batch.check_all_done()):
        told += json.loads(result["result"])
        if "patch" in result:
            lines = (batch.out / result["patch"]).read_text().splitlines()
            found.update(line[1:] for line in lines if line.startswith("+job"))
    return Counter(
        jobs=len(results),
        changes=len(made),
        cut_short=len(results) * STEPS - len(told),
        repeated=sum(count > 1 for count in (made | found).values()),
        lost=sum(line not in found for line in told),
    )


async def measure(bench: Bench, options: argparse.Namespace, report: Report) -> None:
    commit_workspace(bench)
    killer = Killer(Forgetful(), random.Random(options.seed), options.kills, Counter())
    totals, diary = Counter[str](), bench.workspace.parent / "diary"
    async with await asyncio.start_server(Model(killer.script).converse, "127.0.0.1", 0) as server:
        while killer.left:
            diary.write_text("")
            works = (Appends(str(diary), name=f"job{n}", steps=STEPS) for n in range(options.jobs))
            batch = Batch(bench, "both", works, FOLDERS)
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
            await killer.harass(batch, ("--processes", "2", "--jobs", "6"), {"OPENAI_BASE_URL": url})
            totals.update(judge(batch, diary))
    report.add("SIGKILL of", **{victim.replace(" ", "_"): killer.kills[victim] for victim in VICTIMS})
    report.add("Every job ended as done", **totals)
    if totals["repeated"] or totals["lost"]:
        raise BenchmarkError("A change was repeated or lost.")


def main() -> None:
    parser = command.new_parser(__doc__)
    add = parser.add_argument
    add("--kills", type=command.positive, default=100)
    add("--jobs", type=command.positive, default=100, help="in each batch; half in place, half in checkouts")
    add("--seed", type=int, default=0)
    command.run(measure, parser.parse_args())


if __name__ == "__main__":
    main()
