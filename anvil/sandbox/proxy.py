"""Serves one connection to the sandbox's HTTP proxy, and carries bytes between two sockets.

TLS passes through unopened, so programs check certificates as they do outside.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
from collections.abc import Callable
from urllib.parse import urlsplit

import h11

from anvil.sandbox.hosts import Host, RefusedError

Connect = Callable[[Host, str], tuple[socket.socket, list[tuple[str, str]] | None]]

_BLOCK = 1 << 20
_NOT_PASSED_ON = {b"host", b"connection", b"proxy-connection", b"proxy-authorization", b"expect", b"upgrade"}


def serve(client: socket.socket, connect: Connect) -> None:
    """Pass on one request or tunnel. A second request could name another host, so none is read."""
    reader = h11.Connection(h11.SERVER)
    try:
        request = _next(reader, client)
        if not isinstance(request, h11.Request):
            return
        host, path = _target(request)
        server, for_proxy = connect(host, "http" if path else "https")
    except RefusedError as error:
        _answer(client, "403 Forbidden by the sandbox", error)
        return
    except (ValueError, h11.ProtocolError):
        _answer(client, "400 Bad Request", "The sandbox's proxy takes CONNECT, or an http:// URL.")
        return
    except OSError as error:
        _answer(client, "502 Bad Gateway", error)
        return
    with server, contextlib.suppress(h11.ProtocolError):
        if path:
            target = path if for_proxy is None else f"http://{host}{path}"
            _forward(request, reader, client, server, host, target, for_proxy or [])
        else:
            _tunnel(client, server, host, for_proxy)
            server.sendall(reader.trailing_data[0])
            join(client, server)


def join(one: socket.socket, other: socket.socket) -> None:
    """Carry bytes both ways until both sides have finished."""
    back = threading.Thread(target=_carry, args=(other, one), name="anvil-proxy", daemon=True)
    back.start()
    _carry(one, other)
    back.join()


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


def _tunnel(
    client: socket.socket, server: socket.socket, host: Host, for_proxy: list[tuple[str, str]] | None
) -> None:
    if for_proxy is None:
        client.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
        return
    writer = h11.Connection(h11.CLIENT)
    request = h11.Request(method="CONNECT", target=str(host), headers=[("Host", str(host)), *for_proxy])
    server.sendall(writer.send(request) + writer.send(h11.EndOfMessage()))
    reply = _next(writer, server)
    if not isinstance(reply, h11.Response) or reply.status_code != 200:
        why = f"The user's proxy answered {getattr(reply, 'status_code', 'nothing')}."
        _answer(client, "502 Bad Gateway", why)
        raise OSError(why)  # Or the command could go on to talk to that proxy.
    client.sendall(b"HTTP/1.1 200 Connected\r\n\r\n" + writer.trailing_data[0])


def _forward(
    request: h11.Request,
    reader: h11.Connection,
    client: socket.socket,
    server: socket.socket,
    host: Host,
    target: str,
    more: list[tuple[str, str]],
) -> None:
    kept = [
        (name, value) for name, value in request.headers.raw_items() if name.lower() not in _NOT_PASSED_ON
    ]
    if any(name == b"transfer-encoding" for name, _ in request.headers):  # With both, its end is in doubt.
        kept = [(name, value) for name, value in kept if name.lower() != b"content-length"]
    own = [("Host", str(host).removesuffix(":80")), ("Connection", "close"), *more]
    headers = [*((name.encode(), value.encode()) for name, value in own), *kept]
    writer = h11.Connection(h11.CLIENT)
    server.settimeout(None)
    server.sendall(writer.send(h11.Request(method=request.method, target=target, headers=headers)))
    if reader.they_are_waiting_for_100_continue:
        client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
    while isinstance(part := _next(reader, client), h11.Data):
        server.sendall(writer.send(part))
    server.sendall(writer.send(h11.EndOfMessage()))
    if _has_data(server, client):
        with server.makefile("rb", 0) as reply:
            client.sendall(reply.readline(1000) + b"Connection: close\r\n")
        _carry(server, client)


def _next(connection: h11.Connection, source: socket.socket) -> object:
    while (event := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(source.recv(1 << 16))
    return event


def _answer(client: socket.socket, status: str, text: object) -> None:
    body = f"{text}\n".encode()
    head = f"HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    client.sendall(head.encode() + body)


def _has_data(source: socket.socket, sink: socket.socket) -> bool:
    """Wait until the source can be read. Returns false if the sink is shut down first."""
    ready = select.poll()
    ready.register(source, select.POLLIN)
    ready.register(sink, 0)
    return source.fileno() in dict(ready.poll())


def _carry(source: socket.socket, sink: socket.socket) -> None:
    """Copy through a pipe, so that the bytes never enter this process and no other thread waits for it."""
    import fcntl

    with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
        cleanup.callback(sink.shutdown, socket.SHUT_RDWR)
        source.settimeout(None)
        sink.settimeout(None)
        with contextlib.ExitStack() as pipe:
            out, into = os.pipe()
            pipe.callback(os.close, out)
            pipe.callback(os.close, into)
            with contextlib.suppress(OSError):
                fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _BLOCK)
            while _has_data(source, sink) and (size := os.splice(source.fileno(), into, _BLOCK)):
                while size:
                    size -= os.splice(out, sink.fileno(), size)
        sink.shutdown(socket.SHUT_WR)
        cleanup.pop_all()
