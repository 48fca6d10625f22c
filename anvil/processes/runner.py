"""The one way to run a program or a line of shell from a worker thread, even when descriptors are short."""

from __future__ import annotations

import contextlib
import logging
import os
import resource
import select
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from threading import Thread
from typing import Protocol, TypeVar

import msgspec

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import DESCRIPTORS, THREADS, ToolError, shortage
from anvil.core.values import Value
from anvil.processes.child import Child, ProcessGroup, Sink, Starter

# Nobody is there to close an editor or a pager. Git's variables also overrule its config.
_EDITORS = ("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR", "GH_EDITOR", "HGEDITOR", "JJ_EDITOR")
_PAGERS = ("PAGER", "GIT_PAGER", "GH_PAGER", "MANPAGER", "AWS_PAGER", "PSQL_PAGER", "SYSTEMD_PAGER")
UNATTENDED = dict.fromkeys((*_EDITORS, "KUBE_EDITOR", "SVN_EDITOR"), "true") | dict.fromkeys(_PAGERS, "cat")

T = TypeVar("T")

logger = logging.getLogger("anvil")

TO_START = 10  # The descriptors that starting one child can take.
RESERVE = 40  # Left for what cannot wait: journals, the index, and files that tools read and write.
PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 1)
CHECK_SECS = 0.1
KEY_COMMAND_SECS = 120
_WINDOW = 256
_SHORT = "File descriptors are short, so some calls wait their turn. Raise ulimit -n."


def shell_argv(command: str, environ: Mapping[str, str]) -> list[str]:
    import shutil

    shell = shutil.which("bash", path=environ.get("PATH", os.defpath)) or "/bin/sh"
    return [os.path.abspath(shell), "-c", "--", command]


class Admission:
    """Delays the start of a child while file descriptors are short. The whole process has one.

    A child waits only while others run, whose end will make room. One that is alone always gets to try.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._starting: set[object] = set()
        self._admitted = 0
        self._has_warned = False

    @contextlib.contextmanager
    def admitted(self, token: CancelToken) -> Iterator[Callable[[], None]]:
        """Yields a function to call once the child has started. Raises ``CancelledError``."""
        ticket = object()
        with self._changed:
            while self._admitted and _free_descriptors() < RESERVE + TO_START * (len(self._starting) + 1):
                if not self._has_warned and _free_descriptors() < _WINDOW:
                    self._has_warned = True
                    logger.warning(_SHORT)
                self._changed.wait(0.25)
                token.raise_if_cancelled()
            self._admitted += 1
            self._starting.add(ticket)
        try:
            yield lambda: self._update(ticket, 0)
        finally:
            self._update(ticket, -1)

    def _update(self, ticket: object, change: int) -> None:
        with self._changed:
            self._starting.discard(ticket)
            self._admitted += change
            self._changed.notify()


def patiently(work: Callable[[], T], token: CancelToken) -> T:
    """Try again for a few seconds while descriptors or processes lack. A failure must change nothing."""
    for pause in PAUSES:
        try:
            return work()
        except Exception as error:
            if shortage(error) not in (DESCRIPTORS, THREADS):
                raise
        token.wait(pause)
        token.raise_if_cancelled()
    return work()


def _free_descriptors() -> int:
    """Count free descriptors, up to ``_WINDOW``. The lowest are given out first, so it polls the highest."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if not 0 < limit < 1 << 16:
        return 1 << 16
    poller = select.poll()
    for descriptor in range(max(limit - _WINDOW, 0), limit):
        poller.register(descriptor, select.POLLIN)
    return sum(bool(events & select.POLLNVAL) for _, events in poller.poll(0))


ADMISSION = Admission()


class Finished(Value, frozen=True):
    code: int | None  # None after a timeout, and -N after signal N.
    stdout: bytes
    stderr: bytes
    size: int  # Of all of stdout, kept or not.
    lingers: bool = False  # Whether something of it runs on in the background.

    @property
    def last_error_line(self) -> str:
        return self.stderr.strip().rpartition(b"\n")[2].decode(errors="replace")


class EnoughError(Exception):
    """Raised by a sink that wants no more. The child is ended, and counts as having succeeded."""


class Follower(Protocol):
    """Follows a program into the background, where its output still goes to the sink."""

    is_stopped: bool  # Set to have the program ended.

    def lets_go(self) -> bool:
        """Tell whether the caller has waited long enough, although the program has not exited."""

    def ended(self, code: int | None) -> None:
        """Called on the watching thread once nothing is left of a program that lingered."""


class ProcessRunner:
    """Runs programs with one environment, and keeps what they leave running. Any worker may use it."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.environ = environ
        self.background = Background()

    def run(
        self,
        argv: Sequence[str],
        *,
        cwd: Path,
        token: CancelToken,
        timeout: float,
        env: Mapping[str, str] | None = None,
        stdin: bytes = b"",
        keep: int | None = 40_000,
        sink: Sink | None = None,
        merge_stderr: bool = False,
        may_linger: bool = False,
        follower: Follower | None = None,
        start: Starter = ProcessGroup,
    ) -> Finished:
        """Run a program until it exits. Raises ``ToolError`` if it cannot start, and ``CancelledError``.

        Of each stream, ``keep`` bytes are kept, half from its start and half from its end; None keeps all. A
        ``sink`` takes stdout instead, as it comes. What is left running is ended, unless it ``may_linger``
        or has a ``follower``. A sandbox gives its own ``start``.
        """
        token.raise_if_cancelled()
        out, err = Capture(keep), Capture(keep)
        with ADMISSION.admitted(token) as started, contextlib.ExitStack() as cleanup:
            try:
                env = self.environ if env is None else env
                group = start(argv, cwd, env, has_input=bool(stdin), merge_stderr=merge_stderr)
            except (OSError, ValueError) as error:
                raise ToolError(f"Cannot run {argv[0]}: {error}") from None
            child = Child(group, stdin, sink or out.write, err.write)
            cleanup.callback(child.close)
            started()
            try:
                code = child.wait(token, timeout, follower.lets_go if follower else bool)
            except EnoughError:
                child.discard_output()
                code = 0
            token.raise_if_cancelled()
            may_linger = (may_linger or follower is not None) and code is not None
            is_let_go = code is None and follower is not None and follower.lets_go()
            if lingers := is_let_go or (may_linger and (group.alive() or child.printing)):
                self.background.adopt(child, token, follower)
                cleanup.pop_all()
        return Finished(code, bytes(out.kept), bytes(err.kept), out.size, lingers)

    def run_module(self, name: str, job: object, token: CancelToken, timeout: float) -> Finished:
        """Run a module of ours with a job as JSON on its stdin, where no workspace can shadow its imports."""
        argv, stdin = [sys.executable, "-P", "-m", name], msgspec.json.encode(job)
        env = {**self.environ, "PYTHONUNBUFFERED": ""}  # Or a signal could cut its answer short.
        return self.run(argv, cwd=Path("/"), token=token, timeout=timeout, env=env, stdin=stdin, keep=None)


class Capture:
    """Keeps all of a stream or, once that is over ``keep`` bytes, its start and its end."""

    def __init__(self, keep: int | None) -> None:
        self._keep = keep
        self.kept = bytearray()
        self.size = 0

    def write(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self.kept += chunk
        if self._keep is not None and (excess := len(self.kept) - self._keep) > 0:
            del self.kept[self._keep // 2 : self._keep // 2 + excess]


class Background:
    """The lingering processes of one runner. A thread watches each until it ends or is stopped.

    The thread empties the output pipe, so that the process neither blocks nor dies on it. It also notices the
    end at once, so that no signal goes to a process id that has been reused.
    """

    def __init__(self) -> None:
        self.outlives = False  # Whether closing leaves them running.
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._watchers: list[Thread] = []

    def adopt(self, child: Child, token: CancelToken, follower: Follower | None) -> None:
        if follower is None:
            child.discard_output()
        watcher = Thread(target=self._watch, args=(child, token, follower), name="anvil-job", daemon=True)
        with self._lock:
            watcher.start()
            self._watchers = [*filter(Thread.is_alive, self._watchers), watcher]

    def stop(self) -> None:
        """Begin to end them all, without waiting."""
        self._closed.set()

    def close(self) -> None:
        self.stop()
        with self._lock:
            for watcher in self._watchers:
                watcher.join()

    def _watch(self, child: Child, token: CancelToken, follower: Follower | None) -> None:
        group = child.group
        try:
            # The short wait keeps a process that prints without end from taking a whole core.
            while (
                (group.leader.poll() is None or group.running() or child.printing)
                and not (token.cancelled or (follower and follower.is_stopped))
                and not self._closed.wait(0.005)
            ):
                child.pump(CHECK_SECS)
        finally:
            if self.outlives and self._closed.is_set() and not token.cancelled:
                child.leave()
            else:
                child.close()
            if follower:
                follower.ended(group.leader.poll())


def run_key_command(
    command: str, runner: ProcessRunner, config_folder: Path, token: CancelToken
) -> tuple[str, Finished]:
    """Run an ``api_key_command``, and return what it printed as its key, with how it ended.

    It never runs in a workspace, whose files could then stand in for the user's program.
    """
    cwd = config_folder if config_folder.is_dir() else Path("/")
    done = runner.run(shell_argv(command, runner.environ), cwd=cwd, token=token, timeout=KEY_COMMAND_SECS)
    return done.stdout.decode("utf-8-sig", "replace").strip(), done
