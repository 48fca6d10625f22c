"""Measures the merge queue: ``python -m benchmarks.merge_queue {checks,large,replay,kills}``.

checks  Six writers under a check of 2 s, and thirty that each add a module and a changelog line.
large   The start of a writer and a checked landing, on 5,000 and on 100,000 files. See ``--against``.
replay  A repository's consecutive commits as concurrent lanes, and how many of them land unaided.
kills   Kills aimed at landings. After each, loading the session must leave the change whole or absent.
"""

import argparse
import os
import random
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import anvil
from anvil.testing import Call, Request, ScriptedModel
from benchmarks.worktrees import write_repository

Lane = Callable[[Request], Any]
CHECK_SECS, KILLED_FILES = 2, 60


def writers(names: Sequence[str]) -> list[Call]:
    return [
        Call(
            "task", subagent_type="general-purpose", description=name, prompt=name, permission_mode="worktree"
        )
        for name in names
    ]


def runtime_for(steps: Sequence[Any], lane: Lane, **settings: Any) -> anvil.Runtime:
    model = ScriptedModel([*steps, "Done."], agents={"general-purpose": lane})
    return anvil.Runtime(model=model, user_files=False, worktree_lanes=True, no_bifrost=True, **settings)


def timed_events(folder: Path, steps: Sequence[Any], lane: Lane, **settings: Any) -> list[tuple[float, Any]]:
    with runtime_for(steps, lane, sandbox=True, **settings) as runtime:
        session = runtime.new_session(folder, permission_mode="acceptEdits")
        began = time.perf_counter()
        return [(time.perf_counter() - began, event) for event in session.prompt("Go.")]


def landed(events: Sequence[tuple[float, Any]]) -> int:
    return sum(bool(lane.change) and lane.change.status == "landed" for lane in events[-1][1].result.lanes)


def checks(home: Path) -> None:
    def lane(request: Request) -> Any:
        module = Call("write_file", file_path=f"{request.prompt}.py", content="pass\n")
        line = Call(
            "edit", file_path="CHANGES", old_string="News\n", new_string=f"News\n- {request.prompt}\n"
        )
        return "Done." if request.turn else [module, line]

    for count, target in (6, 3 * CHECK_SECS), (30, 4 * CHECK_SECS + 30 * 0.3):
        (folder := home / str(count)).mkdir()
        (folder / "CHANGES").write_text("News\n\nOld\n")
        write_repository(folder, 100)
        step = writers([f"module_{number}" for number in range(count)])
        check = f"sleep {CHECK_SECS}; date +%N"  # Each run has an output of its own.
        events = timed_events(folder, [step], lane, check=check, max_parallel=count, lane_controls=True)
        runs = {event.check.output for _, event in events if isinstance(event, anvil.CheckFinished)}
        repairs = sum(isinstance(event, anvil.ChangeSentBack) for _, event in events)
        print(
            f"{count} writers: {landed(events)} landed in "
            f"{events[-1][0]:.1f} s (the target is {target:g} s), "
            f"with {len(runs)} runs of the check and {repairs} repairs"
        )


def large(home: Path, against: str | None) -> None:
    for files in 5000, 100_000:
        write_repository(folder := home / str(files), files)
        for python in filter(None, (against, sys.executable)):
            print(f"{files:,} files, {python}:", end=" ", flush=True)
            # The other Python must find this package of benchmarks, but its own Anvil.
            (path := Path(tempfile.mkdtemp(dir=home))).joinpath("benchmarks").symlink_to(
                Path(__file__).parent
            )
            environment = os.environ | {"ANVIL_HOME": str(path / "anvil-home")}
            code = f"from benchmarks.merge_queue import *; three_steps(Path({str(folder)!r}))"
            subprocess.run([python, "-c", code], cwd=path, env=environment, check=True)


def three_steps(folder: Path) -> None:
    def lane(request: Request) -> Any:
        return "Done." if request.turn else Call("write_file", file_path=request.prompt, content="new\n")

    steps = [writers([f"{os.getpid()}-{step}.txt"]) for step in range(3)]
    events = timed_events(folder, steps, lane, check="true")
    queued, started, ended, finished = (
        [
            moment
            for moment, event in events
            if isinstance(event, kind) and ("Lane" in kind.__name__ or not event.lane)
        ]
        for kind in (anvil.CallQueued, anvil.LaneStarted, anvil.LaneFinished, anvil.CallFinished)
    )
    assert len(list(folder.glob(f"{os.getpid()}-*"))) == len(steps)
    print(
        f"the first writer starts in {started[0] - queued[0]:.2f} s and the last in "
        f"{started[-1] - queued[-1]:.2f} s, a checked landing takes {finished[-1] - ended[-1]:.2f} s, "
        f"and the peak memory is {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB"
    )


def replay(home: Path, repository: str, groups: int, width: int) -> None:
    """Each lane makes one commit's change on the group's base.

    One that needs an earlier commit is left out.
    """

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=folder, text=True)

    def lane(request: Request) -> Any:
        patch = shlex.quote(f".commits/{request.prompt}")
        return "Done." if request.turn else Call("run_shell_command", command=f"git apply {patch}")

    subprocess.run(["git", "clone", "-q", repository, folder := home / "replayed"], check=True)
    commits = git("rev-list", "--first-parent", "--reverse", f"-{groups * width + 1}", "HEAD").split()
    (folder / ".commits").mkdir()
    tried = unaided = 0
    for start in range(0, len(commits) - width, width):
        git("reset", "-q", "--hard", commits[start])
        git("clean", "-qfd", "-e", ".commits")
        names = []
        for commit in commits[start + 1 : start + 1 + width]:
            git("diff", "--binary", f"--output=.commits/{commit}", f"{commit}^", commit)
            fits = subprocess.run(
                ["git", "apply", "--check", f".commits/{commit}"], cwd=folder, capture_output=True
            )
            names += [commit] * (fits.returncode == 0)
        tried += len(names)
        unaided += (
            landed(timed_events(folder, [writers(names)], lane, check="true", repairs=0)) if names else 0
        )
    print(
        f"{tried} of {len(commits) - 1} commits apply to their "
        f"group's base, and {unaided} of those land unaided"
    )


def kills(home: Path, count: int) -> None:
    dice, found = random.Random(0), Counter[str]()
    for number in range(count):
        write_repository(folder := home / str(number), KILLED_FILES)
        modules = sorted(folder.glob("package*/*.py"))
        code = f"from benchmarks.merge_queue import *; land_until_killed(Path({str(folder)!r}))"
        with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as child:
            assert child.stdout
            session_id, aim = child.stdout.readline().strip(), dice.choice(modules)
            while child.poll() is None and "ADDED" not in aim.read_text():
                pass
            time.sleep(dice.choice((0, 0, dice.random() / 20)))
            child.kill()
        was_partial = len({module.read_text().count("ADDED") for module in modules}) > 1
        with runtime_for([], lambda _: "Done.", store=True) as runtime:
            runtime.load_session(session_id, folder).close()
        added = frozenset(module.read_text().count("ADDED") for module in modules)
        strays = [path for path in folder.glob("package*/*") if path not in modules]
        found[
            "absent" if added == {0} and not strays else "whole" if added == {1} and not strays else "WRONG"
        ] += 1
        found["killed halfway"] += was_partial
    print(dict(found))
    sys.exit(found["WRONG"] > 0)


def land_until_killed(folder: Path) -> None:
    names = [str(module.relative_to(folder)) for module in folder.glob("package*/*.py")]
    edits = [
        Call("edit", file_path=name, old_string="NUMBER", new_string="# ADDED\nNUMBER") for name in names
    ]
    with runtime_for(
        [writers(["all"])], lambda request: "Done." if request.turn else edits, store=True
    ) as runtime:
        session = runtime.new_session(folder, permission_mode="acceptEdits")
        print(session.id, flush=True)
        session.run("Go.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("checks", "large", "replay", "kills"))
    parser.add_argument("--against", metavar="PYTHON", help="the Python of another install, for large")
    parser.add_argument("--repository", default=".", help="for replay")
    parser.add_argument("--groups", type=int, default=20, help="of five commits, for replay")
    parser.add_argument("--count", type=int, default=200, help="of kills")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        os.environ.update(HOME=scratch, ANVIL_HOME=f"{scratch}/anvil")
        home = Path(scratch, "work")
        home.mkdir()
        match options.what:
            case "checks":
                checks(home)
            case "large":
                large(home, options.against)
            case "replay":
                replay(home, options.repository, options.groups, 5)
            case _:
                kills(home, options.count)


if __name__ == "__main__":
    main()
