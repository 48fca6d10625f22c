"""The HTTP connections of one runtime, with the certificates and proxies that they share.

Requests go straight to a transport, with no client in between. A client would add redirects, which could take
a key elsewhere, and cookies and authentication flows, which are not needed and cost time on every request.
"""

from __future__ import annotations

import base64
import contextlib
import encodings.idna  # noqa: F401  (Or the first request would import it, on the event loop.)
import functools
import importlib.util
import ipaddress
import logging
import os
import ssl
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from anvil.core.errors import CancelledError, ConfigError
from anvil.core.redaction import Redactor
from anvil.event_loop import EventLoopThread
from anvil.providers.http_messages import Request, Transport, Url
from anvil.providers.http_pool import ConnectionPool
from anvil.providers.presets import BEARER, Provider
from anvil.version import VERSION

if TYPE_CHECKING:
    from anvil.providers.key_command import KeyCommands
    from anvil.providers.proxy import Proxy

logger = logging.getLogger("anvil")

_HEADERS = {"user-agent": f"anvil/{VERSION}", "accept": "*/*", "accept-encoding": "identity"}


class Network:
    """The connections and the key commands of one runtime. Relative paths start from ``folder``."""

    def __init__(
        self, environ: Mapping[str, str], event_loop: EventLoopThread, redact: Redactor, folder: Path
    ) -> None:
        self.event_loop, self.redact = event_loop, redact
        self._environ, self._folder = environ, folder
        self._lock = threading.Lock()
        self._routes: dict[tuple[str, str], tuple[ssl.SSLContext | None, Proxy | None]] = {}
        self._trusting: ssl.SSLContext | None = None
        self._keys: KeyCommands | None = None
        self._transports: set[Transport] = set()
        self._pool = ConnectionPool()

    def prepare(self, provider: Provider) -> None:
        """Do the slow part of reaching a provider. Not for the event loop."""
        with self._lock:
            if _route_key(provider) not in self._routes:
                self._routes[_route_key(provider)] = self._route(provider)
            if provider.key_command and not self._keys:
                from anvil.providers.key_command import KeyCommands

                self._keys = KeyCommands(self._environ, self._folder, self.redact)

    async def with_key(self, provider: Provider, refused: str | None = None) -> Provider:
        """Return a prepared provider with the current key of its command, if it has one."""
        if not (provider.key_command and self._keys):
            return provider
        return replace(provider, key=await self._keys.key(provider, refused))

    def connect(self, provider: Provider) -> Transport:
        """The way to a prepared provider, for one conversation. For the event loop."""
        tls, proxy = self._routes[_route_key(provider)]
        transport = (proxy or self._pool).attach(tls)
        self._transports.add(transport)
        return transport

    async def disconnect(self, transport: Transport) -> None:
        self._transports.discard(transport)
        await transport.aclose()

    def close(self) -> None:
        async def disconnect_all() -> None:
            while self._transports:
                await self._transports.pop().aclose()
            await self._pool.close()

        with contextlib.suppress(CancelledError):
            self.event_loop.call(disconnect_all, uses_anyio=False)
        if self._keys:
            self._keys.close()

    def _route(self, provider: Provider) -> tuple[ssl.SSLContext | None, Proxy | None]:
        if provider.name == "local":  # It is on loopback, and has no address until it is started.
            return None, None
        try:
            url = Url.parse(provider.base_url)
        except ValueError:
            raise ConfigError(f"{provider.name}: {provider.url_setting} is not a valid URL.") from None
        proxy = self._proxy(url)
        if url.scheme != "https":
            return None, proxy
        if not provider.client_cert:
            return self._certificates(), proxy
        tls = _trusted(self._environ)
        certificate, key = (name and self._folder / os.path.expanduser(name) for name in provider.client_cert)
        try:  # Without a password, OpenSSL would ask for one on the terminal.
            tls.load_cert_chain(certificate or "", key, password="")
        except OSError as error:
            raise ConfigError(
                f"providers.{provider.name}.client_cert cannot be loaded ({error.strerror}). It needs a "
                "certificate and an unencrypted private key, in PEM."
            ) from None
        return tls, proxy

    def _certificates(self) -> ssl.SSLContext:
        self._trusting = self._trusting or _trusted(self._environ)
        return self._trusting

    def _proxy(self, url: Url) -> Proxy | None:
        variable = next((name for name in (f"{url.scheme}_proxy", "all_proxy") if self._read(name)), None)
        if not variable or _is_loopback(url.host) or _is_exempt(url, self._read("no_proxy")):
            return None
        address = self._read(variable)
        if address.startswith("socks") and not importlib.util.find_spec("socksio"):
            raise ConfigError(f"{variable.upper()} names a SOCKS proxy, which needs: pip install socksio")
        from anvil.providers.proxy import Proxy

        tls = self._certificates() if address.lower().startswith("https://") else None
        try:
            return Proxy(address if "://" in address else f"http://{address}", tls)
        except ValueError:
            raise ConfigError(f"{variable.upper()} is not the URL of a proxy.") from None

    def _read(self, variable: str) -> str:
        return self._environ.get(variable, self._environ.get(variable.upper(), "")).strip()


def _route_key(provider: Provider) -> tuple[str, str]:
    """A cloud has several addresses. The embedded server's address changes, but never its route."""
    return provider.name, provider.base_url if provider.is_cloud else ""


def _trusted(environ: Mapping[str, str]) -> ssl.SSLContext:
    """Trust the system's certificates or those in OpenSSL's variables, and those given to Python and Node."""
    file, folder = (environ.get(name) or None for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"))
    try:
        tls = ssl.create_default_context(cafile=file, capath=folder) if file or folder else _system_store()
    except OSError as error:
        raise ConfigError(f"Cannot load the certificates in SSL_CERT_FILE: {error}") from None
    for name in ("REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"):
        if path := environ.get(name):
            try:
                tls.load_verify_locations(*((None, path) if os.path.isdir(path) else (path, None)))
            except OSError as error:  # It was set for another program, and may not be needed here.
                logger.warning("The certificates in %s cannot be loaded: %s", name, error.strerror)
    return tls


def _system_store() -> ssl.SSLContext:
    if sys.platform == "linux" and (tls := ssl.create_default_context()).cert_store_stats()["x509_ca"]:
        return tls
    import httpx2  # It is slow to import, but knows the keychain of macOS and the paths of each distribution.

    tls = httpx2.create_ssl_context(trust_env=False)
    if type(tls) is ssl.SSLContext and not tls.cert_store_stats()["x509_ca"]:  # As in a bare container.
        import certifi

        tls.load_verify_locations(certifi.where())
    return tls


def url_of(provider: Provider, path: str) -> Url:
    """The address of an endpoint. A query in the base URL, such as Azure's ``api-version``, is kept.

    A path that starts with a slash lies beside ``/v1``, not under it.
    """
    return _endpoint(
        provider.base_url, provider.api == "anthropic" and not provider.names_model_in_path, path
    )


@functools.lru_cache  # Each lane asks anew, and parsing is slow.
def _endpoint(base_url: str, adds_version: bool, path: str) -> Url:
    base = Url.parse(base_url)
    prefix = base.path.rstrip("/")
    if path.startswith("/"):
        return replace(base, path=prefix.removesuffix("/v1") + path)
    if adds_version:
        prefix = prefix.removesuffix("/v1") + "/v1"
    return replace(base, path=f"{prefix}/{path}")


def request_to(
    provider: Provider, url: Url, body: bytes | None = None, more: Mapping[str, str] | None = None
) -> Request:
    """A GET or, with a JSON body, a POST."""
    headers = {"host": url.netloc, **_HEADERS}
    if body:
        headers |= {"content-type": "application/json", "content-length": str(len(body))}
    if provider.api == "anthropic":
        headers["anthropic-version"] = "2023-06-01"
    usual = ("x-api-key",) if provider.api == "anthropic" else BEARER
    for name in (provider.key_headers or usual) if provider.key else ():
        headers[name] = f"Bearer {provider.key}" if name in BEARER else provider.key
    if url.login:  # As for a server behind a reverse proxy.
        headers["authorization"] = f"Basic {base64.b64encode(url.login.encode()).decode()}"
    headers.update(more or ())
    headers.update(provider.headers.values)
    return Request("POST" if body else "GET", url, headers, body or b"")


def _is_exempt(url: Url, no_proxy: str) -> bool:
    import urllib.request

    by_name = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    for written in no_proxy.replace(",", " ").split():
        scheme, _, entry = written.lower().rstrip("/").rpartition("://")
        if scheme not in ("", "all", url.scheme):
            continue
        if by_name(url.netloc, {"no": entry.removeprefix("*.")}):
            return True
        with contextlib.suppress(ValueError):  # One of the two is a name.
            if ipaddress.ip_address(url.host) in ipaddress.ip_network(entry, strict=False):
                return True
    return False


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
