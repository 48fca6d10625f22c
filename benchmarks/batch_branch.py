"""How soon the jobs of one repository land on a branch, and whether kills change what comes out."""

from __future__ import annotations

import argparse
import asyncio
import os
import random
import subprocess
import time
from collections import Counter
from typing import cast

from msgspec.structs import replace

from benchmarks.batch_kills import Forgetful, Killer
from benchmarks.rig import command
from benchmarks.rig.batches import Batch, commit_workspace
from benchmarks.rig.bench import Bench
from benchmarks.rig.client import BenchmarkError
from benchmarks.rig.model import Model
from benchmarks.rig.report import Report
from benchmarks.rig.script import Conversation
from benchmarks.rig.work import Call, Work

FILES = 1000
AGREES = '[ "$(ls new | wc -l)" = "$(grep -c ^- CHANGELOG)" ]'


class AddsModule(Work, frozen=True):
    """Adds a module, and a line at the top of the changelog. It tries again if a kill cut that short."""

    succeeded: tuple[int, ...] = ()

    def calls(self, step: int) -> list[Call]:
        name = self.name
        adding = (
            f"echo 'X = 1' > new/{name}.py; grep -qx -- '- {name}' "
            f"CHANGELOG || sed -i '1a - {name}' CHANGELOG"
        )
        return [Call("run_shell_command", {"command": f"mkdir -p new; {adding}"}, "")]


class Persistent(Forgetful):
    """It makes its call again until that has succeeded once."""

    kind = AddsModule

    def hear(self, body: bytes) -> tuple[Conversation, None]:
        talk, _ = super().hear(body)
        work = cast("AddsModule", talk.work)
        return Conversation(replace(work, steps=talk.step + (not work.succeeded)), 0, talk.step), None


def verify(batch: Batch, count: int) -> int:
    """Raise unless each job is one commit, in order, whose files agree. Returns the number of repairs."""
    results = batch.check_all_done()
    (folder,) = batch.out.glob("branches/*.git")

    def git(*arguments: str) -> list[str]:
        done = subprocess.run(
            ["git", f"--git-dir={folder}", *arguments], capture_output=True, check=True, text=True
        )
        return done.stdout.splitlines()

    commits = [line.split() for line in git("log", "--reverse", "--format=%H %s", "work")[1:]]
    if [subject for _, subject in commits] != list(map(str, range(count))):
        raise BenchmarkError("The branch does not have each job once, in the file's order.")
    for number, (commit, _) in enumerate(commits, 1):
        if not len(git("ls-tree", f"{commit}:new")) == len(git("show", f"{commit}:CHANGELOG")) - 1 == number:
            raise BenchmarkError(f"The commit {commit} fails the check.")
    return sum(result["repairs"] for result in results)


async def measure(bench: Bench, options: argparse.Namespace, report: Report) -> None:
    for number in range(FILES):
        (folder := bench.workspace / f"package{number % 20}").mkdir(exist_ok=True)
        (folder / f"module{number}.py").write_text(f"NUMBER = {number}\n" * 50)
    (bench.workspace / "CHANGELOG").write_text("Changes\n")
    commit_workspace(bench)
    script = Persistent()
    async with await asyncio.start_server(Model(script).converse, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        env = {"OPENAI_BASE_URL": url, "GIT_AUTHOR_NAME": "a", "GIT_AUTHOR_EMAIL": "a@example.invalid"}
        for run in options.runs.split(","):
            count, jobs, kills = map(int, run.split(":"))
            batch = Batch(bench, "repo", (AddsModule(name=f"job{n}", latency=1) for n in range(count)), 0)
            killer, started = (
                Killer(script, random.Random(options.seed), kills, Counter(), 4),
                time.monotonic(),
            )
            cpu_before = sum(os.times()[2:4])
            await killer.harass(
                batch, ("--jobs", str(jobs), "--branch", "work", "--check", f"sleep 1; {AGREES}"), env
            )
            seconds, load = time.monotonic() - started, os.getloadavg()[0]
            cpu_seconds = sum(os.times()[2:4]) - cpu_before
            report.add(
                "Every job landed, in order",
                jobs=count,
                at_once=jobs,
                kills=killer.kills.total(),
                repairs=verify(batch, count),
                time_s=seconds,
                cpu_s=cpu_seconds,
                load=load,
            )


def main() -> None:
    parser = command.new_parser(__doc__)
    runs = "100:1:0,100:12:0,100:12:30,1000:12:0"
    parser.add_argument(
        "--runs", default=runs, help="for each batch: its jobs, how many at once, and the kills"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(time_limit=3600)
    command.run(measure, parser.parse_args())


if __name__ == "__main__":
    main()
