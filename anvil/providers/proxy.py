"""The transport for providers that are reached through a proxy. It is imported only if there is one.

It uses httpx2, since importing httpx also imports that library's command line, with click and rich.
"""

from __future__ import annotations

import contextlib
import ssl
from collections.abc import Iterator

import httpcore2  # noqa: F401  (Or the first request would import it, on the event loop.)
import httpx2

from anvil.core.errors import ConfigError
from anvil.providers.http import CONNECT_SECS, IDLE_SECS, KEEP_ALIVE, Request, Response, TransportError

_EXTENSIONS = {"timeout": {"connect": CONNECT_SECS}}  # Once connected, the idle and stall clocks take over.


def proxy_at(address: str, tls: ssl.SSLContext | None, variable: str) -> httpx2.Proxy:
    try:
        return httpx2.Proxy(address if "://" in address else f"http://{address}", ssl_context=tls)
    except (httpx2.InvalidURL, ValueError):
        raise ConfigError(f"{variable} is not the URL of a proxy.") from None


class ProxyTransport:
    """Implements ``Transport``. Each failure to get past the proxy names it."""

    def __init__(self, proxy: httpx2.Proxy, tls: ssl.SSLContext | None) -> None:
        tls = tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Plain HTTP need not load the certificates.
        limits = httpx2.Limits(keepalive_expiry=IDLE_SECS)
        self._inner = httpx2.AsyncHTTPTransport(tls, proxy=proxy, limits=limits, socket_options=KEEP_ALIVE)
        self._name = proxy.url.netloc.decode()

    async def send(self, request: Request) -> Response:
        url = f"{request.url.scheme}://{request.url.netloc}{request.url.target}"
        sent = httpx2.Request(
            request.method, url, content=request.body or None, headers=request.headers, extensions=_EXTENSIONS
        )
        with self._translating():
            response = await self._inner.handle_async_request(sent)
            if response.status_code == 407:
                await response.aclose()
                raise httpx2.ProxyError("407 Proxy Authentication Required")
        pieces = response.aiter_raw()

        async def read() -> bytes:
            with self._translating():
                return await anext(pieces, b"")

        return Response(response.status_code, response.headers.raw, read, response.aclose)

    async def aclose(self) -> None:
        await self._inner.aclose()

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise TransportError("proxy", self._name) from error
        except (httpx2.RemoteProtocolError, httpx2.ReadError, httpx2.WriteError) as error:
            raise TransportError("hang_up", str(error)) from error
        except httpx2.HTTPError as error:
            raise TransportError("other", str(error)) from error
