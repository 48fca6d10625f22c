"""How one runtime reaches its providers: certificates, proxies, keys from commands, and each request's head.

Requests go straight to a transport, with no client in between. A client would add redirects, which could take
a key elsewhere, and cookies and authentication flows, which are not needed and cost time on every request.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import encodings.idna  # noqa: F401  (Or the first request would import it, on the event loop.)
import functools
import importlib.util
import ipaddress
import logging
import os
import re
import ssl
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from anvil.config.app_dirs import AppDirs
from anvil.config.settings import Settings
from anvil.core.cancel_token import CancelSource
from anvil.core.errors import CancelledError, ConfigError, explain
from anvil.core.redaction import Redactor
from anvil.core.values import Value
from anvil.event_loop import EventLoopThread
from anvil.providers.failures import RequestError
from anvil.providers.http import ConnectionPool, Request, Transport, Url
from anvil.providers.presets import BEARER, Provider
from anvil.providers.profiles import ModelProfile
from anvil.version import VERSION

if TYPE_CHECKING:
    from anvil.providers.local.servers import LocalServers

logger = logging.getLogger("anvil")

_SHOWN_BYTES = 450  # Of the end of a key command's stderr, where a program names its error.
_HEADERS = {"user-agent": f"anvil/{VERSION}", "accept": "*/*", "accept-encoding": "identity"}


class Network:
    """What all conversations of one runtime share: connections, key commands and embedded servers."""

    local: LocalServers | None = None  # Once the provider ``local`` has been prepared.

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        dirs: AppDirs,
        event_loop: EventLoopThread,
        redact: Redactor,
    ) -> None:
        self.settings, self.environ, self.event_loop, self.redact = settings, environ, event_loop, redact
        self.keys = KeyCommands(environ, dirs.config, redact)
        self.workarounds: dict[tuple[str, str | None], ModelProfile] = {}  # By model and effort.
        self._dirs = dirs
        self._lock = threading.Lock()
        self._routes: dict[tuple[str, str], Callable[[], Transport]] = {}
        self._transports: set[Transport] = set()
        self._pool = ConnectionPool()

    def prepare(self, provider: Provider) -> None:
        """Do the slow part of reaching a provider. Not for the event loop."""
        with self._lock:
            if _route_key(provider) not in self._routes:
                self._routes[_route_key(provider)] = self._route(provider)

    def connect(self, provider: Provider) -> Transport:
        """The way to a prepared provider, for one conversation. For the event loop."""
        transport = self._routes[_route_key(provider)]()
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
            self.event_loop.spawn(disconnect_all, uses_anyio=False).result()
        self.keys.close()
        if self.local:
            self.local.close()

    def _route(self, provider: Provider) -> Callable[[], Transport]:
        """Return what makes a transport to the provider."""
        if provider.name == "local":  # It is on loopback, and has no address until it is started.
            from anvil.providers.local.servers import LocalServers

            self.local = LocalServers(self._dirs, self.environ, self.event_loop, self.settings.context_window)
            return functools.partial(self._pool.attach, None)
        try:
            url = Url.parse(provider.base_url)
        except ValueError:
            raise ConfigError(f"{provider.name}: {provider.url_setting} is not a valid URL.") from None
        tls = self._tls(provider) if url.scheme == "https" else None
        variable = next((name for name in (f"{url.scheme}_proxy", "all_proxy") if self._read(name)), None)
        if not variable or _is_loopback(url.host) or _is_exempt(url, self._read("no_proxy")):
            return functools.partial(self._pool.attach, tls)
        address = self._read(variable)
        if address.startswith("socks") and not importlib.util.find_spec("socksio"):
            raise ConfigError(f"{variable.upper()} names a SOCKS proxy, which needs: pip install socksio")
        from anvil.providers.proxy import ProxyTransport, proxy_at

        proxy_tls = self._certificates if address.lower().startswith("https://") else None
        return functools.partial(ProxyTransport, proxy_at(address, proxy_tls, variable.upper()), tls)

    def _tls(self, provider: Provider) -> ssl.SSLContext:
        if not provider.client_cert:
            return self._certificates
        tls, folder = _trusted(self.environ), self._dirs.config
        certificate, key = (name and folder / os.path.expanduser(name) for name in provider.client_cert)
        try:  # Without a password, OpenSSL would ask for one on the terminal.
            tls.load_cert_chain(certificate or "", key, password="")
        except OSError as error:
            raise ConfigError(
                f"providers.{provider.name}.client_cert cannot be loaded ({error.strerror}). It needs a "
                "certificate and an unencrypted private key, in PEM."
            ) from None
        return tls

    @functools.cached_property
    def _certificates(self) -> ssl.SSLContext:
        return _trusted(self.environ)

    def _read(self, variable: str) -> str:
        return self.environ.get(variable, self.environ.get(variable.upper(), "")).strip()


def _route_key(provider: Provider) -> tuple[str, str]:
    """Name a route. A cloud has one for each address, but the embedded server keeps its own as it moves."""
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


@functools.lru_cache  # Each lane asks anew, and parsing is slow.
def _endpoint(base_url: str, adds_version: bool, target: str) -> Url:
    """The address of an endpoint. A query in the base URL, such as Azure's ``api-version``, is kept."""
    base, (path, _, query) = Url.parse(base_url), target.partition("?")
    prefix = base.path.rstrip("/")
    if path.startswith("/"):  # It lies beside ``/v1``, not under it.
        path = prefix.removesuffix("/v1") + path
    else:
        path = f"{prefix.removesuffix('/v1')}/v1/{path}" if adds_version else f"{prefix}/{path}"
    return replace(base, path=path, query="&".join(filter(None, (base.query, query))))


def request_to(
    provider: Provider, path: str, body: bytes = b"", more: Mapping[str, str] | None = None
) -> Request:
    """A GET or, with a JSON body, a POST. ``more`` are further headers."""
    url = _endpoint(provider.base_url, provider.api == "anthropic" and not provider.names_model_in_path, path)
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
    return Request("POST" if body else "GET", url, headers, body)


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


class _Run(Value, frozen=True):
    """One run of a command: its key, or else what went wrong and what it printed on stderr."""

    ended_at: float
    key: str = ""
    problem: str = ""
    stderr: str = ""


class KeyCommands:
    """Gets keys from the user's ``api_key_command``s, and remembers the latest run of each."""

    def __init__(self, environ: Mapping[str, str], folder: Path, redact: Redactor) -> None:
        self._environ, self._folder, self._redact = environ, folder, redact
        self._runs: dict[str, Future[_Run]] = {}
        self._closing = CancelSource()

    async def with_key(self, provider: Provider, refused: str | None = None) -> Provider:
        """Return the provider with a current key. Lanes that had the same key ``refused`` share a new run."""
        if not (command := provider.key_command):
            return provider
        future = self._runs.get(command)
        if future is None or (future.done() and _is_spent(future.result(), provider.key_ttl, refused)):
            future = Future()
            future.set_running_or_notify_cancel()  # One session's cancel must not reach the others.
            threading.Thread(
                target=lambda: future.set_result(self._run(command)), name="anvil-key", daemon=True
            ).start()
            self._runs[command] = future
        run = future.result() if future.done() else await asyncio.wrap_future(future)
        if run.problem:
            raise RequestError(f"api_key_command {run.problem}", run.stderr)
        return replace(provider, key=run.key)

    def close(self) -> None:
        self._closing.cancel()
        wait(list(self._runs.values()), timeout=1)

    def _run(self, command: str) -> _Run:
        try:
            from anvil.processes.runner import KEY_COMMAND_SECS, ProcessRunner, run_key_command

            runner = ProcessRunner(self._environ)
            key, finished = run_key_command(command, runner, self._folder, self._closing.token)
        except Exception as error:
            return _Run(0, problem=f"could not run: {explain(error)}")
        if is_a_key := re.fullmatch(r"[!-~]+", key):
            self._redact.learn([key])
        if finished.code is None:
            problem = f"did not end in {KEY_COMMAND_SECS} s"
        elif finished.code:
            problem = f"failed with exit code {finished.code}"
        elif not is_a_key:
            problem = "must print the key alone, on one line" if key else "printed no key"
        else:
            return _Run(time.time(), key)
        stderr = self._redact.data(finished.stderr).strip()[-_SHOWN_BYTES:]
        return _Run(0, problem=problem, stderr=stderr.decode(errors="replace"))


def _is_spent(run: _Run, ttl: float, refused: str | None) -> bool:
    """Whether to run the command again. Age is by the wall clock, which goes on while a laptop sleeps."""
    return not run.key or run.key == refused or 0 < ttl <= time.time() - run.ended_at
