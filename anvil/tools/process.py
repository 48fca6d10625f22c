"""The one way to run a child process from a worker thread."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec

from actors.cancel import CancelToken
from actors.errors import ToolError
from actors.records import Value

DRAIN_SECS = 0.1  # How long output is awaited after an exit, since a background process may hold the pipe.
GRACE_SECS = 0.4  # From TERM to KILL.

Sink = Callable[[bytes], object]


class Finished(Value, frozen=True):
    """``code`` is None after a timeout, and -N after signal N. ``size`` counts all of stdout, kept or not."""

    code: int | None
    stdout: bytes
    stderr: bytes
    size: int

    @property
    def last_error_line(self) -> str:
        return self.stderr.strip().rpartition(b"\n")[2].decode(errors="replace")


class EnoughError(Exception):
    """Raised by a sink that wants no more. The child is ended, and counts as having succeeded."""


def run(
    argv: Sequence[str],
    *,
    cwd: Path,
    env: Mapping[str, str],
    token: CancelToken,
    timeout: float,
    stdin: bytes = b"",
    keep: int | None = 40_000,
    sink: Sink | None = None,
    merge_stderr: bool = False,
    adopt: Callable[[Child, CancelToken], None] | None = None,
) -> Finished:
    """Run a program until it exits. Raises ``ToolError`` if it cannot start, and ``CancelledError``.

    Of each stream, ``keep`` bytes are kept, half from its start and half from its end; None keeps all. A
    ``sink`` takes stdout instead, as it comes. What is left running is ended, or given to ``adopt``.
    """
    token.raise_if_cancelled()
    out, err = _Capture(keep), _Capture(keep)
    with contextlib.ExitStack() as cleanup:
        child = Child(argv, cwd, env, stdin, sink or out.write, None if merge_stderr else err.write)
        cleanup.callback(child.close)
        try:
            code = child.wait(token, timeout)
        except EnoughError:
            child.discard_output()
            code = 0
        token.raise_if_cancelled()
        if adopt and code is not None and (child.alive() or child.printing):
            adopt(child, token)
            cleanup.pop_all()
    return Finished(code, out.kept(), err.kept(), out.size)


def run_module(
    name: str, job: object, env: Mapping[str, str], token: CancelToken, timeout: float
) -> Finished:
    """Run a module of ours with a job as JSON on its stdin, where no workspace can shadow its imports."""
    argv, stdin = [sys.executable, "-P", "-m", name], msgspec.json.encode(job)
    return run(argv, cwd=Path("/"), env=env, token=token, timeout=timeout, stdin=stdin, keep=None)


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


class Child:
    """A process in a session of its own, with all that it starts there. One thread uses it at a time."""

    def __init__(
        self,
        argv: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        stdin: bytes,
        out: Sink,
        err: Sink | None,
    ) -> None:
        from subprocess import DEVNULL, PIPE, STDOUT, Popen

        try:
            self._process = Popen(
                argv,
                bufsize=0,
                cwd=cwd,
                env=env,
                stdin=PIPE if stdin else DEVNULL,
                stdout=PIPE,
                stderr=PIPE if err else STDOUT,
                start_new_session=True,  # With no terminal, a password prompt fails instead of waiting.
            )
        except (OSError, ValueError) as error:
            raise ToolError(f"Cannot run {argv[0]}: {error}") from None
        self._unsent = memoryview(stdin)
        self._gone = False
        self._selector = selectors.DefaultSelector()
        self._sinks: dict[int, Sink] = {}
        for pipe, sink in (self._process.stdout, out), (self._process.stderr, err):
            if pipe and sink:
                self._sinks[self._selector.register(pipe, selectors.EVENT_READ).fd] = sink
        if self._process.stdin:
            os.set_blocking(self._selector.register(self._process.stdin, selectors.EVENT_WRITE).fd, False)

    @property
    def printing(self) -> bool:
        """Whether some process still holds an output pipe."""
        return bool(self._sinks)

    def wait(self, token: CancelToken, timeout: float) -> int | None:
        """Pass output on until the exit, whose code is returned, or until a cancel or the timeout."""
        deadline = time.monotonic() + timeout
        bell, rope = (os.fdopen(fd, mode, 0) for fd, mode in zip(os.pipe(), ("rb", "wb"), strict=True))
        with bell, rope, contextlib.ExitStack() as cleanup:
            self._selector.register(bell, selectors.EVENT_READ)
            cleanup.callback(self._selector.unregister, bell)
            cleanup.callback(token.on_cancel(rope.close))  # Unlike a write, a late close is harmless.
            pause = 0.001  # An exit cannot be selected portably, but it mostly comes with the end of output.
            while (code := self._process.poll()) is None:
                if token.cancelled or time.monotonic() > deadline:
                    return None
                pause = 0.001 if self.pump(pause) else min(pause * 2, 0.05)
        deadline = time.monotonic() + DRAIN_SECS
        while self.printing and self.pump(DRAIN_SECS) and time.monotonic() < deadline:
            pass
        return code

    def pump(self, timeout: float) -> bool:
        """Serve each pipe that is ready within ``timeout``. Returns whether any was."""
        ready = self._selector.select(timeout)
        for key, _ in ready:
            if key.fileobj is self._process.stdin:
                self._send(key.fd)
            elif key.fd in self._sinks:
                if chunk := os.read(key.fd, 1 << 16):
                    self._sinks[key.fd](chunk)
                else:
                    self._selector.unregister(key.fd)
                    del self._sinks[key.fd]
        return bool(ready)

    def discard_output(self) -> None:
        self._sinks = dict.fromkeys(self._sinks, len)

    def alive(self) -> bool:
        """Whether any of its processes is left. Once none is, its id may be reused, so "no" is final."""
        self._process.poll()
        self._gone = self._gone or not self._signal(0)
        return not self._gone

    def close(self) -> None:
        """End whatever is left, and release the pipes."""
        if self.alive():
            self._signal(signal.SIGTERM)
            deadline = time.monotonic() + GRACE_SECS
            while self.alive() and _running_groups(self._process.pid) and time.monotonic() < deadline:
                with contextlib.suppress(Exception):  # Whatever a sink does, the KILL must follow.
                    self.pump(0.002)
            if self.alive() and self._signal(signal.SIGKILL):
                self._process.wait()
        self._selector.close()
        for pipe in filter(None, (self._process.stdin, self._process.stdout, self._process.stderr)):
            pipe.close()

    def _send(self, fd: int) -> None:
        try:
            self._unsent = self._unsent[os.write(fd, self._unsent) :]
        except BrokenPipeError:
            self._unsent = memoryview(b"")
        if not self._unsent and self._process.stdin:
            self._selector.unregister(fd)
            self._process.stdin.close()

    def _signal(self, number: int) -> bool:
        """Signal every group of the session: ``timeout`` starts its own. Returns whether there was any."""
        reached = False
        for group in {self._process.pid, *_running_groups(self._process.pid)}:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)
                reached = True
        return reached


def _running_groups(leader: int) -> set[int]:
    """The groups of a session that hold more than zombies, which in a container may stay for ever."""
    if not os.path.exists("/proc/self/stat"):
        return {leader}
    groups = set()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):  # It may end while we look.
            if os.getsid(int(pid)) == leader:
                state, _, group, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                if state != b"Z":
                    groups.add(int(group))
    return groups
