"""Follows a lasting child process, such as a server, from the event loop."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, cast

import anyio

from anvil.processes.child import DYING_SECS, GRACE_SECS, ProcessGroup

READ_BYTES = 65536
TAIL_BYTES = 1000
TICK_SECS = 0.005
WATCH_SECS = 0.25


class AsyncChild:
    """A process that is spoken to on its stdin and stdout. Of its stderr, only the end is kept."""

    def __init__(self, argv: Sequence[str], cwd: Path, env: Mapping[str, str]) -> None:
        """Raises ``OSError`` or ``ValueError``."""
        self._group = ProcessGroup(argv, cwd, env, has_input=True)
        leader = self._group.leader
        pipes = cast("list[IO[bytes]]", [leader.stdin, leader.stdout, leader.stderr])
        for pipe in pipes:
            os.set_blocking(pipe.fileno(), False)
        self._stdin, self._stdout, self._stderr = pipes
        self._tail = b""

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """End the process on leaving the block: close its input, send TERM, then KILL, and await its end."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_tail)
                yield
                tasks.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await self._end()

    def output(self) -> AsyncIterator[bytes]:
        return self._chunks(self._stdout)

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)
        with contextlib.suppress(BrokenPipeError):  # The reader finds out why.
            while rest := rest[self._stdin.write(rest) or 0 :]:
                await anyio.wait_writable(self._stdin)

    async def last_words(self) -> tuple[int | None, str]:
        """Return its exit code (None if it still runs) and the end of its stderr, once its output is over."""
        await _until(self._has_exited, GRACE_SECS)
        await anyio.sleep(4 * TICK_SECS)
        return self._group.leader.returncode, self._tail.decode(errors="replace").strip()

    async def _chunks(self, pipe: IO[bytes]) -> AsyncIterator[bytes]:
        """All that the process writes. A child of its own may hold the pipe open after it has exited."""
        while True:
            with anyio.move_on_after(WATCH_SECS):
                await anyio.wait_readable(pipe)
            exited = self._has_exited()
            chunk: bytes | None = pipe.read(READ_BYTES)  # None when there is nothing yet.
            if chunk:
                yield chunk
            elif chunk is not None or exited:
                return

    async def _keep_tail(self) -> None:
        async for chunk in self._chunks(self._stderr):
            self._tail = (self._tail + chunk)[-TAIL_BYTES:]
            await anyio.sleep(TICK_SECS)

    async def _end(self) -> None:
        self._stdin.close()
        await _until(self._has_exited, GRACE_SECS)
        if self._group.signal(signal.SIGTERM):
            await _until(lambda: not self._group.alive(), GRACE_SECS)
            self._group.signal(signal.SIGKILL)
            await _until(lambda: not self._group.running() and self._has_exited(), DYING_SECS)
        self._group.close_pipes()

    def _has_exited(self) -> bool:
        return self._group.leader.poll() is not None


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    with anyio.move_on_after(seconds):
        while not condition():
            await anyio.sleep(TICK_SECS)
