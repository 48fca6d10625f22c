"""Serves one connection to the sandbox's HTTP proxy. It is imported late, as ``h11`` is slow to load.

TLS passes through unopened, so programs check certificates as they do outside.
"""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

import h11

from anvil.sandbox.hosts import Host, RefusedError, Route, carry, has_data, join

_NOT_PASSED_ON = {b"host", b"connection", b"proxy-connection", b"proxy-authorization", b"expect", b"upgrade"}


def serve(client: socket.socket, connect: Callable[[Host, str], Route]) -> None:
    """Pass on one request or tunnel. A second request could name another host, so none is read."""
    reader = h11.Connection(h11.SERVER)
    try:
        request = _next(reader, client)
        if not isinstance(request, h11.Request):
            return
        host, path = _target(request)
        route = connect(host, "http" if path else "https")
    except RefusedError as error:
        _answer(client, "403 Forbidden by the sandbox", error)
    except (ValueError, h11.ProtocolError):
        _answer(client, "400 Bad Request", "The sandbox's proxy takes CONNECT, or an http:// URL.")
    except OSError as error:
        _answer(client, "502 Bad Gateway", error)
    else:
        with route.server, contextlib.suppress(h11.ProtocolError):
            if path:
                _forward(request, reader, client, route, path)
            else:
                _tunnel(client, route, reader.trailing_data[0])


def _target(request: h11.Request) -> tuple[Host, str]:
    """Return the host and the path, which a tunnel lacks."""
    target, path = request.target.decode(), ""
    if request.method != b"CONNECT":
        if (url := urlsplit(target)).scheme != "http":
            raise ValueError(target)
        target, path = url.netloc.rpartition("@")[2], (url.path or "/") + (url.query and f"?{url.query}")
    if "*" in (host := Host.parse(target)).name:
        raise ValueError(target)
    return Host(host.name, host.port or (80 if path else 443)), path


def _tunnel(client: socket.socket, route: Route, sent_ahead: bytes) -> None:
    server, host, received_ahead = route.server, str(route.host), b""
    if route.for_proxy is not None:
        writer = h11.Connection(h11.CLIENT)
        request = h11.Request(method="CONNECT", target=host, headers=[("Host", host), *route.for_proxy])
        server.sendall(writer.send(request) + writer.send(h11.EndOfMessage()))
        reply = _next(writer, server)
        if not isinstance(reply, h11.Response) or reply.status_code != 200:
            status = getattr(reply, "status_code", "nothing")
            _answer(client, "502 Bad Gateway", f"The user's proxy answered {status}.")
            return  # Or the command could go on to talk to that proxy.
        received_ahead = writer.trailing_data[0]
    client.sendall(b"HTTP/1.1 200 Connected\r\n\r\n" + received_ahead)
    server.sendall(sent_ahead)
    join(client, server)


def _forward(
    request: h11.Request, reader: h11.Connection, client: socket.socket, route: Route, path: str
) -> None:
    server, target = route.server, path if route.for_proxy is None else f"http://{route.host}{path}"
    is_chunked = any(name == b"transfer-encoding" for name, _ in request.headers)
    # With a length as well, the end of the body would be in doubt.
    dropped = _NOT_PASSED_ON | {b"content-length"} if is_chunked else _NOT_PASSED_ON
    kept = [(name, value) for name, value in request.headers.raw_items() if name.lower() not in dropped]
    own = [("Host", str(route.host).removesuffix(":80")), ("Connection", "close"), *(route.for_proxy or ())]
    headers = [*((name.encode(), value.encode()) for name, value in own), *kept]
    writer = h11.Connection(h11.CLIENT)
    server.settimeout(None)
    server.sendall(writer.send(h11.Request(method=request.method, target=target, headers=headers)))
    if reader.they_are_waiting_for_100_continue:
        client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
    while isinstance(part := _next(reader, client), h11.Data):
        server.sendall(writer.send(part))
    server.sendall(writer.send(h11.EndOfMessage()))
    if has_data(server, client):
        with server.makefile("rb", 0) as reply:
            client.sendall(reply.readline(1000) + b"Connection: close\r\n")
        carry(server, client)


def _next(connection: h11.Connection, source: socket.socket) -> object:
    while (event := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(source.recv(1 << 16))
    return event


def _answer(client: socket.socket, status: str, text: object) -> None:
    body = f"{text}\n".encode()
    head = f"HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    client.sendall(head.encode() + body)
