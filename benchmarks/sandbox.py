"""What the sandbox costs, and what the merge queue gains: ``python -m benchmarks.sandbox``."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

import anvil
from anvil.testing import Call, Request, Script, ScriptedModel
from benchmarks.rig.report import Report
from benchmarks.worktrees import LANES, write_repository

TABLE = "The sandbox and the merge queue"


def write_ignored(folder: Path, count: int) -> None:
    (folder / ".git/info/exclude").write_text("node_modules/\n")
    for number in range(count):
        if number % 25 == 0:
            (package := folder / f"node_modules/package{number // 25}").mkdir(parents=True)
        (package / f"module{number}.js").touch()


def run(folder: Path, script: Script, lane: Script = (), **options: Any) -> None:
    model = ScriptedModel(script, agents={"general-purpose": lane})
    options = {"sandbox": True, "worktree_lanes": True, "permission_mode": "bypassPermissions", **options}
    with anvil.Runtime(model=model, user_files=False, no_bifrost=True, **options) as runtime:
        runtime.new_session(folder).run("Go.")
    failures = [text for request in model.requests for text in request.results if text.startswith("Error:")]
    assert not failures, failures[0]


def task(prompt: str, mode: str) -> Call:
    return Call(
        "task", subagent_type="general-purpose", description="Job", prompt=prompt, permission_mode=mode
    )


def command_ms(folder: Path, commands: int) -> list[float]:
    """The medians of a step with one command: outside, confined and read-only. They take turns."""
    kinds = [{"outside_sandbox": True}, {}, {"read_only": True}]
    times: list[float] = []

    def script(request: Request) -> Call | str:
        times.append(time.perf_counter())
        if request.turn == 3 * (commands + 1):
            return "Done."
        return Call("run_shell_command", command=f"true {request.turn}", **kinds[request.turn % 3])

    run(
        folder, script, no_undo=True
    )  # A snapshot costs the same on both sides, and would drown the difference.
    steps = [1000 * (end - start) for start, end in itertools.pairwise(times)]
    return [
        statistics.median(steps[3 + kind :: 3]) for kind in range(3)
    ]  # The first round starts the sandbox.


def writer_start_secs(folder: Path) -> float:
    """From the model's call to the end of the lane's first command."""
    times: list[float] = []

    def root(request: Request) -> Call | str:
        times.append(time.perf_counter())
        return "Done." if request.turn else task("Look.", "worktree")

    def lane(request: Request) -> Call | str:
        times.append(time.perf_counter())
        return "Done." if request.turn else Call("run_shell_command", command="test -d node_modules")

    run(folder, root, lane)
    return times[2] - times[0]


def lanes_secs(folder: Path, mode: str, model_secs: float, check_secs: float) -> float:
    """An inherit lane runs the check as a command. The root's own check ends both runs, and is counted."""
    check = f"sleep {check_secs}"

    def lane(request: Request) -> list[Call] | str:
        if request.turn:
            return "Edited."
        time.sleep(model_secs)
        command = f"echo '# {mode}' >> {request.prompt}" + f"; {check}" * (mode == "inherit")
        return [Call("run_shell_command", command=command)]

    names = [f"package0/module{number}.py" for number in range(LANES)]
    started = time.perf_counter()
    run(folder, [[task(name, mode) for name in names], "Done."], lane, check=check)
    seconds = time.perf_counter() - started
    assert all((folder / name).read_text().endswith(f"# {mode}\n") for name in names)
    return seconds


def download(folder: Path, megabytes: int) -> tuple[float, float, float]:
    """The proxy's MB/s, the MB that Anvil grows by, and how much it slows another session's steps."""
    with (folder / "large").open("wb") as file:
        file.truncate(megabytes * 10**6)
    serve = [sys.executable, "-u", "-m", "http.server", "-b", "127.0.0.2", "0"]
    steps: dict[bool, list[float]] = {False: [], True: []}
    speeds: list[float] = []
    times: list[float] = []
    growth, process = 0, psutil.Process()

    def look(request: Request) -> Call | str:
        if request.prompt == "Download.":
            speeds.extend(float(text) / 1e6 for text in request.results)
            fetch = f"curl -sf -o /dev/null -w '%{{speed_download}}' http://{host}/large"
            return "Done." if request.turn == 5 else Call("run_shell_command", command=fetch)
        times.append(time.perf_counter())
        return (
            "Done."
            if request.turn == 20
            else Call("read_file", file_path=f"package0/module{request.turn % 2}.py")
        )

    with subprocess.Popen(serve, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        assert server.stdout
        host = f"127.0.0.2:{int(server.stdout.readline().split()[5])}"
        options: dict[str, Any] = {"sandbox": True, "sandbox_host": [host], "permission_mode": "acceptEdits"}
        runtime = anvil.Runtime(
            model=ScriptedModel(look), user_files=False, no_bifrost=True, no_undo=True, **options
        )
        with contextlib.ExitStack() as cleanup, runtime, ThreadPoolExecutor() as pool:
            cleanup.callback(server.kill)
            downloader, reader = runtime.new_session(folder), runtime.new_session(folder)
            for busy in (False, True, False, True):
                before = process.memory_info().rss
                work = pool.submit(downloader.run, "Download.") if busy else pool.submit(time.sleep, 0.2)
                while not work.done():
                    times.clear()
                    reader.run("Read.")
                    steps[busy] += (end - start for start, end in itertools.pairwise(times))
                    growth = max(growth, busy * (process.memory_info().rss - before))
                    reader.close()
                    reader = runtime.new_session(folder)
    (folder / "large").unlink()
    return (
        statistics.median(speeds),
        growth / 1e6,
        statistics.median(steps[True]) / statistics.median(steps[False]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=5000, help="tracked, for commands and a writer's start")
    parser.add_argument("--ignored", type=int, default=45_000)
    parser.add_argument("--commands", type=int, default=40)
    parser.add_argument("--megabytes", type=int, default=200, help="of each download")
    parser.add_argument("--model-secs", type=float, default=5)
    parser.add_argument("--check-secs", type=float, default=1)
    parser.add_argument("--json", type=Path)
    options, report = parser.parse_args(), Report()
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(HOME=home, ANVIL_HOME=f"{home}/anvil")
        write_repository(folder := Path(home, "repository"), options.files)
        write_ignored(folder, options.ignored)
        os.sync()
        outside, confined, read_only = command_ms(folder, options.commands)
        speed, growth, slowdown = download(folder, options.megabytes)
        start = statistics.median(writer_start_secs(folder) for _ in range(3))
        inherit, writers = (
            lanes_secs(folder, mode, options.model_secs, options.check_secs)
            for mode in ("inherit", "worktree")
        )
    for figure, value, target, is_met in (
        ("A step with a command outside the sandbox, ms", outside, "", None),
        ("More for a confined command, ms", confined - outside, "under 5", confined - outside < 5),
        ("More for a read-only command, ms", read_only - outside, "", None),
        ("A download through the proxy, MB/s", speed, "over 100", speed > 100),
        ("Growth of Anvil's memory meanwhile, MB", growth, "", None),
        ("Times slower for another session's steps", slowdown, "1.5 at most", slowdown <= 1.5),
        ("A writer's start, s", start, "under 1", start < 1),
        ("Six inherit lanes, s", inherit, "", None),
        ("Six writers, s", writers, "", None),
        ("Times sooner", inherit / writers, "2 or more", inherit / writers >= 2),
    ):
        verdict = "" if is_met is None else "met" if is_met else "missed"
        report.add(TABLE, figure=figure, value=value, target=target, verdict=verdict)
    report.show()
    if options.json:
        report.save(options.json, vars(options))


if __name__ == "__main__":
    main()
