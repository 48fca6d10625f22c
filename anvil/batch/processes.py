"""Starts the worker processes of one command, and starts another whenever one dies."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import queue
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import IO, cast

import msgspec

from anvil.batch.database_url import environ_without, without_password
from anvil.batch.messages import WorkerSpec
from anvil.batch.orphans import Orphans
from anvil.cli import exits
from anvil.cli.terminal import complain
from anvil.processes.child import ProcessGroup

logger = logging.getLogger("anvil")

STOP_SECS = 20
GIVE_BACK_SECS = 10  # A worker that is told to stop ends by then, even if its database does not answer.
MAX_REPEATS = 20
MAX_FAILED_STARTS = 3
MAX_REMEMBERED_LINES = 1000


class WorkerProcesses:
    """A thread follows each. They import DBOS at once, and wait for ``begin`` before they use the queue.

    A worker stops when its stdin ends, so none outlives this process by more than a moment.
    """

    def __init__(self, spec: WorkerSpec, count: int, on_news: Callable[[], object]) -> None:
        self.failure: str | None = None  # Why a worker cannot be started.
        self._spec, self._on_news = spec, on_news
        self._orphans = Orphans()
        self._lock = threading.Lock()
        self._begun, self._closed = threading.Event(), threading.Event()
        self._groups: dict[int, ProcessGroup] = {}
        self._inputs: dict[int, IO[bytes]] = {}  # Of those that have had their spec.
        self._said = Counter[str]()
        self._threads = [
            threading.Thread(target=self._keep_one, args=(number,), name="anvil-batch-worker", daemon=True)
            for number in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def begin(self) -> None:
        self._begun.set()

    def wake(self) -> None:
        """Tell them that the queue has new jobs."""
        with self._lock:
            for pipe in self._inputs.values():
                with contextlib.suppress(OSError):
                    pipe.write(b"\n")

    def close(self) -> None:
        """Have them give back their jobs, and wait until they have gone."""
        with self._lock:
            self._closed.set()
            self._begun.set()
            while self._inputs:
                self._inputs.popitem()[1].close()
        deadline = time.monotonic() + STOP_SECS
        for number, thread in enumerate(self._threads):
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive() and (group := self._groups.get(number)):
                group.signal(signal.SIGKILL)
                thread.join(STOP_SECS)

    def _keep_one(self, number: int) -> None:
        failed_starts = 0
        while not self._closed.is_set():
            try:
                code, problem = self._follow(number)
                self._orphans.end()
            except OSError as error:
                code, problem = 1, str(error)
            failed_starts = failed_starts + 1 if problem is not None and code > 0 else 0
            if failed_starts == MAX_FAILED_STARTS:
                self.failure = without_password(f"A worker cannot start: {problem}", self._spec.database_url)
                self._on_news()
                return
            if code and problem is None and not self._closed.is_set():
                cause = f"exit code {code}" if code > 0 else f"signal {-code}"
                logger.warning("A worker process ended with %s. Another goes on with its jobs.", cause)
            self._closed.wait(failed_starts)

    def _follow(self, number: int) -> tuple[int, str | None]:
        """Run one process. Returns its exit code and, if it never got as far as the queue, its last words."""
        argv = [sys.executable, "-P", "-m", "anvil.batch.worker"]
        environ = environ_without(self._spec.database_url)
        group = self._groups[number] = ProcessGroup(argv, Path(), environ, has_input=True, merge_stderr=True)
        problem: str | None = ""
        try:
            self._begun.wait()
            self._brief(number, group)
            for line in io.BufferedReader(cast("io.RawIOBase", group.leader.stdout)):
                if line == b"\n":
                    problem = None
                    self._on_news()
                elif problem is None:
                    self._pass_on(line.decode(errors="replace").strip())
                else:
                    problem = line.decode(errors="replace").strip()
            return group.leader.wait(), problem
        finally:
            with self._lock:
                self._inputs.pop(number, None)
            group.close_pipes()

    def _brief(self, number: int, group: ProcessGroup) -> None:
        pipe = cast("IO[bytes]", group.leader.stdin)
        if self._closed.is_set():
            group.signal(signal.SIGKILL)
            return
        with contextlib.suppress(BrokenPipeError):
            pipe.write(msgspec.json.encode(msgspec.structs.replace(self._spec, number=number)) + b"\n")
        os.set_blocking(pipe.fileno(), False)
        with self._lock:
            if self._closed.is_set():
                pipe.close()
            else:
                self._inputs[number] = pipe

    def _pass_on(self, line: str) -> None:
        """A warning about a model or an agent file would come from every job."""
        if len(self._said) > MAX_REMEMBERED_LINES:
            self._said.clear()
        if is_of_a_job := line.startswith("Job "):
            self._said[text := line.partition(": ")[2] or line] += 1
        else:
            self._said[text := line] += 1
        if self._said[text] <= (MAX_REPEATS if is_of_a_job else 1):
            logger.warning("%s", without_password(line, self._spec.database_url))


def stop_on_signals(stop: Callable[[], object], workers: WorkerProcesses | None = None) -> None:
    """Call ``stop`` on a thread of its own, so it may take locks. A second signal ends the process.

    So does the first, if the process still runs after its ``workers`` have gone: its database does not
    answer.
    """
    signals = queue.SimpleQueue[int]()

    def wait() -> None:
        signals.get()
        stop()
        if workers:
            time.sleep(1)  # A pool first says that it takes no more jobs.
            workers.close()
            time.sleep(GIVE_BACK_SECS / 2)
            complain("Stopped without waiting any longer. The same command goes on from here.")
            exits.exit_now(1)

    threading.Thread(target=wait, name="anvil-signals", daemon=True).start()
    exits.on_first_stop_signal(signals.put)
