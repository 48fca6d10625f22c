"""A server that is a child process.

The package's own transport buffers a line without limit, takes seconds to end a stubborn process, and
leaves the children of one that exits.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import IO, cast

import anyio
import mcp_types as wire
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.shared.message import SessionMessage

from actors.errors import AnvilError
from anvil.settings import McpServer
from anvil.tools.mcp.transport import MAX_MESSAGE_BYTES, TOO_LARGE, Streams, paced

READ_BYTES = 65536
TAIL_BYTES = 600
GRACE_SECS = 0.3  # After end of input, and again after TERM.
TICK_SECS = 0.005
WATCH_SECS = 0.25


class StdioTransport:
    def __init__(self, config: McpServer, cwd: Path, environ: Mapping[str, str]) -> None:
        self._command = [os.path.expanduser(config.command or ""), *config.args]
        self._cwd = cwd
        self._environ = {**environ, "PWD": str(cwd), **config.env}
        self._stderr_tail = b""
        self.ending = ""

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Streams]:
        self._process = process = self._spawn()
        stdin, stdout, stderr = pipes = cast(
            "list[IO[bytes]]", [process.stdin, process.stdout, process.stderr]
        )
        received, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, unsent = anyio.create_memory_object_stream[SessionMessage]()
        with received, incoming, outgoing, unsent, stdin, stdout, stderr:
            try:
                for pipe in pipes:
                    os.set_blocking(pipe.fileno(), False)
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._read, stdout, received)
                    tasks.start_soon(_write, stdin, unsent)
                    tasks.start_soon(self._keep_tail, stderr)
                    yield incoming, outgoing
                    tasks.cancel_scope.cancel()
            finally:
                stdin.close()
                with anyio.CancelScope(shield=True):
                    await self._end_group()

    def _spawn(self) -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(
                self._command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=self._cwd,
                env=self._environ,
                start_new_session=True,
            )
        except OSError as error:
            raise AnvilError(f"{error.filename or self._command[0]}: {error.strerror}") from None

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

    async def _read(self, stdout: IO[bytes], received: ObjectSendStream[SessionMessage | Exception]) -> None:
        async with received:
            pending = bytearray()
            async for piece in paced(self._chunks(stdout)):
                pending += piece
                if len(pending) > MAX_MESSAGE_BYTES:
                    self.ending = TOO_LARGE
                    return
                if b"\n" in piece:
                    *lines, pending = pending.split(b"\n")
                    for message in filter(None, map(_parse, lines)):
                        await received.send(SessionMessage(message))
            await _briefly_until(self._has_exited)
            await anyio.sleep(4 * TICK_SECS)  # For its last words on stderr.
            code = self._process.returncode
            self.ending = "it closed its output" if code is None else f"it exited with code {code}"
            if tail := self._stderr_tail.decode(errors="replace").strip():
                self.ending += f"; stderr ends: {tail}"

    async def _keep_tail(self, stderr: IO[bytes]) -> None:
        async for chunk in self._chunks(stderr):
            self._stderr_tail = (self._stderr_tail + chunk)[-TAIL_BYTES:]
            await anyio.sleep(TICK_SECS)

    async def _end_group(self) -> None:
        await _briefly_until(self._has_exited)
        if self._signal_group(signal.SIGTERM):
            await _briefly_until(lambda: self._has_exited() and not self._signal_group(0))
            self._signal_group(signal.SIGKILL)
            await _briefly_until(self._has_exited)

    def _has_exited(self) -> bool:
        return self._process.poll() is not None

    def _signal_group(self, number: int) -> bool:
        try:
            os.killpg(self._process.pid, number)
        except (ProcessLookupError, PermissionError):  # macOS says the latter of a group of zombies.
            return False
        return True


async def _briefly_until(condition: Callable[[], bool]) -> None:
    with anyio.move_on_after(GRACE_SECS):
        while not condition():
            await anyio.sleep(TICK_SECS)


async def _write(stdin: IO[bytes], unsent: ObjectReceiveStream[SessionMessage]) -> None:
    async for item in unsent:
        rest = memoryview(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
        with contextlib.suppress(BrokenPipeError):  # The reader finds out why.
            while rest := rest[stdin.write(rest) or 0 :]:
                await anyio.wait_writable(stdin)


def _parse(line: bytearray) -> wire.JSONRPCMessage | None:
    """Read a message, or skip a stray line. ``json`` takes the unpaired surrogates that pydantic refuses."""
    try:
        value = json.loads(line.decode("utf-8-sig", "replace"))
    except (ValueError, RecursionError):
        return None
    try:
        return wire.jsonrpc_message_adapter.validate_python(value)
    except ValueError:
        match value:
            case {"jsonrpc": _, "id": int(request)} if "method" not in value:
                error = wire.ErrorData(code=wire.PARSE_ERROR, message="its answer is not valid JSON-RPC")
                return wire.JSONRPCError(jsonrpc="2.0", id=int(request), error=error)
        return None
