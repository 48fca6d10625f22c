"""The HTTP/1.1 client for providers: addresses, requests, responses, and a pool of direct connections.

It stands in for httpx, whose import alone would add a third to the time to a first answer, and whose
transport took two fifths of a loaded process. It also lets lanes and sessions share connections, and keeps
within the limit on open files.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import re
import resource
import socket
import ssl
import zlib
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Literal, Protocol, cast
from urllib.parse import quote, unquote, urlsplit

import httptools

from anvil.core.values import Value

CONNECT_SECS = 30
IDLE_SECS = 60
SPARE_DESCRIPTORS = 160  # For journals, commands and files.
MAX_HEAD_BYTES = 100 * 1024
MAX_UNREAD_BYTES = 64 * 1024  # Past this, the server is made to wait.

# A firewall forgets a connection that is silent for some minutes, as one is while a model thinks.
_PROBES = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}
KEEP_ALIVE: list[tuple[int, int, int]] = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *((socket.IPPROTO_TCP, getattr(socket, name), n) for name, n in _PROBES.items() if hasattr(socket, name)),
]

_ENDS_A_HEADER = re.compile(rb"[\r\n\0]")
_PORTS = {"http": 80, "https": 443}
_SAFE_IN_URLS = "/?%:@!$&'()*+,;=[]"

Origin = tuple[str, int, ssl.SSLContext | None]  # The context may hold one provider's client certificate.


class TransportError(Exception):
    """A failure below HTTP. For the kind ``proxy``, the text is the proxy's name."""

    def __init__(self, kind: Literal["connect", "proxy", "hang_up", "other"], text: str) -> None:
        super().__init__(text)
        self.kind = kind


class Url(Value, frozen=True):
    """An address, whose ``host``, ``path`` and ``query`` are ASCII. ``login`` is ``user:password``."""

    scheme: str
    host: str
    port: int
    path: str
    query: str
    login: str

    @classmethod
    def parse(cls, text: str) -> Url:
        """Read an HTTP address, or raise ``ValueError``."""
        parts = urlsplit(text)
        host = parts.hostname or ""
        if parts.scheme not in _PORTS or not host or " " in host or not text.isprintable():
            raise ValueError("it is not an HTTP address")
        if not host.isascii():
            import idna

            host = idna.encode(host).decode()
        port = _PORTS[parts.scheme] if parts.port is None else parts.port
        path, query = (quote(each, _SAFE_IN_URLS) for each in (parts.path, parts.query))
        user, password = unquote(parts.username or ""), unquote(parts.password or "")
        return cls(parts.scheme, host, port, path, query, f"{user}:{password}" if user or password else "")

    @property
    def netloc(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"

    @property
    def target(self) -> str:
        return (self.path or "/") + (f"?{self.query}" if self.query else "")


class Request(Value, frozen=True):
    method: str
    url: Url
    headers: Mapping[str, str]
    body: bytes = b""


class Response:
    """An answer whose body has yet to be read. The names of its ``headers`` are in lower case."""

    def __init__(
        self,
        status: int,
        headers: Iterable[tuple[bytes, bytes]],
        read: Callable[[], Awaitable[bytes]],
        aclose: Callable[[], Awaitable[None]],
    ) -> None:
        self.status, self.is_success = status, 200 <= status < 300
        self.headers = {
            name.decode("latin-1").lower(): value.decode("latin-1").strip() for name, value in headers
        }
        self.aclose, self._read = aclose, read
        is_packed = self.headers.get("content-encoding", "").lower() in ("gzip", "deflate")
        self._unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32) if is_packed else None  # Either header.

    async def read(self) -> bytes:
        """Return the next part of the body, or nothing at its end. A gateway may compress it unasked."""
        if self._unpacker is None:
            return await self._read()
        while packed := self._unpacker.unconsumed_tail or await self._read():
            try:
                if data := self._unpacker.decompress(packed, 1 << 20):
                    return data
            except zlib.error as error:
                raise TransportError("other", f"the answer cannot be decompressed: {error}") from None
        return self._unpacker.decompress(b"")

    async def read_up_to(self, limit: int) -> bytes:
        body = bytearray()
        while len(body) < limit and (data := await self.read()):
            body += data
        return bytes(body[:limit])


class Transport(Protocol):
    """One conversation's way to a provider. It and its responses raise ``TransportError``."""

    async def send(self, request: Request) -> Response: ...

    async def aclose(self) -> None: ...


class HttpConnection(asyncio.Protocol):
    """One connection, whose responses httptools parses. It carries one exchange at a time."""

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
        self._changed = asyncio.Event()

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
            self.close()
            return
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
        self._changed.set()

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
        self._changed.set()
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
        self._changed.clear()
        await self._changed.wait()


class ConnectionPool:
    """The direct connections of one runtime. It lives on the event loop."""

    def __init__(self) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        room = 1 << 20 if limit == resource.RLIM_INFINITY else max(limit - SPARE_DESCRIPTORS, limit // 8)
        self._room = asyncio.Semaphore(room)
        self._waiting = 0  # Requests that wait for room. While any does, no connection is left idle.
        self._open: set[HttpConnection] = set()
        self._idle: dict[Origin, dict[HttpConnection, float]] = {}  # With the time at which each expires.
        self._users = 0

    def attach(self, tls: ssl.SSLContext | None) -> PooledTransport:
        self._users += 1
        return PooledTransport(self, tls)

    def detach(self) -> None:
        """Count one user fewer. An idle runtime holds no connection."""
        self._users -= 1
        while not self._users and self._close_an_idle_one():
            pass

    async def close(self) -> None:
        for connection in self._open:
            connection.close()
        while self._open:  # Each is lost within a pass or two of the loop.
            await asyncio.sleep(0)

    async def send(self, origin: Origin, request: Request) -> Response:
        kept = self._take_idle(origin)
        while True:
            connection = kept or await self._connect(origin)
            try:
                await connection.exchange(request)
            except BaseException as error:
                connection.close()
                # A server may close an idle connection just as a request sets out on it.
                if not (kept and isinstance(error, TransportError)) or connection.has_answered:
                    raise
                kept = None
            else:
                give_back = functools.partial(self._give_back, origin, connection)
                return Response(connection.status, connection.headers, connection.read, give_back)

    def _take_idle(self, origin: Origin) -> HttpConnection | None:
        while idle := self._idle.get(origin):
            connection, expiry = idle.popitem()
            if connection.is_open and asyncio.get_running_loop().time() < expiry:
                return connection
            connection.close()
        return None

    async def _give_back(self, origin: Origin, connection: HttpConnection) -> None:
        if connection.finish() and self._users and not self._waiting:
            self._idle.setdefault(origin, {})[connection] = asyncio.get_running_loop().time() + IDLE_SECS
        else:
            connection.close()

    async def _connect(self, origin: Origin) -> HttpConnection:
        if self._room.locked():
            self._close_an_idle_one()
        self._waiting += 1
        try:
            await self._room.acquire()
        finally:
            self._waiting -= 1
        try:
            connection = await self._dial(*origin)
        except BaseException:
            self._room.release()
            raise
        self._open.add(connection)
        if not connection.is_open:  # It may have been lost before it was counted.
            self._lost(connection)
        return connection

    async def _dial(self, host: str, port: int, tls: ssl.SSLContext | None) -> HttpConnection:
        race = 0.25 if host.strip("0123456789.") else None  # A name may have several addresses.
        while True:
            try:
                async with asyncio.timeout(CONNECT_SECS):
                    _, connection = await asyncio.get_running_loop().create_connection(
                        lambda: HttpConnection(self._lost), host, port, ssl=tls, happy_eyeballs_delay=race
                    )
                return connection
            except TimeoutError as error:
                raise TransportError("connect", "timed out") from error
            except (OSError, UnicodeError) as error:
                if getattr(error, "errno", None) not in (errno.EMFILE, errno.ENFILE):
                    raise TransportError("connect", str(error)) from error
            self._close_an_idle_one()
            await asyncio.sleep(0.05)  # The request's idle clock bounds this.

    def _close_an_idle_one(self) -> bool:
        if idle := next(filter(None, self._idle.values()), None):
            idle.popitem()[0].close()
            return True
        return False

    def _lost(self, connection: HttpConnection) -> None:
        if connection in self._open:
            self._open.remove(connection)
            for idle in self._idle.values():
                idle.pop(connection, None)
            self._room.release()


class PooledTransport:
    """Implements ``Transport``, as one conversation's use of the pool."""

    def __init__(self, pool: ConnectionPool, tls: ssl.SSLContext | None) -> None:
        self._pool, self._tls = pool, tls

    async def send(self, request: Request) -> Response:
        return await self._pool.send((request.url.host, request.url.port, self._tls), request)

    async def aclose(self) -> None:
        self._pool.detach()
