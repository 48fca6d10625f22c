"""One guarded GET, with its redirects, in bounded memory."""

from __future__ import annotations

import contextlib
import socket
import zlib
from collections.abc import Iterable, Mapping
from ipaddress import IPv4Network, ip_address

import httpx

from anvil.config.settings import WebSettings
from anvil.core.addresses import is_public
from anvil.core.errors import ToolError
from anvil.core.values import Value
from anvil.permissions.rules import RuleSet
from anvil.version import VERSION

CLOUD_INTERNAL = (IPv4Network("192.0.0.0/24"), IPv4Network("168.63.129.16/32"))
MAX_BYTES = 5_000_000
MAX_REDIRECTS = 10
CONNECT_SECS = 8  # For each address, so that a dead one leaves time for the next.
GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
TEXT_SUBTYPES = ("json", "xml", "javascript", "yaml", "toml", "x-sh")


class StatusError(ToolError):
    """The server answered with a status of failure."""

    def __init__(self, response: httpx.Response) -> None:
        self.status = response.status_code
        super().__init__(f"{response.url.host} answered HTTP {self.status} {response.reason_phrase}.")


class Page(Value, frozen=True):
    url: str  # Where the redirects ended.
    media_type: str  # Empty if the server named none.
    charset: str | None
    body: bytes


def download(url: httpx.URL, settings: WebSettings, barred: Mapping[str, str] = {}) -> Page:
    check_url(url, settings)
    client = httpx.Client(
        transport=_PinnedTransport(settings),
        headers={"User-Agent": f"Anvil/{VERSION}", "Accept-Encoding": "gzip"},
        timeout=httpx.Timeout(None, connect=CONNECT_SECS),
        trust_env=False,  # A proxy would look the name up again, and might get another address.
    )
    request = client.build_request("GET", url)
    try:
        with client:
            for _ in range(MAX_REDIRECTS + 1):  # httpx's own loop reads each redirect's body without a limit.
                if rule := RuleSet(domains=barred).match_host(request.url.raw_host.decode()):
                    raise ToolError(
                        f"This leads to {request.url}, which the rule {rule} covers. It was not fetched."
                    )
                with contextlib.closing(client.send(request, stream=True)) as response:
                    if response.next_request is None:
                        return _read(response)
                    request = response.next_request
    except (httpx.HTTPError, OSError, zlib.error) as error:
        raise ToolError(f"The request to {request.url.host} failed: {error}") from None
    raise ToolError(f"Gave up after {MAX_REDIRECTS} redirects.")


class _PinnedTransport(httpx.HTTPTransport):
    """Connects to the very addresses that it has checked, so a name cannot change its answer in between."""

    def __init__(self, settings: WebSettings) -> None:
        # Connections are pooled by address, and one host's certificate must not vouch for another host.
        super().__init__(limits=httpx.Limits(max_keepalive_connections=0))
        self._settings = settings

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        check_url(request.url, self._settings)
        found = socket.getaddrinfo(request.url.raw_host, None, type=socket.SOCK_STREAM)
        addresses = [str(address[0]) for *_, address in found]
        check_addresses(request.url.host, addresses, self._settings)
        for address in addresses[:-1]:
            with contextlib.suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return self._send_to(address, request)
        return self._send_to(addresses[-1], request)

    def _send_to(self, address: str, request: httpx.Request) -> httpx.Response:
        url = request.url.copy_with(host=address)
        extensions = {**request.extensions, "sni_hostname": request.url.raw_host.decode().removesuffix(".")}
        pinned = httpx.Request("GET", url, headers=request.headers, extensions=extensions)
        return super().handle_request(pinned)


def _read(response: httpx.Response) -> Page:
    if not response.is_success:
        raise StatusError(response)
    media_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    if media_type and not (media_type.startswith("text/") or media_type.endswith(TEXT_SUBTYPES)):
        raise ToolError(f"The content is {media_type}, not text.")
    return Page(str(response.url), media_type, response.charset_encoding, _body(response))


def _body(response: httpx.Response) -> bytes:
    """Read and decompress a body. httpx would decompress without a limit."""
    raw = bytearray()
    for chunk in response.iter_raw():
        raw += chunk
        _check_size(raw)
    match response.headers.get("Content-Encoding", "").strip().lower():
        case "" | "identity":
            return bytes(raw)
        case "gzip" | "x-gzip" | "deflate":
            body = zlib.decompressobj(GZIP_OR_ZLIB).decompress(raw, MAX_BYTES + 1)
            _check_size(body)
            return body
        case other:
            raise ToolError(f"The server sent the content encoding {other!r}, which was not asked for.")


def _check_size(data: bytes | bytearray) -> None:
    if len(data) > MAX_BYTES:
        raise ToolError(f"The page is too large: the limit is {MAX_BYTES:,} bytes.")


def check_url(url: httpx.URL, settings: WebSettings) -> None:
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise ToolError("Only full http:// and https:// URLs can be fetched.")
    allowed = settings.allow_hosts
    if allowed is not None and not any(_covers(entry, url) for entry in allowed):
        names = ", ".join(allowed) or "none"
        raise ToolError(f"{url.host} is not among the host names in web.allow_hosts: {names}.")


def check_addresses(host: str, addresses: Iterable[str], settings: WebSettings) -> None:
    if not settings.allow_private and not all(is_public(ip_address(address)) for address in addresses):
        raise ToolError(
            f"{host} is a private or local address. Only the user's web.allow_private opens those."
        )


def _covers(entry: str, url: httpx.URL) -> bool:
    pattern = entry.lower().strip(" []").removesuffix(".")
    spellings = {host.lower().removesuffix(".") for host in (url.host, url.raw_host.decode())}
    if pattern.startswith("*."):
        return any(host.endswith(pattern[1:]) for host in spellings)
    return pattern in spellings
