"""Gives one job to a model, in a fresh Git repository."""

from __future__ import annotations

import os
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import anvil
from anvil.testing import ScriptedModel
from benchmarks.jobs.cases import COMMANDS, LAST_COMMIT, PROJECT, Job, Work

MAX_TURNS = 8


@dataclass(frozen=True)
class Trial:
    fault: str | None  # None is a pass.
    seconds: float
    events: list[anvil.Event]

    @property
    def turns(self) -> int:
        """The root's replies, each of which reports its usage."""
        return sum(isinstance(event, anvil.UsageUpdated) and not event.lane for event in self.events)


def open_runtime(model: str | ScriptedModel) -> anvil.Runtime:
    """Of the user's own set-up, only the environment and downloaded models count."""
    return anvil.Runtime(
        model=model,
        user_files=False,
        no_bifrost=True,
        no_web=True,
        permission_mode="acceptEdits",
        allow=COMMANDS,
        max_turns=MAX_TURNS,
    )


def attempt(runtime: anvil.Runtime, job: Job, folder: Path, timeout: float) -> Trial:
    """Makes ``folder``, and removes it afterwards."""
    events: list[anvil.Event] = []
    _write_project(folder)
    try:
        started = time.perf_counter()
        with runtime.new_session(folder, sink=SimpleNamespace(tell=events.append)) as session:
            result = session.run(job.prompt, timeout=timeout)
        seconds = time.perf_counter() - started
        return Trial(_fault(job, Work(folder, result)), seconds, events)
    finally:
        shutil.rmtree(folder)


def _fault(job: Job, work: Work) -> str | None:
    if work.result.stop_reason != "end_turn":
        return "out of time" if work.result.stop_reason == "cancelled" else work.result.stop_reason
    listed = _git(work.folder, "ls-files", "-z", "--modified", "--others")
    changed = set(filter(None, listed.split("\0")))
    if changed != set(job.changes):
        return f"changed {sorted(changed) or 'nothing'}"
    try:
        return None if job.judge(work) else "wrong result"
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return "broke a file"


def _write_project(folder: Path) -> None:
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    _git(folder, "init")
    _git(folder, "add", "-A")
    _git(
        folder, "-c", "user.name=Bench", "-c", "user.email=bench@example.invalid", "commit", "-m", LAST_COMMIT
    )


def _git(folder: Path, *arguments: str) -> str:
    environ = {"PATH": os.environ["PATH"]}  # No signing, hooks or ignore rules of the user's.
    return subprocess.check_output(
        ["git", *arguments], cwd=folder, env=environ, text=True, stderr=subprocess.PIPE
    )
