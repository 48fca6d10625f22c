"""Puts a system prompt together from the files in ``texts`` and the facts of the session's machine.

Nothing in it changes from one request to the next, so prefix caches hit. What all sessions share comes first.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from anvil.config.app_dirs import git_root
from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.model import ModelTraits
from anvil.core.records import Environment
from anvil.file_names import escape
from anvil.processes.runner import EnoughError, shell_argv
from anvil.workspace.git import Git
from anvil.workspace.workspace import Workspace

_TEXTS = Path(__file__).parent / "texts"
GIT_SECS = 1  # In a tree so large that Git needs longer, the model is told only the branch.
LONGEST_BRANCH = 200
_ENTRY = re.compile(rb"(?m)^[^#]")  # A line of Git's status that is no header.


def start_describing(workspace: Workspace, token: CancelToken) -> Callable[[], Environment]:
    """Start Git, so that it runs while the prompt is prepared. Returns a function that waits for it."""
    if git_root(workspace.cwd) is None:
        return lambda: _description(workspace, "not a repository")
    state: Future[str] = Future()

    def look() -> None:
        try:
            state.set_result(_git_state(Git(workspace.cwd, workspace.runner, token, timeout=GIT_SECS)))
        except Exception as error:
            state.set_exception(error)

    threading.Thread(target=look, name="anvil-environment", daemon=True).start()
    return lambda: _description(workspace, state.result())


def today() -> str:
    return time.strftime("%Y-%m-%d")


def _description(workspace: Workspace, git_state: str) -> Environment:
    system = os.uname()
    name = "macOS" if system.sysname == "Darwin" else system.sysname
    shell = os.path.basename(shell_argv("", workspace.environ)[0])
    date = today()
    return Environment(
        date, f"Date: {date}\nSystem: {name} {system.machine}\nShell: {shell}\nGit: {git_state}"
    )


def _git_state(git: Git) -> str:
    status = bytearray()

    def take(chunk: bytes) -> None:
        status.extend(chunk)
        if _ENTRY.search(status):  # One is enough to tell, and the headers come first.
            raise EnoughError

    options = ("--porcelain=v2", "--branch", "--no-ahead-behind", "--no-renames", "--untracked-files=normal")
    with contextlib.suppress(ToolError):
        git.run("status", *options, sink=take)
        branch = bytes(status).partition(b"# branch.head ")[2].partition(b"\n")[0]
        return f"{_named(branch)}, {'dirty (uncommitted changes)' if _ENTRY.search(status) else 'clean'}"
    with contextlib.suppress(ToolError):
        return _named(git.run("branch", "--show-current").strip())
    return "unknown"


def _named(branch: bytes) -> str:
    if branch in (b"", b"(detached)"):
        return "detached HEAD"
    return f"branch {escape(os.fsdecode(branch)[:LONGEST_BRANCH])}"


def root_prompt(
    traits: ModelTraits, workspace: Workspace, environment: str, instructions: str, *, can_delegate: bool
) -> str:
    names = ["small"] if traits.is_very_small else ["general", *_advice(traits.family)]
    if can_delegate and not traits.is_very_small:
        names.append("delegating")
    return _joined(*map(_text, names), _whereabouts(traits, workspace, environment), instructions)


def lane_prompt(traits: ModelTraits, workspace: Workspace, environment: str, instructions: str) -> str:
    names = ["small-lane"] if traits.is_very_small else ["lane", *_advice(traits.family)]
    return _joined(instructions, *map(_text, names), _whereabouts(traits, workspace, environment))


@functools.cache
def _advice(family: str) -> tuple[str, ...]:
    return (family, "steps") if (_TEXTS / f"{family}.md").exists() else ("steps",)


def _whereabouts(traits: ModelTraits, workspace: Workspace, environment: str) -> str:
    if traits.is_very_small:  # One that is shown the working directory copies it into its calls, with typos.
        lines = [environment, "Use relative paths, exactly as the user writes them."]
    else:
        here = f"Working directory: {escape(workspace.shown_cwd)} (give paths relative to it)"
        lines = ["# Environment, as the session began", environment, here]
    if workspace.additional:
        lines.append(f"You may also use: {', '.join(map(escape, workspace.additional))}")
    return "\n".join(lines)


@functools.cache
def _text(name: str) -> str:
    return (_TEXTS / f"{name}.md").read_text("utf-8").strip()


def _joined(*sections: str) -> str:
    return "\n\n".join(filter(None, sections))
