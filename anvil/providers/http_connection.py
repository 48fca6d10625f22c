"""One HTTP/1.1 connection on asyncio, whose responses httptools parses."""

from __future__ import annotations

import asyncio
import contextlib
import re
import socket
from collections.abc import Callable
from typing import cast

import httptools

from anvil.providers.http_messages import Request, TransportError

MAX_HEAD_BYTES = 100 * 1024
MAX_UNREAD_BYTES = 64 * 1024  # Past this, the server is made to wait.

# A firewall forgets a connection that is silent for some minutes, as one is while a model thinks.
_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}
KEEP_ALIVE: list[tuple[int, int, int]] = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *((socket.IPPROTO_TCP, getattr(socket, name), n) for name, n in _PROBES.items() if hasattr(socket, name)),
]

_ENDS_A_HEADER = re.compile(rb"[\r\n\0]")


class HttpConnection(asyncio.Protocol):
    """Carries one exchange at a time. It raises ``TransportError``."""

    def __init__(self, on_lost: Callable[[HttpConnection], object]) -> None:
        self.is_open = True
        self.has_answered = False  # Whether any byte of the current response has come.
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self._on_lost = on_lost
        self._transport: asyncio.Transport
        self._parser: httptools.HttpResponseParser | None = None  # None between exchanges.
        self._head_bytes = 0
        self._body = bytearray()
        self._complete = self._keep_alive = False
        self._error: TransportError | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def exchange(self, request: Request) -> None:
        """Send a request, and wait for ``status`` and ``headers``."""
        fields = [(name.encode(), value.encode()) for name, value in request.headers.items()]
        if any(_ENDS_A_HEADER.search(name + value) for name, value in fields):
            raise TransportError("other", "a header holds a line break")
        self._parser = httptools.HttpResponseParser(self)
        self.has_answered, self.status, self.headers = False, 0, []
        self._head_bytes, self._complete = 0, False
        start = f"{request.method} {request.url.target} HTTP/1.1".encode()
        self._transport.write(b"\r\n".join([start, *map(b": ".join, fields), b"", request.body]))
        while not self.status:
            await self._news()

    async def read(self) -> bytes:
        """All of the body that has come since the last call. Empty at its end."""
        while not (self._body or self._complete):
            await self._news()
        data = bytes(self._body)
        self._body.clear()
        if len(data) > MAX_UNREAD_BYTES and self.is_open:
            self._transport.resume_reading()
        return data

    def finish(self) -> bool:
        """End the exchange. Returns whether the connection can carry another."""
        self._parser = None
        return self.is_open and self._complete and self._keep_alive and not self._body

    def close(self) -> None:
        self.is_open, self._parser = False, None
        self._transport.abort()

    # From asyncio

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        with contextlib.suppress(OSError, AttributeError):  # The connection may already be lost.
            for option in KEEP_ALIVE:
                transport.get_extra_info("socket").setsockopt(*option)

    def data_received(self, data: bytes) -> None:
        if self._parser is None or self._complete:  # Nobody asked for this.
            return self.close()
        self.has_answered = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(TransportError("hang_up", f"the answer is not valid HTTP: {error}"))
        if not self.status:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._fail(TransportError("hang_up", "the answer's headers are too long"))
        elif len(self._body) > MAX_UNREAD_BYTES and self.is_open:
            self._transport.pause_reading()
        return self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        is_framed = any(name.lower() in (b"content-length", b"transfer-encoding") for name, _ in self.headers)
        if exc is not None:
            self._fail(TransportError("hang_up", str(exc)))
        elif self.status and self.is_open and not is_framed:
            self._complete = True
        else:
            when = "before the answer was complete" if self.has_answered else "without an answer"
            self._fail(TransportError("hang_up", f"the server closed the connection {when}"))
        self.is_open = False
        self._wake()
        self._on_lost(self)

    # From the parser

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a second answer follows the first")
        self.headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Else it is a trailer.
            self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._keep_alive = status, self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)

    def _fail(self, error: TransportError) -> None:
        self._error = self._error or error
        self.close()

    async def _news(self) -> None:
        if self._error:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
