"""Gets a provider's key from the user's ``api_key_command``, once for all sessions and lanes of a runtime."""

from __future__ import annotations

import asyncio
import re
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from pathlib import Path

from anvil.core.cancel_token import CancelSource
from anvil.core.errors import explain
from anvil.core.redaction import Redactor
from anvil.core.values import Value
from anvil.processes.runner import ProcessRunner, shell_argv
from anvil.providers.failures import RequestError
from anvil.providers.presets import Provider

TIMEOUT_SECS = 120
_SHOWN_BYTES = 450  # Of the end of stderr, where a program names its error.


class _Run(Value, frozen=True):
    """One run of a command: its key, or else what went wrong and what it printed on stderr."""

    ended_at: float
    key: str = ""
    problem: str = ""
    stderr: str = ""


class KeyCommands:
    """Remembers the latest run of each command. Only ``close`` is for another thread than the event loop."""

    def __init__(self, environ: Mapping[str, str], folder: Path, redact: Redactor) -> None:
        self._environ, self._folder, self._redact = environ, folder, redact
        self._runs: dict[str, Future[_Run]] = {}
        self._closing = CancelSource()

    async def key(self, provider: Provider, refused: str | None = None) -> str:
        """Return a current key. Lanes that had the same key ``refused`` share one new run of the command."""
        command = provider.key_command
        future = self._runs.get(command)
        if future is None or (future.done() and _is_spent(future.result(), provider.key_ttl, refused)):
            future = Future()
            future.set_running_or_notify_cancel()  # One session's cancel must not reach the others.
            threading.Thread(
                target=lambda: future.set_result(self._run(command)), name="anvil-key", daemon=True
            ).start()
            self._runs[command] = future
        run = future.result() if future.done() else await asyncio.wrap_future(future)
        if run.problem:
            raise RequestError(f"api_key_command {run.problem}", run.stderr)
        return run.key

    def close(self) -> None:
        self._closing.cancel()
        wait(list(self._runs.values()), timeout=1)

    def _run(self, command: str) -> _Run:
        try:
            # It never runs in a workspace, whose files could then stand in for the user's program.
            finished = ProcessRunner(self._environ).run(
                shell_argv(command, self._environ),
                cwd=self._folder if self._folder.is_dir() else Path("/"),
                token=self._closing.token,
                timeout=TIMEOUT_SECS,
            )
        except Exception as error:
            return _Run(0, problem=f"could not run: {explain(error)}")
        key = finished.stdout.decode("utf-8-sig", "replace").strip()
        if is_a_key := re.fullmatch(r"[!-~]+", key):
            self._redact.learn([key])
        if finished.code is None:
            problem = f"did not end in {TIMEOUT_SECS} s"
        elif finished.code:
            problem = f"failed with exit code {finished.code}"
        elif not is_a_key:
            problem = "must print the key alone, on one line" if key else "printed no key"
        else:
            return _Run(time.time(), key)
        stderr = self._redact.data(finished.stderr).strip()[-_SHOWN_BYTES:]
        return _Run(0, problem=problem, stderr=stderr.decode(errors="replace"))


def _is_spent(run: _Run, ttl: float, refused: str | None) -> bool:
    """Ages go by the wall clock, since a key also expires while a laptop sleeps."""
    return not run.key or run.key == refused or 0 < ttl <= time.time() - run.ended_at
