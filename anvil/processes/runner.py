"""The one way to run a child process from a worker thread."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import msgspec

from anvil.core.cancel_token import CancelToken
from anvil.core.errors import ToolError
from anvil.core.values import Value
from anvil.processes.admission import ADMISSION
from anvil.processes.child import Child, Sink
from anvil.processes.group import ProcessGroup, Starter

CHECK_SECS = 0.1


class Finished(Value, frozen=True):
    """``code`` is None after a timeout, and -N after signal N. ``size`` counts all of stdout, kept or not."""

    code: int | None
    stdout: bytes
    stderr: bytes
    size: int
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
        out, err = _Capture(keep), _Capture(keep)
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
        return Finished(code, out.kept(), err.kept(), out.size, lingers)

    def run_module(self, name: str, job: object, token: CancelToken, timeout: float) -> Finished:
        """Run a module of ours with a job as JSON on its stdin, where no workspace can shadow its imports."""
        argv, stdin = [sys.executable, "-P", "-m", name], msgspec.json.encode(job)
        env = {**self.environ, "PYTHONUNBUFFERED": ""}  # Or a signal could cut its answer short.
        return self.run(argv, cwd=Path("/"), token=token, timeout=timeout, env=env, stdin=stdin, keep=None)


class _Capture:
    def __init__(self, keep: int | None) -> None:
        self._keep = keep
        self._data = bytearray()
        self.size = 0

    def write(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self._data += chunk
        if self._keep is not None and (excess := len(self._data) - self._keep) > 0:
            del self._data[self._keep // 2 : self._keep // 2 + excess]

    def kept(self) -> bytes:
        return bytes(self._data)


class Background:
    """The lingering processes of one runner. A thread watches each until it ends or is stopped.

    The thread empties the output pipe, so that the process neither blocks nor dies on it. It also notices the
    end at once, so that no signal goes to a process id that has been reused.
    """

    def __init__(self) -> None:
        self.outlives = False  # Whether closing leaves them running.
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._watchers: list[threading.Thread] = []

    def adopt(self, child: Child, token: CancelToken, follower: Follower | None) -> None:
        if follower is None:
            child.discard_output()
        watcher = threading.Thread(
            target=self._watch, args=(child, token, follower), name="anvil-job", daemon=True
        )
        with self._lock:
            watcher.start()
            self._watchers = [*filter(threading.Thread.is_alive, self._watchers), watcher]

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
