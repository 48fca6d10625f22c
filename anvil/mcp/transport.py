"""Carries messages between the ``mcp`` package's client and a process or a URL, and bounds what comes in.

A transport may be opened again once it has been closed. If it ``is_probed``, the server is first asked for
the newest revision. Its ``ending`` says why the connection ended, if it knows.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import time
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import anyio
import httpx2
import mcp_types as wire
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.client.oauth import Challenge
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from anvil.config.settings import McpServer
from anvil.core.errors import AnvilError
from anvil.core.results import storable
from anvil.mcp.listing import usable_tools
from anvil.mcp.tool import as_json
from anvil.processes.async_child import AsyncChild

Streams = tuple[Any, Any]  # Messages in and out. The package has no public name for their types.

MAX_MESSAGE_BYTES = 16 * 2**20
TOO_LARGE = f"it sent a message of more than {MAX_MESSAGE_BYTES // 2**20} MiB"

PIECE_BYTES = 4096
BURST_SECS = 0.003
REST_FACTOR = 3

CONNECT_SECS = 15
GOODBYE_SECS = 0.5
EVENTS = "text/event-stream"

MAX_OPEN_REQUESTS = 32
USED_NOTIFICATIONS = (
    "notifications/cancelled",
    "notifications/progress",
    "notifications/subscriptions/acknowledged",
    "notifications/tools/list_changed",
)
BLOCKS = (wire.TextContent, wire.ImageContent, wire.AudioContent, wire.ResourceLink, wire.EmbeddedResource)


async def paced(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Rest between bursts, so that a flood gets a quarter of the event loop and then blocks its sender."""
    worked = 0.0
    async for chunk in chunks:
        for start in range(0, len(chunk), PIECE_BYTES):
            began = time.thread_time()
            yield chunk[start : start + PIECE_BYTES]
            worked += time.thread_time() - began
            if worked > BURST_SECS:
                await anyio.sleep(worked * REST_FACTOR)
                worked = 0


class StdioTransport:
    """Starts the server as a child process each time that it is opened.

    The package's own transport buffers a line without limit, takes seconds to end a stubborn process, and
    leaves the children of one that exits.
    """

    is_probed = False
    ending = ""

    def __init__(self, config: McpServer, cwd: Path, environ: Mapping[str, str]) -> None:
        self._command = [os.path.expanduser(config.command or ""), *config.args]
        self._cwd = cwd
        self._environ = {**environ, "PWD": str(cwd), **config.env}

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
            if tail:  # It is cut between words, since half of a key would not be recognised and redacted.
                words = tail if len(tail) <= 600 else re.sub(r"\A\S*\s*", "", tail[-600:])
                self.ending += f"; stderr ends: {words}"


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


class BadRequestError(httpx2.ProtocolError):
    """HTTP 400, for a request that named a session."""


class HttpTransport:
    """The package's streamable HTTP or SSE. Make it off the event loop, since that loads certificates."""

    def __init__(self, config: McpServer, auth: httpx2.Auth | None) -> None:
        self._url = config.url or ""
        by_path = "sse" if httpx2.URL(self._url).path.rstrip("/").endswith("/sse") else "http"
        self._is_sse = (config.transport or by_path) == "sse"
        self._headers = {name: value.strip() for name, value in config.headers.items()}
        self._auth = auth
        self._certificates = httpx2.create_ssl_context()
        self.is_probed = not self._is_sse
        self.ending = ""

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Streams]:
        client = httpx2.AsyncClient(
            auth=self._auth,
            headers=self._headers,
            verify=self._certificates,
            timeout=httpx2.Timeout(None, connect=CONNECT_SECS),
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"request": [_prepare], "response": [self._inspect]},
        )
        if self._is_sse:
            async with sse_client(
                self._url,
                httpx_client_factory=lambda headers=None, timeout=None, auth=None: client,
                max_sse_event_size=MAX_MESSAGE_BYTES,
            ) as streams:
                yield streams
        else:
            transport = streamable_http_client(
                self._url,
                http_client=client,
                max_sse_event_size=MAX_MESSAGE_BYTES,
                keep_open_on_network_error=True,
            )
            async with client, transport as streams:
                yield streams

    async def _inspect(self, response: httpx2.Response) -> None:
        request, headers = response.request, response.headers
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise httpx2.DecodingError("it compressed its answer unasked")
        streamed = EVENTS in request.headers["accept"] and EVENTS in headers.get("content-type", "").lower()
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _Body(response.stream, endless=streamed and response.is_success)
        if response.status_code == 400 and "mcp-session-id" in request.headers:
            said = (await response.aread())[:300].decode(errors="replace")
            raise BadRequestError(f"HTTP 400 Bad Request {said}")
        if response.is_error and not self._is_understood(response):
            raise httpx2.ProtocolError(f"HTTP {response.status_code} {response.reason_phrase}")

    def _is_understood(self, response: httpx2.Response) -> bool:
        """Tell whether the package handles this failure.

        Of any other it would hide the status, or quote a URL that may hold a secret.
        """
        if self._auth and Challenge.from_response(response, self._url):
            return True
        if self._is_sse:
            return False
        is_json = "json" in response.headers.get("content-type", "")
        return response.status_code == 404 or (response.status_code == 400 and is_json)


async def _prepare(request: httpx2.Request) -> None:
    request.headers["accept-encoding"] = "identity"  # The size of a compressed body says nothing.
    if request.method == "DELETE":
        request.extensions["timeout"] = httpx2.Timeout(GOODBYE_SECS).as_dict()


@dataclasses.dataclass(eq=False)
class _Body(httpx2.AsyncByteStream):
    """A response's body, bounded in size. A stream of events may be endless, since each event is bounded."""

    inner: httpx2.AsyncByteStream
    endless: bool

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for piece in paced(self.inner):
            size += len(piece)
            if size > MAX_MESSAGE_BYTES and not self.endless:
                raise httpx2.ReadError(TOO_LARGE)
            yield piece

    async def aclose(self) -> None:
        await self.inner.aclose()


Transport = StdioTransport | HttpTransport


class MessageFilter(ObjectReceiveStream[SessionMessage], ObjectSendStream[SessionMessage]):
    """Stands between a transport and the package's client, which trusts a server more than Anvil can.

    The client starts a task for each message, however many come, and rejects a whole list or result for one
    untidy part of it. So the filter drops what Anvil has no use for, bounds the rest, and mends what it can.
    """

    def __init__(self, transport: Transport) -> None:
        self.ended = anyio.Event()
        self.faults: list[str] = []  # Why tools were left out of a list.
        self._transport = transport
        self._ours: dict[str, str] = {}  # The method of each request that awaits its answer, by id.
        self._theirs: set[str] = set()

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Streams]:
        async with self._transport.opened() as (self._incoming, self._outgoing):
            yield self, self

    async def aclose(self) -> None:
        """Only note the end, since the transport closes its own streams."""
        self.ended.set()

    async def send(self, item: SessionMessage) -> None:
        match item.message:
            case wire.JSONRPCRequest(id=request, method=method):
                self._ours[str(request)] = method
            case wire.JSONRPCNotification(method="notifications/cancelled", params={"requestId": request}):
                self._ours.pop(str(request), None)
        await self._outgoing.send(item)
        if isinstance(item.message, wire.JSONRPCResponse | wire.JSONRPCError):
            self._theirs.discard(str(item.message.id))

    async def receive(self) -> SessionMessage:
        while True:
            item = await self._incoming.receive()
            if isinstance(item, SessionMessage) and self._admit(item.message):
                return item

    def _admit(self, message: wire.JSONRPCMessage) -> bool:
        match message:
            case wire.JSONRPCRequest(id=request):
                if str(request) in self._theirs or len(self._theirs) >= MAX_OPEN_REQUESTS:
                    return False
                self._theirs.add(str(request))
            case wire.JSONRPCNotification(method="notifications/cancelled", params={"requestId": request}):
                self._theirs.discard(str(request))
            case wire.JSONRPCNotification(method=method):
                return method in USED_NOTIFICATIONS
            case wire.JSONRPCError(id=request):
                self._ours.pop(str(request), None)
            case wire.JSONRPCResponse(id=request, result=result):
                self._mend(self._ours.pop(str(request), ""), result)
        return True

    def _mend(self, method: str, result: dict[str, Any]) -> None:
        if method == "tools/list" and isinstance(result.get("tools"), list):
            result["tools"], faults = usable_tools(result["tools"])
            self.faults += faults
            result |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}  # Anvil uses none.
        elif method == "tools/call" and result.setdefault("resultType", "complete") == "complete":
            content = result.get("content") or []
            result["content"] = [*map(_valid_block, content if isinstance(content, list) else [content])]
            result["isError"] = result.get("isError") is True
            if not isinstance(result.get("structuredContent"), dict | None):  # Older revisions take no other.
                result["structuredContent"] = {"result": result["structuredContent"]}


def _valid_block(block: Any) -> dict[str, Any]:
    """Return a valid block of content. Whatever is none reaches the model as its JSON."""
    if isinstance(block, dict) and "type" in block:
        bare = {key: value for key, value in block.items() if key not in ("annotations", "_meta", "icons")}
        for kind in BLOCKS:
            with contextlib.suppress(ValueError):
                return kind.model_validate(bare).model_dump(by_alias=True, exclude_none=True)
    return {"type": "text", "text": block if isinstance(block, str) else as_json(block)}
