"""What snapshots add to a prompt in a large repository, and how long an undo takes."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import anvil
from anvil.testing import Call, ScriptedModel
from benchmarks.rig import command
from benchmarks.rig.report import Report
from benchmarks.worktrees import write_repository

FILE = "package0/module0.py"
CALLS: dict[str, Callable[[str], Call]] = {
    "reads a file": lambda name: Call("read_file", file_path=FILE),
    "writes a file": lambda name: Call("write_file", file_path=name, content=name),
    "runs a command that changes a file": lambda name: Call("run_shell_command", command=f"echo >> {FILE}"),
    "runs a command that makes a file": lambda name: Call("run_shell_command", command=f"touch {name}"),
}
FIRST = "runs the session's first command"


@contextlib.contextmanager
def opened(folder: Path, *, no_undo: bool) -> Iterator[anvil.Session]:
    model = ScriptedModel(
        lambda request: "Done." if request.turn else CALLS[request.prompt](os.urandom(4).hex())
    )
    with anvil.Runtime(
        model=model, store=True, user_files=False, no_bifrost=True, no_undo=no_undo
    ) as runtime:
        yield runtime.new_session(folder, permission_mode="bypassPermissions")


def milliseconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return (time.perf_counter() - started) * 1000


def prompts(session: anvil.Session) -> dict[str, float]:
    session.run("reads a file")
    first = milliseconds(session.run, "runs a command that changes a file")
    return {FIRST: first, **{name: milliseconds(session.run, name) for name in CALLS}}


def measure(folder: Path, options: argparse.Namespace, report: Report) -> None:
    without, with_undo, undos = [], [], []
    for _ in range(options.runs):
        with opened(folder, no_undo=True) as session:
            without.append(prompts(session))
        with opened(folder, no_undo=False) as session:
            before = (folder / FILE).read_bytes(), sorted(os.listdir(folder))
            with_undo.append(prompts(session))
            undos += [milliseconds(functools.partial(session.undo, all=True)) for _ in with_undo[-1]]
            if before != ((folder / FILE).read_bytes(), sorted(os.listdir(folder))):
                report.error = "The undos did not restore the repository."
    for name in (FIRST, *CALLS):
        off, on = (statistics.median(run[name] for run in runs) for runs in (without, with_undo))
        report.add("Snapshots", a_prompt_that=name, no_undo_ms=off, undo_on_ms=on, added_ms=on - off)
    report.add("Undo", median_ms=statistics.median(undos), longest_ms=max(undos))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=command.positive, default=5000)
    parser.add_argument("--runs", type=command.positive, default=7)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options, report = parser.parse_args(), Report()
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(HOME=home, ANVIL_HOME=f"{home}/anvil")
        write_repository(folder := Path(home, "repository"), options.files)
        measure(folder, options, report)
    command.conclude(report, options)


if __name__ == "__main__":
    main()
