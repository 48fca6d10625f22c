"""The addresses, requests, responses and events of the HTTP that providers speak.

These stand in for httpx's own, which would add a third to the time to a first answer by their import alone.
"""

from __future__ import annotations

import codecs
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Literal, Protocol
from urllib.parse import quote, unquote, urlsplit

from anvil.core.values import Value

_PORTS = {"http": 80, "https": 443}
_SAFE_IN_URLS = "/?%:@!$&'()*+,;=[]"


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
        """Raises ``ValueError``."""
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


class EventParser:
    """Finds the server-sent events in a body that arrives in pieces."""

    def __init__(self) -> None:
        self._unended = bytearray()
        self._after_return = False
        self._name = b""
        self._data: list[bytes] = []

    def feed(self, piece: bytes) -> Iterator[tuple[bytes, str]]:
        """Yield the name and the data of each event that this piece completes."""
        rest = piece.removeprefix(b"\n") if self._after_return else piece  # A CRLF was cut in two.
        self._after_return = piece.endswith(b"\r")
        lines = rest.splitlines()
        unended = lines.pop() if lines and not rest.endswith((b"\n", b"\r")) else b""
        if lines:
            lines[0] = (bytes(self._unended) + lines[0]).removeprefix(codecs.BOM_UTF8)
            self._unended.clear()
        self._unended += unended
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._name = value.strip()
            elif not line and (self._data or self._name):
                event = self._name, b"\n".join(self._data).decode(errors="replace")
                self._name, self._data = b"", []
                yield event
