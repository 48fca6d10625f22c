"""The transport for providers that need no proxy.

httpx's own transport parses HTTP in Python and passes each read through anyio, which took two fifths of a
loaded process. This one also lets lanes and sessions share connections, and keeps within the limit on open
files.
"""

from __future__ import annotations

import asyncio
import errno
import functools
import resource
import ssl
from collections import deque

from anvil.providers.http_connection import HttpConnection
from anvil.providers.http_messages import Request, Response, TransportError

CONNECT_SECS = 30
IDLE_SECS = 60
SPARE_DESCRIPTORS = 160  # For journals, commands and files.

Origin = tuple[str, int, ssl.SSLContext | None]  # The context may hold one provider's client certificate.


class ConnectionPool:
    """The direct connections of one runtime. It lives on the event loop."""

    def __init__(self) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._room = (
            1 << 20 if limit == resource.RLIM_INFINITY else max(limit - SPARE_DESCRIPTORS, limit // 8)
        )
        self._open: set[HttpConnection] = set()
        self._idle: dict[Origin, dict[HttpConnection, float]] = {}  # With the time at which each expires.
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._users = 0

    def attach(self, tls: ssl.SSLContext | None) -> PooledTransport:
        self._users += 1
        return PooledTransport(self, tls)

    def detach(self) -> None:
        """An idle runtime holds no connection."""
        self._users -= 1
        while not self._users and self._close_an_idle_one():
            pass

    async def close(self) -> None:
        for connection in self._open:
            connection.close()
        while self._open:  # Each is lost within a turn or two of the loop.
            await asyncio.sleep(0)

    def take_idle(self, origin: Origin) -> HttpConnection | None:
        idle = self._idle.get(origin)
        while idle:
            connection, expiry = idle.popitem()
            if connection.is_open and asyncio.get_running_loop().time() < expiry:
                return connection
            connection.close()
        return None

    def give_back(self, origin: Origin, connection: HttpConnection) -> None:
        if connection.finish() and self._users and not self._waiting:
            self._idle.setdefault(origin, {})[connection] = asyncio.get_running_loop().time() + IDLE_SECS
        else:
            connection.close()

    async def connect(self, origin: Origin) -> HttpConnection:
        await self._take_room()
        try:
            connection = await self._dial(origin)
        except BaseException:
            self._free_room()
            raise
        self._open.add(connection)
        if not connection.is_open:  # It may have been lost before it was counted.
            self._lost(connection)
        return connection

    async def _dial(self, origin: Origin) -> HttpConnection:
        host, port, tls = origin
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

    async def _take_room(self) -> None:
        if self._room > 0:
            self._room -= 1
            return
        self._close_an_idle_one()
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        try:
            await turn
        except BaseException:
            if turn.done() and not turn.cancelled():
                self._free_room()
            raise

    def _free_room(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                return turn.set_result(None)
        self._room += 1
        return None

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
            self._free_room()


class PooledTransport:
    """Implements ``Transport``, as one conversation's use of the pool."""

    def __init__(self, pool: ConnectionPool, tls: ssl.SSLContext | None) -> None:
        self._pool = pool
        self._tls = tls

    async def send(self, request: Request) -> Response:
        origin = request.url.host, request.url.port, self._tls
        kept = self._pool.take_idle(origin)
        while True:
            connection = kept or await self._pool.connect(origin)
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

    async def _give_back(self, origin: Origin, connection: HttpConnection) -> None:
        self._pool.give_back(origin, connection)

    async def aclose(self) -> None:
        self._pool.detach()
