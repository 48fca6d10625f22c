"""A server that is a child process.

The package's own transport buffers a line without limit, takes seconds to end a stubborn process, and
leaves the children of one that exits.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import anyio
import mcp_types as wire
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.shared.message import SessionMessage

from anvil.config.settings import McpServer
from anvil.core.errors import AnvilError
from anvil.core.results import storable
from anvil.mcp.transport import MAX_MESSAGE_BYTES, TOO_LARGE, Streams, paced
from anvil.processes.async_child import AsyncChild


class StdioTransport:
    """Starts the server each time that it is opened."""

    is_probed = False

    def __init__(self, config: McpServer, cwd: Path, environ: Mapping[str, str]) -> None:
        self._command = [os.path.expanduser(config.command or ""), *config.args]
        self._cwd = cwd
        self._environ = {**environ, "PWD": str(cwd), **config.env}
        self.ending = ""

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Streams]:
        self.ending = ""
        try:
            child = AsyncChild(self._command, self._cwd, self._environ)
        except OSError as error:
            raise AnvilError(f"{error.filename or self._command[0]}: {error.strerror}") from None
        received, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
        outgoing, unsent = anyio.create_memory_object_stream[SessionMessage]()
        with received, incoming, outgoing, unsent:
            async with child.running(), anyio.create_task_group() as tasks:
                tasks.start_soon(self._read, child, received)
                tasks.start_soon(_write, child, unsent)
                yield incoming, outgoing
                tasks.cancel_scope.cancel()

    async def _read(self, child: AsyncChild, received: ObjectSendStream[SessionMessage | Exception]) -> None:
        async with received:
            pending = bytearray()
            async for piece in paced(child.output()):
                pending += piece
                if len(pending) > MAX_MESSAGE_BYTES:
                    self.ending = TOO_LARGE
                    return
                if b"\n" in piece:
                    *lines, pending = pending.split(b"\n")
                    for message in filter(None, map(_parse, lines)):
                        await received.send(SessionMessage(message))
            code, tail = await child.last_words()
            self.ending = "it closed its output" if code is None else f"it exited with code {code}"
            if tail:
                self.ending += f"; stderr ends: {_last_words(tail)}"


def _last_words(stderr: str) -> str:
    """Cut between words, since half of a key would not be recognised and redacted."""
    return stderr if len(stderr) <= 600 else re.sub(r"\A\S*\s*", "", stderr[-600:])


async def _write(child: AsyncChild, unsent: ObjectReceiveStream[SessionMessage]) -> None:
    async with unsent:  # Or the package would wait seconds to send its last words.
        async for item in unsent:
            line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
            await child.write(line.encode() + b"\n")


def _parse(line: bytearray) -> wire.JSONRPCMessage | None:
    """Read a message, or skip a stray line."""
    try:
        value = json.loads(line.decode("utf-8-sig", "replace"))
        if re.search(rb"\\u[dD]", line):  # It may be half a surrogate pair, which the package refuses.
            value = json.loads(storable(json.dumps(value, ensure_ascii=False)))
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
