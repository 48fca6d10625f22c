"""A pool: the worker processes of one command, which serve one queue. ``anvil worker`` is nothing but one.

A process that dies is replaced, once the commands that it left running have been ended, so that none can race
its job. To find those, each worker holds a lock on a file, and puts the file's name in the environment of all
that it starts. A file that nobody holds belongs to a worker that was killed.
"""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import math
import os
import signal
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, cast

import msgspec
from msgspec.structs import replace

import anvil
from anvil.batch.folders import machine_folder, machine_id, worker_scratch
from anvil.batch.git import require_git
from anvil.batch.messages import PoolInfo, WorkerSpec
from anvil.batch.options import PoolOptions, environ_without, pool_options, without_password
from anvil.cli import exits
from anvil.cli.terminal import complain
from anvil.locks import file_lock, is_locked
from anvil.processes.child import ProcessGroup
from anvil.workspace.removal import remove

logger = logging.getLogger("anvil")

STOP_SECS = 20
GIVE_BACK_SECS = 10  # A worker that is told to stop ends by then, even if its database does not answer.
MAX_REPEATS = 20
MAX_FAILED_STARTS = 3
MAX_REMEMBERED_LINES = 1000
HEARTBEAT_SECS = 1
KEEP_SECS = 7 * 86400  # For a checkout whose job never came back.
KILL_SECS = 10
_MARK = "ANVIL_BATCH_WORKER"


def run_worker(flags: Mapping[str, Any]) -> int:
    options, stop = pool_options(flags), threading.Event()
    if options.database_url is None:
        raise anvil.UsageError("`anvil worker` needs --database postgresql://..., as the batch has it.")
    require_git()
    for folder in worker_scratch().glob("*"):
        with contextlib.suppress(OSError):
            if folder.stat().st_mtime < time.time() - KEEP_SECS:
                remove(folder)
    with contextlib.closing(Pool(options, f"worker-{uuid.uuid4().hex}", options.database_url)) as pool:
        stop_on_signals(stop.set, pool)
        from anvil.batch.database import Database, OutageError  # It takes a second, as it does the workers.

        with Database(pool.url).prepared(stop.wait) as database:
            database.create_queue(pool.info, options.processes)
            database.announce(pool.info)
            pool.begin()
            complain(f"Waiting for jobs, to run {options.jobs} at once. Ctrl-C gives them back.")
            was_forgotten = False  # A batch that takes a pool for dead drops its queue.
            while not (stop.wait(HEARTBEAT_SECS) or pool.failure):
                with contextlib.suppress(*OutageError):
                    if was_forgotten := was_forgotten or database.announce(pool.info):
                        database.create_queue(pool.info, options.processes)
                        was_forgotten = False
            with contextlib.suppress(*OutageError):  # Then the batch finds out by its silence.
                database.announce(replace(pool.info, jobs=0))
                pool.close()
                database.drop_pool(pool.info.queue)
    if pool.failure:
        raise anvil.AnvilError(pool.failure)
    return 0


class Pool:
    """The processes, each followed by a thread. ``out`` is the folder of the batch whose own pool it is.

    They import DBOS at once, and wait for ``begin`` before they use the queue. A worker stops when its stdin
    ends, so none outlives this process by more than a moment.
    """

    def __init__(self, options: PoolOptions, queue: str, url: str, out: str | None = None) -> None:
        self.options, self.url = options, url
        self.info = PoolInfo(queue, machine_id(), options.jobs)
        self.failure: str | None = None  # Why a worker cannot be started.
        self.news = threading.Event()  # Set when a process has started or failed, or a job has ended.
        each = math.ceil(options.jobs / max(options.processes, 1))
        self._spec = WorkerSpec(database_url=url, queue=queue, options=options.runtime, out=out, jobs=each)
        self._lock = threading.Lock()
        self._begun, self._closed = threading.Event(), threading.Event()
        self._groups: dict[int, ProcessGroup] = {}
        self._inputs: dict[int, IO[bytes]] = {}  # Of those that have had their spec.
        self._said = Counter[str]()
        self._threads = [
            threading.Thread(target=self._keep_one, args=(number,), name="anvil-batch-worker", daemon=True)
            for number in range(options.processes)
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
                end_orphans()
            except OSError as error:
                code, problem = 1, str(error)
            failed_starts = failed_starts + 1 if problem is not None and code > 0 else 0
            if failed_starts == MAX_FAILED_STARTS:
                self.failure = without_password(f"A worker cannot start: {problem}", self.url)
                self.news.set()
                return
            if code and problem is None and not self._closed.is_set():
                cause = f"exit code {code}" if code > 0 else f"signal {-code}"
                logger.warning("A worker process ended with %s. Another goes on with its jobs.", cause)
            self._closed.wait(failed_starts)

    def _follow(self, number: int) -> tuple[int, str | None]:
        """Run one process. Returns its exit code and, if it never got as far as the queue, its last words."""
        argv = [sys.executable, "-P", "-m", "anvil.batch.worker"]
        environ = environ_without(self.url)
        group = self._groups[number] = ProcessGroup(argv, Path(), environ, has_input=True, merge_stderr=True)
        problem: str | None = ""
        try:
            self._begun.wait()
            self._brief(number, group)
            for line in io.BufferedReader(cast("io.RawIOBase", group.leader.stdout)):
                if line == b"\n":
                    problem = None
                    self.news.set()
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
            pipe.write(msgspec.json.encode(replace(self._spec, number=number)) + b"\n")
        os.set_blocking(pipe.fileno(), False)
        with self._lock:
            if self._closed.is_set():
                pipe.close()
            else:
                self._inputs[number] = pipe

    def _pass_on(self, line: str) -> None:
        """Log a worker's line, unless it repeats: a warning about a model would come from every job."""
        if len(self._said) > MAX_REMEMBERED_LINES:
            self._said.clear()
        text, most = (line.partition(": ")[2] or line, MAX_REPEATS) if line.startswith("Job ") else (line, 1)
        self._said[text] += 1
        if self._said[text] <= most:
            logger.warning("%s", without_password(line, self.url))


def stop_on_signals(stop: Callable[[], object], pool: Pool | None = None) -> None:
    """Call ``stop`` on a thread of its own, so it may take locks. A second signal ends the process.

    So does the first, if the process still runs after its pool has gone: its database does not answer.
    """
    signals = SimpleQueue[int]()

    def wait() -> None:
        signals.get()
        stop()
        if pool:
            time.sleep(1)  # A pool first says that it takes no more jobs.
            pool.close()
            time.sleep(GIVE_BACK_SECS / 2)
            complain("Stopped without waiting any longer. The same command goes on from here.")
            exits.exit_now(1)

    threading.Thread(target=wait, name="anvil-signals", daemon=True).start()
    exits.on_first_stop_signal(signals.put)


@contextlib.contextmanager
def marked_as_worker() -> Iterator[None]:
    """Mark all that this process starts inside the block. Leave it only once those commands have ended."""
    path = _marks() / uuid.uuid4().hex
    with contextlib.ExitStack() as held:
        with file_lock(path.parent.with_suffix(".lock")):
            held.enter_context(file_lock(path))
        os.environ[_MARK] = path.name
        yield
        path.unlink()


def end_orphans() -> None:
    """End the commands of this machine's dead workers. Returns once they are gone, whoever ended them."""
    marks = _marks()
    if any(map(_is_dead, marks.iterdir())):
        with file_lock(marks.with_suffix(".lock")):
            if dead := list(filter(_is_dead, marks.iterdir())):
                _kill_marked({path.name for path in dead})
            for path in dead:
                path.unlink(missing_ok=True)


@functools.cache
def _marks() -> Path:
    (folder := machine_folder() / "workers").mkdir(exist_ok=True)
    return folder


def _is_dead(path: Path) -> bool:
    return not is_locked(path) and path.exists()


def _kill_marked(names: set[str]) -> None:
    """A process that has cleared its environment is known by the Unix session that it shares."""
    import psutil

    sessions, deadline = set[int](), time.monotonic() + KILL_SECS
    while time.monotonic() < deadline:
        running = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                    running.append((process, session := os.getsid(process.pid)))
                    if process.environ().get(_MARK) in names and session != os.getsid(0):
                        sessions.add(session)
        if not (left := [process for process, session in running if session in sessions]):
            return
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
