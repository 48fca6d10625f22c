"""Runs a job's ``setup``.

A setup that kills its worker, as by using up the memory, would be run again for ever, and take the jobs
beside it along. So each start is counted in a file that only a kill leaves behind.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import anvil
from anvil.batch.folders import machine_folder
from anvil.processes.runner import ProcessRunner
from anvil.processes.shell import UNATTENDED, shell_argv

ALONE_AFTER_KILLS = 2
MAX_KILLS = 5
OUTPUT_BYTES = 4000

_suspect = threading.Lock()  # Setups that may be to blame run one at a time, so that the others are cleared.


def run_setup(
    command: str,
    cwd: Path,
    session: str,
    runner: ProcessRunner,
    redact: Callable[[str], str],
    token: anvil.CancelToken,
) -> None:
    """What it leaves running stays with the runner. Raises ``ToolError`` and ``CancelledError``."""
    with _counted(machine_folder() / f"setup-{session}", token):
        done = runner.run(
            shell_argv(command, runner.environ),
            cwd=cwd,
            env={**runner.environ, **UNATTENDED},
            token=token,
            timeout=math.inf,
            keep=16 * OUTPUT_BYTES,  # It is cut once more, when its secrets are gone.
            merge_stderr=True,
            may_linger=True,
        )
    if done.code:
        output, half = redact(done.stdout.decode(errors="replace")), OUTPUT_BYTES // 2
        output = output if len(output) <= OUTPUT_BYTES else f"{output[:half]}\n...\n{output[-half:]}"
        raise anvil.ToolError(f"The setup failed with exit code {done.code}.\n{output}".strip())


@contextlib.contextmanager
def _counted(tally: Path, token: anvil.CancelToken) -> Iterator[None]:
    kills = tally.stat().st_size if tally.exists() else 0
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(tally.unlink, missing_ok=True)
        if kills >= MAX_KILLS:
            raise anvil.ToolError(f"Its worker process died {kills} times during the setup.")
        if kills >= ALONE_AFTER_KILLS:
            while not _suspect.acquire(timeout=0.1):
                token.raise_if_cancelled()
            cleanup.callback(_suspect.release)
            cleanup.callback(tally.unlink, missing_ok=True)  # Before the next one can kill the process.
        with open(tally, "ab") as file:
            file.write(b"|")
        yield
