"""A file of scripted jobs, and the processes of `anvil batch` that run it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Any

import msgspec
import psutil

from benchmarks.rig.bench import Bench
from benchmarks.rig.client import BenchmarkError
from benchmarks.rig.work import Work


def commit_workspace(bench: Bench) -> None:
    script = "git init -q && git add . && git -c user.name=a -c user.email=a@example.invalid commit -qm files"
    subprocess.run(script, shell=True, cwd=bench.workspace, env=bench.environment(), check=True)


class Batch:
    """``place`` is ``repo``, ``cwd`` or ``both``, by turns. Jobs in place share ``folders`` workspaces."""

    def __init__(self, bench: Bench, place: str, works: Iterable[Work], folders: int) -> None:
        self._bench = bench
        self.folder = Path(tempfile.mkdtemp(dir=bench.workspace.parent))
        self._file, self.out = self.folder / "jobs.jsonl", self.folder / "out"
        self._count = 0
        with open(self._file, "w") as file:
            for number, work in enumerate(works):
                if place == "repo" or (place == "both" and number % 2):
                    where = {"repo": str(bench.workspace)}
                else:
                    where = {"cwd": str(cwd := self.folder / str(number % folders))}
                    if not cwd.exists():
                        shutil.copytree(bench.workspace, cwd, ignore=shutil.ignore_patterns(".git"))
                job = {"id": number, "prompt": msgspec.json.encode(work).decode(), **where}
                print(json.dumps(job), file=file)
                self._count += 1

    @contextlib.asynccontextmanager
    async def running(self, *flags: str, **env: str) -> AsyncIterator[asyncio.subprocess.Process]:
        with open(self.folder / "stderr", "wb") as stderr:
            process = await asyncio.create_subprocess_exec(
                *(*self._bench.anvil, "batch", self._file, "--out", self.out, *flags),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                env=self._bench.environment() | env,
            )
        try:
            yield process
        finally:
            if process.returncode is None:
                process.terminate()
                await process.wait()

    @staticmethod
    def processes(process: asyncio.subprocess.Process) -> list[psutil.Process]:
        """The batch's own, and then its workers."""
        parent = psutil.Process(process.pid)
        return [parent, *(child for child in parent.children() if "anvil.batch.worker" in child.cmdline())]

    def check_all_done(self) -> list[dict[str, Any]]:
        results = [json.loads(line) for line in (self.out / "results.jsonl").read_bytes().splitlines()]
        if [(each["id"], each["status"]) for each in results] != [(n, "done") for n in range(self._count)]:
            raise BenchmarkError(f"Not every job is done.\n{(self.folder / 'stderr').read_text()[-2000:]}")
        return results
