"""Runs a shell command whose output a model will read, in the sandbox if there is one, and follows it."""

from __future__ import annotations

import contextlib
import math
import re
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from anvil.core.cancel_token import CancelToken
from anvil.core.tool import ProgressFeed
from anvil.core.values import Value
from anvil.processes.child import DRAIN_SECS, ProcessGroup
from anvil.processes.runner import UNATTENDED, shell_argv
from anvil.tools.command_output import CommandOutput
from anvil.tools.paging import PAGE_BYTES
from anvil.workspace.workspace import Workspace

if TYPE_CHECKING:
    from anvil.sandbox.sandbox import Confinement, Sandbox


FIRST_OUTPUT_SECS = 0.4  # How long a background command is watched, so that an early failure shows at once.
HELPER_SECS = 0.25
LAST_LINES, LAST_CHARACTERS = 10, 2000

# Only its parent learns how a process ends. So a shell that leaves jobs behind prints its own exit code in a
# mark, waits for them, and exits with the code of the last one that it started.
_AWAIT_JOBS = (
    r"""trap '_c=$?; set +e; if [ -p /dev/fd/1 ] && [ -n "$(jobs -p)" ]; then printf "\0left:%d\0" $_c; """
    r"""wait $!; _c=$?; wait; exit $_c; fi' EXIT; """
)
_LEFT_MARK = re.compile(rb"\0left:(\d+)\0")


def _awaiting_jobs(command: str) -> str:
    """Return a command that reports on what its ``&`` leaves running, unless it may move its own output."""
    has_job = re.search(r"(?<![&<>|])&(?![&>])", command)
    return _AWAIT_JOBS + command if has_job and not re.search(r"\bexec\s+[\d&{<>]", command) else command


class Shell(Value, frozen=True):
    """Where commands run. In a ``sandbox``, the writes of a ``read_only`` one are thrown away."""

    workspace: Workspace
    sandbox: Sandbox | None = None
    read_only: bool = False


class RunningCommand:
    """One command, which may end long after its call. Implements ``Follower``. Any thread may use it."""

    def __init__(
        self, shell: Shell, text: str, progress: ProgressFeed | None = None, limit: int = PAGE_BYTES
    ) -> None:
        self.text = text
        self.is_stopped = False  # Set to have it ended.
        self.is_reported = False  # Whether a model has been told of its end.
        self.has_ended = threading.Event()
        self.code: int | None = None  # Once it has ended, where that is known.
        self.last_lines = ""
        self._shell = shell
        self._confinement: Confinement | None = None
        self._lock = threading.Lock()
        self._printed = CommandOutput(shell.workspace, progress, limit)
        self._unread = ""  # What was left when it ended.
        self._let_go_at = math.inf
        self._has_lost_track = False
        self._shells_code: int | None = None  # That of a shell which stays only to wait for its jobs.

    def run(
        self,
        folder: Path,
        seconds: float,
        token: CancelToken,
        *,
        may_linger: bool = False,
        background: bool = False,
    ) -> int | None:
        """Wait for the shell's exit code. Returns None after a timeout, or if it is left in the background.

        What the shell leaves running is ended, unless it ``may_linger``.
        """
        workspace, sandbox, read_only = self._shell.workspace, self._shell.sandbox, self._shell.read_only
        place = sandbox.command(token, read_only=read_only) if sandbox else contextlib.nullcontext()
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(self._printed)
            with place as self._confinement:
                self._let_go_at = time.monotonic() + FIRST_OUTPUT_SECS if background else math.inf
                done = workspace.runner.run(
                    shell_argv(_awaiting_jobs(self.text) if may_linger else self.text, workspace.environ),
                    cwd=folder,
                    token=token,
                    timeout=seconds,
                    env={**workspace.command_environ, **UNATTENDED},
                    sink=self._feed if may_linger else self._printed.feed,
                    merge_stderr=True,
                    follower=self if may_linger else None,
                    start=self._confinement.start if self._confinement else ProcessGroup,
                )
            if not done.lingers:
                self._end(done.code)
            cleanup.pop_all()
        # The shell's own code would say nothing about what it has left behind.
        self._has_lost_track = done.lingers and done.code is not None
        if self._has_lost_track:  # A helper often ends just after its program, and is not worth a number.
            self.has_ended.wait(HELPER_SECS)
        has_timed_out = done.code is None and not done.lingers
        return done.code if has_timed_out or self._shells_code is None else self._shells_code

    def lets_go(self) -> bool:
        return time.monotonic() >= self._let_go_at

    def ended(self, code: int | None) -> None:
        try:
            if self._confinement:
                self._confinement.inspect()
        finally:
            self._end(code)

    def wait(self, seconds: float, progress: ProgressFeed, token: CancelToken) -> None:
        """Return once it has ended, or after this long. Raises ``CancelledError``."""
        deadline, sandbox, confinement = time.monotonic() + seconds, self._shell.sandbox, self._confinement
        self._printed.progress = progress
        with sandbox.waiting_for(confinement, token) if sandbox and confinement else contextlib.nullcontext():
            while (left := deadline - time.monotonic()) > 0 and not self.has_ended.wait(min(left, 0.05)):
                token.raise_if_cancelled()

    def read(self) -> str:
        """Return what it has printed since the last read."""
        with self._lock:
            text, self._unread = self._unread + self._take(), ""
            if not self.has_ended.is_set() and (count := self._shell.workspace.redact.unfinished(text)):
                self._printed.feed(text[-count:].encode())  # Half a secret could not be recognised.
                text = text[:-count]
        return text

    def take_notes(self) -> list[str]:
        """Return what the sandbox has had to say since the last call."""
        notes = self._confinement.notes if self._confinement else []
        return list(dict.fromkeys([notes.pop(0) for _ in range(len(notes))]))

    @property
    def outcome(self) -> str:
        """Say how it ended, as the end of a sentence."""
        if self.is_stopped:
            return "was stopped"
        if self.code is None or self._has_lost_track:
            return "has ended"
        return f"ended with exit code {self.code}" if self.code >= 0 else f"was ended by signal {-self.code}"

    def _feed(self, chunk: bytes) -> None:
        if mark := _LEFT_MARK.search(chunk):
            chunk, self._shells_code = chunk[: mark.start()] + chunk[mark.end() :], int(mark[1])
            self._let_go_at = min(self._let_go_at, time.monotonic() + DRAIN_SECS)
        with self._lock:
            self._printed.feed(chunk)

    def _end(self, code: int | None) -> None:
        with self._lock:
            self.code, self._unread = code, self._take()
            self.has_ended.set()

    def _take(self) -> str:
        with self._printed as printed:
            self._printed = CommandOutput(self._shell.workspace, None, PAGE_BYTES)
            if self._confinement and self._confinement.may_have_read_secrets:
                return ""
            text = printed.text()
        lines = (self.last_lines + text)[-LAST_CHARACTERS:].splitlines(keepends=True)
        self.last_lines = "".join(lines[-LAST_LINES:])
        return text
