"""The hosts that confined commands may reach, and the connections that carry their bytes there."""

from __future__ import annotations

import base64
import contextlib
import fcntl
import ipaddress
import os
import re
import select
import socket
import threading
from collections.abc import Iterable, Mapping
from urllib.parse import SplitResult, unquote, urlsplit

from anvil.core.addresses import is_public
from anvil.core.errors import ToolError
from anvil.core.values import Value
from anvil.permissions.rules import fits_host, plain_host

CONNECT_SECS = 20
_BLOCK = 1 << 20


class RefusedError(Exception):
    """The sandbox does not allow a connection. The text names the remedy."""


class Host(Value, frozen=True):
    """A name, an address or ``*.name``. The port 0 stands for any."""

    name: str
    port: int = 0

    @classmethod
    def parse(cls, text: str) -> Host:
        """Read ``HOST`` or ``HOST:PORT``. Raises ``ValueError``."""
        found = re.fullmatch(r"(\[[\da-fA-F:.]+\]|[^:]+)(?::([0-9]{1,5}))?", text := text.strip())
        name, port = (plain_host(found[1]), found[2]) if found else (text, None)
        if address := _address(name):
            name = str(address)
        elif not re.fullmatch(r"(?=.{,253}$)(\*\.)?([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}", name):
            raise ValueError(text)
        if port and not 0 < int(port) < 1 << 16:
            raise ValueError(text)
        return cls(name, int(port or 0))

    def covers(self, other: Host) -> bool:
        is_named = self.name == other.name if _address(other.name) else fits_host(self.name, other.name)
        return is_named and self.port in (0, other.port)

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return f"{name}:{self.port}" if self.port else name


class Route(Value, frozen=True):
    """A connection to a host, or else to the user's proxy, which is sent the headers ``for_proxy``."""

    host: Host
    server: socket.socket
    for_proxy: list[tuple[str, str]] | None = None


class Hosts:
    """The allow list of one session, which its lanes share. Any thread may use it."""

    def __init__(self, entries: Iterable[str], environ: Mapping[str, str]) -> None:
        """Raises ``ToolError``."""
        try:
            self.allowed = tuple(map(Host.parse, entries))
        except ValueError as error:
            advice = "Give HOST or HOST:PORT, with no scheme or path, as in pypi.org or *.example.org:443."
            raise ToolError(f"--sandbox-host {str(error)!r} is no host. {advice}") from None
        self._environ = environ

    @property
    def on_loopback(self) -> list[Host]:
        """The allowed ports of this machine. Many programs use no proxy for such an address."""
        return [h for h in self.allowed if h.port and (address := _address(h.name)) and address.is_loopback]

    def allows(self, host: Host) -> bool:
        return any(entry.covers(host) for entry in self.allowed)

    def connect(self, host: Host, scheme: str) -> Route:
        """Connect to the very address that was checked. Raises ``RefusedError`` and ``OSError``."""
        proxy = self._proxy_for(host, scheme)
        try:
            answers = socket.getaddrinfo(host.name, host.port, type=socket.SOCK_STREAM)
        except socket.gaierror:
            if not proxy:  # Behind a proxy, often only the proxy can look names up.
                raise
            answers = []
        found = [Host(str(answer[4][0]), host.port) for answer in answers]
        usable = [at.name for at in found if is_public(ipaddress.ip_address(at.name)) or self.allows(at)]
        if found and not usable:
            raise RefusedError(
                f"The sandbox refused {host}, which leads to a private address. "
                f"To allow that, the user can add --sandbox-host {found[0]}."
            )
        if proxy:
            if proxy.scheme != "http" or not proxy.hostname:
                raise OSError("the sandbox can use the user's proxy only if its URL starts with http://")
            login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
            server = socket.create_connection((proxy.hostname, proxy.port or 80), CONNECT_SECS)
            return Route(host, server, [("Proxy-Authorization", f"Basic {login}")] if proxy.username else [])
        for address in usable[:-1]:
            with contextlib.suppress(OSError):
                return Route(host, socket.create_connection((address, host.port), CONNECT_SECS / 4))
        return Route(host, socket.create_connection((usable[-1], host.port), CONNECT_SECS))

    def _proxy_for(self, host: Host, scheme: str) -> SplitResult | None:
        import urllib.request

        url, exempt = self._read(f"{scheme}_proxy") or self._read("all_proxy"), self._read("no_proxy")
        address, is_exempt = _address(host.name), urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
        if not url or (address and address.is_loopback) or is_exempt(str(host), {"no": exempt}):
            return None
        for entry in exempt.split(","):
            with contextlib.suppress(ValueError):
                if address and address in ipaddress.ip_network(entry.strip(), strict=False):
                    return None
        return urlsplit(url if "://" in url else f"http://{url}")

    def _read(self, variable: str) -> str:
        return (self._environ.get(variable) or self._environ.get(variable.upper(), "")).strip()


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return None if "%" in name else ipaddress.ip_address(name)
    except ValueError:
        return None


def join(one: socket.socket, other: socket.socket) -> None:
    """Carry bytes both ways until both sides have finished."""
    back = threading.Thread(target=carry, args=(other, one), name="anvil-proxy", daemon=True)
    back.start()
    carry(one, other)
    back.join()


def carry(source: socket.socket, sink: socket.socket) -> None:
    """Copy through a pipe, so that the bytes never enter this process and no other thread waits for it."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        cleanup.callback(sink.shutdown, socket.SHUT_RDWR)
        source.settimeout(None)
        sink.settimeout(None)
        out, into = os.pipe()
        with open(out, "rb", 0), open(into, "wb", 0):
            with contextlib.suppress(OSError):
                fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _BLOCK)
            while has_data(source, sink) and (size := os.splice(source.fileno(), into, _BLOCK)):
                while size:
                    size -= os.splice(out, sink.fileno(), size)
        sink.shutdown(socket.SHUT_WR)
        cleanup.pop_all()


def has_data(source: socket.socket, sink: socket.socket) -> bool:
    """Wait until the source can be read. Returns false if the sink is shut down first."""
    ready = select.poll()
    ready.register(source, select.POLLIN)
    ready.register(sink, 0)
    return source.fileno() in dict(ready.poll())
