"""Follows a child process from a thread that may block."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import time
from collections.abc import Callable

from anvil.core.cancel_token import CancelToken
from anvil.processes.group import DYING_SECS, GRACE_SECS, Group, disown, drain_elsewhere

DRAIN_SECS = 0.1  # How long output is awaited after an exit, since a background process may hold the pipe.

Sink = Callable[[bytes], object]


class Child:
    """Feeds a process its input, and passes its output to sinks. One thread uses it at a time."""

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
        disown(self.group)
        for fd in self._sinks:
            with contextlib.suppress(OSError):
                drain_elsewhere(fd)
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
