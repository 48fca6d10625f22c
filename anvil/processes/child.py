"""Starts, signals and follows a child process. Every child of Anvil, short or lasting, is a ``Group``."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Protocol

from anvil.core.cancel_token import CancelToken

GRACE_SECS = 0.4  # From TERM to KILL.
DYING_SECS = 1.0  # The longest wait after KILL. A process holds its locks and ports while it dies.
DRAIN_SECS = 0.1  # How long output is awaited after an exit, since a background process may hold the pipe.

Sink = Callable[[bytes], object]

_started: weakref.WeakValueDictionary[int, ProcessGroup] = weakref.WeakValueDictionary()


class Leader(Protocol):
    """The first process of a group, as ``Popen`` shows one."""

    stdin: IO[bytes] | None
    stderr: IO[bytes] | None

    @property
    def stdout(self) -> IO[bytes] | None: ...

    def poll(self) -> int | None: ...

    def wait(self) -> int | None: ...


class Group(Protocol):
    """A program and all that it starts: a ``ProcessGroup``, or a job in a sandbox."""

    @property
    def leader(self) -> Leader: ...

    def alive(self) -> bool: ...

    def running(self) -> bool: ...

    def signal(self, number: int) -> bool: ...

    def close_pipes(self) -> None: ...


class Starter(Protocol):
    """Starts a program. Raises ``OSError`` or ``ValueError``."""

    def __call__(
        self, argv: Sequence[str], cwd: Path, env: Mapping[str, str], *, has_input: bool, merge_stderr: bool
    ) -> Group: ...


class ProcessGroup:
    """A program in a session of its own, with all that it starts there. Its output goes to pipes."""

    def __init__(
        self,
        argv: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        *,
        has_input: bool,
        merge_stderr: bool = False,
        stdin: int | None = None,
    ) -> None:
        """Start it. ``stdin`` is a descriptor, in place of a pipe. Raises ``OSError`` or ``ValueError``."""
        from subprocess import DEVNULL, PIPE, STDOUT, Popen

        self.leader = Popen(
            argv,
            bufsize=0,
            cwd=cwd,
            env=env,
            stdin=PIPE if has_input else DEVNULL if stdin is None else stdin,
            stdout=PIPE,
            stderr=STDOUT if merge_stderr else PIPE,
            start_new_session=True,  # With no terminal, a password prompt fails instead of waiting.
        )
        self._groups = {self.leader.pid}  # Those last seen. A program such as ``timeout`` starts its own.
        _started[self.leader.pid] = self

    def alive(self) -> bool:
        """Tell whether any of its processes is left. Once none is, its id may be reused, so "no" is final."""
        self.leader.poll()
        if self._groups and not _signal(self._groups, 0):  # Only now is a scan of all processes needed.
            self._groups = _running_groups(self.leader.pid)
            if not _signal(self._groups, 0):
                self._groups = set()
        return bool(self._groups)

    def running(self) -> bool:
        """Tell whether more than zombies is left, which in a container may stay for ever."""
        return self.alive() and bool(_running_groups(self.leader.pid))

    def signal(self, number: int) -> bool:
        """Signal all that is left. Returns whether there was anything."""
        return self.alive() and _signal({self.leader.pid, *_running_groups(self.leader.pid)}, number)

    def close_pipes(self) -> None:
        for pipe in filter(None, (self.leader.stdin, self.leader.stdout, self.leader.stderr)):
            pipe.close()


def _drain_elsewhere(pipe: int) -> None:
    """Give a pipe a reader that outlives us. With none, a process dies of the next line that it prints."""
    silenced = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    os.set_blocking(pipe, True)
    os.posix_spawnp("cat", ["cat"], {}, file_actions=[(os.POSIX_SPAWN_DUP2, pipe, 0), *silenced], setsid=True)


def kill_all() -> None:
    """Kill every child, for a process that is about to exit without waiting."""
    for reference in _started.valuerefs():
        if group := reference():
            group.signal(signal.SIGKILL)


def _signal(groups: set[int], number: int) -> bool:
    reached = False
    for group in groups:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS says the latter of zombies.
            os.killpg(group, number)
            reached = True
    return reached


def _running_groups(leader: int) -> set[int]:
    """The groups of a session that hold more than zombies. A process with a thread left is no zombie."""
    if not os.path.exists("/proc/self/stat"):
        return {leader}
    try:
        names = os.listdir("/proc")
    except OSError:  # No descriptor is left, which must not keep a child from being ended.
        return {leader}
    groups = set()
    for pid in filter(str.isdigit, names):
        with contextlib.suppress(OSError, IndexError):  # It may end while we look.
            if os.getsid(int(pid)) == leader:
                fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
                state, group, threads = fields[0], fields[2], fields[17]
                if state != b"Z" or int(threads) > 1:
                    groups.add(int(group))
    return groups


class Child:
    """Feeds a process its input, and passes its output to sinks. One thread uses it at a time, and blocks."""

    def __init__(self, group: Group, stdin: bytes, out: Sink, err: Sink) -> None:
        self.group = group
        self._process = group.leader
        self._unsent = memoryview(stdin)
        self._selector = selectors.PollSelector()  # Unlike epoll, it takes no descriptor.
        self._sinks: dict[int, Sink] = {}
        for pipe, sink in (self._process.stdout, out), (self._process.stderr, err):
            if pipe:
                self._sinks[self._selector.register(pipe, selectors.EVENT_READ).fd] = sink
        if self._process.stdin:
            os.set_blocking(self._selector.register(self._process.stdin, selectors.EVENT_WRITE).fd, False)

    @property
    def printing(self) -> bool:
        """Whether some process still holds an output pipe."""
        return bool(self._sinks)

    def wait(self, token: CancelToken, timeout: float, is_enough: Callable[[], bool] = bool) -> int | None:
        """Pass output on and return the exit code, or None after a cancel, the timeout or ``is_enough``."""
        deadline = time.monotonic() + timeout
        woken, waker = (os.fdopen(fd, mode, 0) for fd, mode in zip(os.pipe(), ("rb", "wb"), strict=True))
        with woken, waker, contextlib.ExitStack() as cleanup:
            self._selector.register(woken, selectors.EVENT_READ)
            cleanup.callback(self._selector.unregister, woken)
            cleanup.callback(token.on_cancel(waker.close))  # Unlike a write, a late close is harmless.
            pause = 0.001  # An exit cannot be selected portably, but it mostly comes with the end of output.
            while (code := self._process.poll()) is None:
                if token.cancelled or time.monotonic() > deadline or is_enough():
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

    def close(self) -> None:
        """End whatever is left, wait until it has gone, and release the pipes."""
        if self.group.signal(signal.SIGTERM):
            self._await_end(GRACE_SECS)
            if self.group.signal(signal.SIGKILL):
                self._await_end(DYING_SECS)
                self._process.wait()
        self._selector.close()
        self.group.close_pipes()

    def leave(self) -> None:
        """Let whatever is left run on, even after this process has ended."""
        if isinstance(self.group, ProcessGroup):
            _started.pop(self.group.leader.pid, None)  # So that ``kill_all`` spares it.
        for fd in self._sinks:
            with contextlib.suppress(OSError):
                _drain_elsewhere(fd)
        self._selector.close()
        self.group.close_pipes()

    def _await_end(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.group.running() and time.monotonic() < deadline:
            with contextlib.suppress(Exception):  # Whatever a sink does, the KILL must follow.
                self.pump(0.002)

    def _send(self, fd: int) -> None:
        try:
            self._unsent = self._unsent[os.write(fd, self._unsent) :]
        except BrokenPipeError:
            self._unsent = memoryview(b"")
        if not self._unsent and self._process.stdin:
            self._selector.unregister(fd)
            self._process.stdin.close()
